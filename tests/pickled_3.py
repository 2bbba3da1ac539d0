"""Objects as users pickle them, with all that the third release (a76e565) added.

tests/formats/3-pickles holds what each `make` gave in that release, as `NAME.pt`, and what its
`go_on` then gave, as `NAME.expected.pt`. tests/formats/3-optimizers has a checkpoint of each of our
optimizers from `train`, and 1-optimizer a pickle from `make_with_a_scheduler` of the first release.
"""

from functools import partial

import torch

import corehooks
from corehooks import EMA, CallbackGroup, MasterWeightOptimizer, Trainer, callbacks
from tests import pickled_2
from tests.helpers import cloned
from tests.pickled import model_of

RATE = 2**-5


def combined(model):
    first, *others, last = (p for p in model.parameters() if p.requires_grad)
    parts = [
        MasterWeightOptimizer([first], torch.optim.SGD, lr=RATE, momentum=0.5),
        corehooks.FusedAdamW(others, RATE, moment_dtype=torch.bfloat16),
        torch.optim.SGD([last], RATE, momentum=0.5),
    ]
    return corehooks.CombinedOptimizer(parts, max_grad_norm=1, skip_spikes=6)


OPTIMIZERS = {
    "adamw": lambda model: corehooks.FusedAdamW(model.parameters(), RATE, skip_spikes=6),
    "adamw_in_16_bits": lambda model: corehooks.FusedAdamW(
        model.parameters(), RATE, moment_dtype=torch.bfloat16, master_weights=False
    ),
    "masters_of_adamw": lambda model: MasterWeightOptimizer(
        model.parameters(), torch.optim.AdamW, lr=RATE
    ),
    "combined": combined,
}


def make_stepped(name):
    optimizer = OPTIMIZERS[name](model := model_of(torch.bfloat16))
    ema = EMA(model, corehooks.WarmupDecay(0.9), optimizer=optimizer)
    for _ in range(3):
        pickled_2.step(model, optimizer, ema)
    return model, optimizer, ema


def make_with_a_scheduler():
    model, optimizer, ema = make_stepped("masters_of_adamw")
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    pickled_2.step(model, optimizer, ema)
    scheduler.step()
    return model, optimizer, ema, scheduler


def go_on_with_a_scheduler(model, optimizer, ema, scheduler):
    scheduler.step()
    return pickled_2.go_on_with_masters(model, optimizer, ema)


def train(name, folder, steps):
    def loss(model, batch):
        return sum(p.float().sum() * 2.0**-index for index, p in enumerate(model.parameters()))

    optimizer = OPTIMIZERS[name](model := model_of(torch.bfloat16))
    averaging = callbacks.EMACallback(0.5, apply_at_end=False)
    Trainer([averaging], max_iter=steps, checkpoint_dir=folder).fit(
        model, optimizer, [0], step=loss
    )
    return [cloned(model.state_dict()), optimizer.state_dict()["state"], averaging.state_dict()]


def describe(model):
    return "text"


def make_newer_callbacks():
    members = [
        callbacks.EMACallback(0.5, fuse=True, apply_at_end=False),
        callbacks.EMASnapshotCallback("memory://pickled/snapshots", 2),
        callbacks.BestCheckpointCallback(),
        callbacks.ClockCallback(save_every=1e6),
        callbacks.SamplingCallback(describe, every=2),
        corehooks.FunctionCallback(on_log_media=check_media),
    ]
    trainer = Trainer(members, max_iter=4, checkpoint_dir="run", validate_last=True)
    pickled_2.go_on_with_trainer(model := model_of(torch.float32), trainer)
    return model, trainer


def check_media(media):
    assert set(media.values()) == {"text"}


def make_required():
    """Its Protocol is pickled by name."""
    return (CallbackGroup([callbacks.ProgressBarCallback()], require=corehooks.OnAttach),)


class Deaf:
    def on_app_end(self): ...


def go_on_with_required(group):
    try:
        group.add(Deaf())
    except corehooks.CallbackError as error:
        return ["on_attach is required" in str(error), len(group)]


CASES = {
    **pickled_2.CASES,
    **{name: (partial(make_stepped, name), pickled_2.go_on_with_masters) for name in OPTIMIZERS},
    "scheduler": (make_with_a_scheduler, go_on_with_a_scheduler),
    "newer_callbacks": (make_newer_callbacks, pickled_2.go_on_with_trainer),
    "required": (make_required, go_on_with_required),
}
