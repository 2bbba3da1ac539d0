"""A small model and data, and Hugging Face's trainer for them."""

import torch
from transformers import Trainer, TrainingArguments

from tests.bridges.conformance import SAVE_EVERY, STEPS
from tests.helpers import batches, mse, small_model

DATA = [{"x": x, "labels": y} for xs, ys in batches(5) for x, y in zip(xs, ys, strict=True)]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = small_model()

    def forward(self, x, labels):
        return {"loss": mse(self.net, [x.to(self.net[0].weight.dtype), labels])}


def arguments(folder, **settings):
    defaults = {
        "max_steps": STEPS,
        "gradient_accumulation_steps": 2,
        "per_device_train_batch_size": 4,
        "learning_rate": 0.05,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_steps": SAVE_EVERY,
        "logging_steps": 2,
    }
    return TrainingArguments(
        folder, use_cpu=True, disable_tqdm=True, report_to=[], **defaults | settings
    )


def build(folder, *callbacks, eval_dataset=DATA, model=None, optimizer=None, **settings):
    given = {
        "train_dataset": DATA,
        "eval_dataset": eval_dataset,
        "optimizer_cls_and_kwargs": optimizer,
    }
    return Trainer(
        model or Model(), arguments(folder, **settings), callbacks=list(callbacks), **given
    )
