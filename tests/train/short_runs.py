"""A short run that saves checkpoints, and ways to look at those."""

import os

from corehooks import Trainer
from tests.helpers import batches, mse, sgd, small_model


def fit(folder, *callbacks, model=None, optimizer=sgd, **settings):
    trainer = Trainer(callbacks, **{"max_iter": 4, "checkpoint_dir": folder, **settings})
    trainer.fit(model or small_model(), optimizer, batches(), step=mse)
    return trainer


def saved(folder):
    while_running = (".corehooks-lock", ".corehooks-job-")
    names = sorted(name for name in os.listdir(folder) if not name.startswith(while_running))
    return [name.removeprefix("step-").lstrip("0") for name in names]


def file_of(checkpoint, name):
    (path,) = checkpoint.rglob(name)
    return path
