"""Saves that `ckpt_path="last"` finds, and the end of a run whose time is up."""

from __future__ import annotations

import os
import re
from contextlib import ExitStack
from typing import Any

from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from corehooks._storage.files import location


def save_as_last(trainer: Any, folder: str, token: str, iteration: int) -> None:
    start, extension = _name_around_the_step(trainer, token)
    trainer.save_checkpoint(os.path.join(folder, f"{start}{iteration}{extension}"))


def delete_earlier(trainer: Any, folder: str, token: str, iteration: int, *, spare: int) -> None:
    """Deletes the files of this run's earlier `save_as_last`, but for the newest `spare`."""
    start, extension = _name_around_the_step(trainer, token)
    if trainer.is_global_zero:
        pattern = re.compile(rf"{re.escape(start)}(\d+){re.escape(extension)}")
        found = filter(None, map(pattern.fullmatch, location("dirpath", folder).sizes()))
        earlier = sorted((int(each[1]), each[0]) for each in found if int(each[1]) < iteration)
        for _, name in earlier[: max(0, len(earlier) - spare)]:
            trainer.strategy.remove_checkpoint(os.path.join(folder, name))


def _name_around_the_step(trainer: Any, token: str) -> tuple[str, str]:
    saver = trainer.checkpoint_callback
    start = f"{getattr(saver, 'CHECKPOINT_NAME_LAST', 'last')}-{token}-step="
    return start, getattr(saver, "FILE_EXTENSION", ".ckpt")


def end_at_once(trainer: Any, until: ExitStack) -> None:
    """Takes away all that Lightning would do before it obeys `should_stop`."""

    def change(owner: Any, name: str, value: object) -> None:
        until.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    change(trainer.fit_loop, "min_epochs", 0)
    change(trainer.fit_loop.epoch_loop, "min_steps", None)
    change(trainer, "limit_val_batches", 0)
    for each in trainer.callbacks:
        if isinstance(each, ModelCheckpoint):  # This step is saved already.
            change(each, "_every_n_epochs", 0)
            change(each, "_every_n_train_steps", 0)
            change(each, "_train_time_interval", None)
            change(each, "save_last", False)
        elif isinstance(each, EarlyStopping):  # Its metric will not come.
            change(each, "strict", False)
    for config in trainer.lr_scheduler_configs:  # Nor will that of ReduceLROnPlateau.
        change(config, "strict", False)
