"""Objects as users pickle them, part way through a run.

tests/formats/1-pickles holds what `make()` gave in the first release, as `objects.pt`, and what
`go_on()` then gave, as `expected.pt`.
"""

import torch
from torch import nn

from corehooks import EMA, MasterWeightOptimizer, PowerDecay, Trainer, WarmupDecay, callbacks
from tests.helpers import batches, mse


def model_of(dtype):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 1))
    model[2].weight = model[0].weight
    model[3].bias.requires_grad_(False)
    return model.to(dtype)


def nudge(model, optimizer):
    """Gradients that are the same on any processor."""
    for index, parameter in enumerate(model.parameters()):
        if parameter.requires_grad:
            parameter.grad = torch.full_like(parameter, 2.0**-index)
    optimizer.step()
    optimizer.zero_grad()


def make():
    torch.manual_seed(0)
    model = model_of(torch.bfloat16)
    optimizer = MasterWeightOptimizer(model.parameters(), torch.optim.SGD, lr=2**-7, momentum=0.5)
    ema = EMA(model, [0.5, PowerDecay(0.1), WarmupDecay(0.9)], optimizer=optimizer, exclude="1.b*")
    for _ in range(3):
        with ema.fused_update():
            nudge(model, optimizer)
    members = [
        callbacks.EMACallback(0.5, update_iter=2),
        callbacks.LowPrecisionCallback(),
        callbacks.GradClipCallback(1e9),
        callbacks.EarlyStoppingCallback("train/loss", 99),
        callbacks.IterationLoggerCallback(),
        callbacks.NVTXCallback(),
        callbacks.ProgressBarCallback(),
    ]
    trainer, trained = Trainer(members, max_iter=3), model_of(torch.float32)
    trainer.fit(trained, torch.optim.SGD, batches(), step=mse)
    return {"loop": (model, optimizer, ema), "trainer": (trained, trainer)}


def go_on(objects):
    model, optimizer, ema = objects["loop"]
    nudge(model, optimizer)
    ema.update()
    with ema.fused_update():
        nudge(model, optimizer)
    with ema.swapped(1):
        swapped = {name: value.clone() for name, value in model.state_dict().items()}
    trained, trainer = objects["trainer"]
    trainer.fit(trained, torch.optim.SGD, batches(), step=mse)
    return {
        "exact": [dict(model.state_dict()), optimizer.state_dict()["state"], swapped],
        "averages": ema.state_dict()["averages"],
        "updates": [ema.num_updates, trainer.callbacks["EMACallback"].ema.num_updates],
        "trained": dict(trainer.callbacks["EMACallback"].ema.model_state_dict()),
    }
