"""Hands what callbacks record to Hugging Face's loggers, its best model and its early stopping."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from transformers import EarlyStoppingCallback
from transformers.integrations import TensorBoardCallback, WandbCallback

from corehooks.bridges._loggers import TrainersLoggers, beside
from corehooks.bridges._wrapping import wrap

_ITS_OWN = {"loss", "grad_norm", "learning_rate", "epoch", "step", "num_input_tokens_seen"}


class HFLoggers(TrainersLoggers):
    _evaluation: tuple[str, set[str], dict[str, float]] | None = None

    @contextmanager
    def evaluating(self, prefix: str, earlier: Iterable[str]) -> Iterator[dict[str, float]]:
        """Gives a dict for the evaluation's results, which gain what is recorded in the block.

        `earlier` names what was recorded in training, and is yet to be logged.
        """
        results: dict[str, float] = {}
        stoppers: dict[int, Callable[..., None]] = {}
        self._evaluation = prefix, set(earlier), results
        with ExitStack() as stack:
            stack.callback(setattr, self, "_evaluation", None)
            # They would look before the callbacks have had their say.
            for each in self._callbacks(EarlyStoppingCallback):
                wrap(stack, each, "on_evaluate", lambda f, *_, **__: stoppers.update({id(f): f}))
            yield results
        for look in stoppers.values():
            look(self._trainer.args, self._trainer.state, self._trainer.control, results)

    def _log(self, metrics: dict[str, float]) -> None:
        logs = {}
        for name, value in metrics.items():
            if self._evaluation is None or name in self._evaluation[1]:
                logs[beside(_ITS_OWN, name)] = value
                continue
            prefix, _, results = self._evaluation
            plain = name.removeprefix(f"{prefix}_")
            taken = {each.removeprefix(f"{prefix}_") for each in results}
            key = f"{prefix}_{beside(taken, plain)}"
            logs[key] = results[key] = value
        if self._trainer.control.should_log:
            self._join_the_next_row(logs)
        else:
            self._trainer.log(logs)

    def _join_the_next_row(self, ours: dict[str, float]) -> None:
        """Adds our metrics to the Trainer's next row, which a row of ours would cancel."""

        def log(original: Callable[..., None], logs: Any, *args: Any, **kwargs: Any) -> None:
            once.close()
            logs.update({beside(logs, name): value for name, value in ours.items()})
            original(logs, *args, **kwargs)

        wrap(once := ExitStack(), self._trainer, "log", log)

    def _callbacks(self, kind: type) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if isinstance(each, kind)]

    def _has_wandb(self) -> bool:
        return bool(self._callbacks(WandbCallback))

    def _log_to_wandb(self, values: dict[str, Any], iteration: int) -> None:
        if (run := import_module("wandb").run) is not None:
            run.log({**values, "train/global_step": iteration})

    def _tensorboard_writers(self) -> list[Any]:
        return [each.tb_writer for each in self._callbacks(TensorBoardCallback) if each.tb_writer]
