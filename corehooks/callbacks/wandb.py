"""Metrics, images and text in Weights & Biases."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from corehooks.callbacks._attached import Attached
from corehooks.callbacks._console import say
from corehooks.core import _checks
from corehooks.run._dashboards import for_wandb

_STATE_VERSION = 1


class WandBCallback(Attached):
    """Logs metrics and media on rank 0, against `iteration`. A resumed job continues its run.

    A run that is already open is used and left open. Otherwise the keyword arguments go to
    `wandb.init`, such as `config=`. `run.config` is not sent, since it may hold secrets.
    """

    optional_hooks = ("on_error",)

    def __init__(self, *, log_train_loss_to_console: bool = False, **init_arguments: Any) -> None:
        super().__init__()
        if find_spec("wandb") is None:
            raise ImportError("WandBCallback needs the wandb package. Run: pip install wandb")
        self._to_console = _checks.flag("log_train_loss_to_console", log_train_loss_to_console)
        self._init_arguments = init_arguments
        self._id: str | None = None
        self._wandb_run: Any = None
        self._last_row, self._logs_alone = (-1, -1), True  # That row's step and iteration.
        self._is_ours = self._aborted = self._warned = False

    def on_train_start(self, model: Any, iteration: int = 0) -> None:
        if self._run.rank == 0:
            self._open()

    def on_log_metrics(self, metrics: dict[str, float], iteration: int = 0) -> None:
        if self._run.rank != 0:
            return
        if self._to_console and "train/loss" in metrics:
            say(f"Iteration {iteration}: train/loss {metrics['train/loss']:.5g}")
        self._open()
        try:
            self._log(self._without_trainers_metrics(metrics), iteration)
        except Exception as error:
            self._warn(error)

    def on_log_media(self, media: dict[str, Tensor | str], iteration: int = 0) -> None:
        if self._run.rank != 0:
            return
        self._open()
        try:
            self._log(for_wandb(self._without_trainers_metrics(media)), iteration)
        except Exception as error:
            self._warn(error)

    def on_error(self, error: BaseException, iteration: int = 0) -> None:
        self._aborted = not (isinstance(error, SystemExit) and not error.code)

    def on_app_end(self) -> None:
        wandb_run, self._wandb_run = self._wandb_run, None
        try:
            if wandb_run is not None and self._is_ours:
                wandb_run.finish(exit_code=int(self._aborted))
            elif (
                wandb_run is not None
                and self._logs_alone
                and _step_of(wandb_run) == self._last_row[0]
            ):
                wandb_run.log({}, commit=True)
        except Exception as error:
            self._warn(error)

    def state_dict(self) -> dict[str, Any]:
        """The id of the W&B run."""
        return {"version": _STATE_VERSION, "id": self._id}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Has the next start continue the saved W&B run."""
        _checks.state_version("a WandBCallback's state", state, _STATE_VERSION)
        self._id = state["id"]

    def forget_run(self) -> None:
        self._id = None

    def _open(self) -> None:
        if self._wandb_run is not None:
            return
        wandb = import_module("wandb")
        self._is_ours, self._aborted = wandb.run is None, False
        arguments = {name: each for name, each in self._init_arguments.items() if each is not None}
        if "config" in arguments:
            arguments["config"] = _with_dicts(arguments["config"])
        if self._id is not None and not {"fork_from", "resume_from"} & set(arguments):
            arguments = {"id": self._id, "resume": "allow", **arguments}
        try:
            self._wandb_run = wandb.init(**arguments) if self._is_ours else wandb.run
        except (wandb.errors.UsageError, wandb.errors.AuthenticationError) as error:
            raise RuntimeError(
                f"W&B could not start: {error}\nIf it lacks a key, run 'wandb login' or set "
                "WANDB_API_KEY. To log without one, pass mode='offline'."
            ) from error
        self._id = self._wandb_run.id
        self._wandb_run.define_metric("iteration")
        self._defined, self._last_row, self._logs_alone = set[str](), (-1, -1), True
        if self._is_ours:
            self._wandb_run.define_metric("*", step_metric="iteration")

    def _without_trainers_metrics(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {k: v for k, v in values.items() if k not in self._run.loop.in_trainers_wandb}

    def _log(self, values: Mapping[str, Any], iteration: int) -> None:
        if not values.keys() - {"iteration"}:
            return
        if self._is_ours:  # Not as step=: W&B drops rows whose step went back, as on a resume.
            self._wandb_run.log({**values, "iteration": iteration})
        else:
            self._log_beside_others(values, iteration)

    def _log_beside_others(self, metrics: Mapping[str, Any], iteration: int) -> None:
        """Adds to the open row. Ending it would push W&B's step past the `step=` of others."""
        for name in metrics.keys() - self._defined - {"iteration"}:
            self._wandb_run.define_metric(name, step_metric="iteration")
            self._defined.add(name)
        if (open_step := _step_of(self._wandb_run)) is None:
            self._wandb_run.log({**metrics, "iteration": iteration})
            return
        self._logs_alone &= open_step == max(self._last_row[0], 0)
        step = max(iteration, open_step)
        step += step == self._last_row[0] and iteration != self._last_row[1]
        self._wandb_run.log({**metrics, "iteration": iteration}, step=step)
        self._last_row = step, iteration

    def _warn(self, error: Exception) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(f"W&B failed, and training goes on: {error!r}", stacklevel=2)


def _with_dicts(config: Any) -> Any:
    """The config with plain dicts, as W&B would read another mapping by its attributes."""
    is_mapping = isinstance(config, Mapping)
    return {key: _with_dicts(value) for key, value in config.items()} if is_mapping else config


def _step_of(wandb_run: Any) -> int | None:
    """The W&B run's own step, or None in shared mode, where the server numbers the rows."""
    try:
        return int(wandb_run.step)
    except RuntimeError:
        return None
