"""What the fourth release (25ffbc7) stored.

tests/formats/4-pickles holds that release's pickles of the cases in pickled_3.py. 4-frozen is a
checkpoint of `tune` at step 3, with what that release gave at step 5. 4-hosts has checkpoints of
the bridges' test runs at step 3, with that release's weights at their end.
"""

import torch

from corehooks import FusedAdamW, Trainer
from corehooks.callbacks import EMACallback
from tests.helpers import cloned


def tune(folder, steps):
    """With a frozen base, and gradients that are the same on any processor."""

    def loss(model, batch):
        return sum(p.sum() * 2.0**-index for index, p in enumerate(model.parameters()))

    base = torch.nn.Parameter(torch.arange(6.0), requires_grad=False)
    model = torch.nn.ParameterDict({"base": base, "adapter": torch.ones(3), "head": torch.ones(2)})
    optimizer = FusedAdamW(model.parameters(), 2**-5, max_grad_norm=1)
    averaging = EMACallback(0.5)
    trainer = Trainer([averaging], max_iter=steps, checkpoint_dir=folder, save_frozen=False)
    trainer.fit(model, optimizer, [0], step=loss)
    return [cloned(model.state_dict()), optimizer.state_dict()["state"], averaging.ema.state_dict()]
