"""What you need to test your own callbacks."""

from __future__ import annotations

import copy
import functools
import shutil
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from corehooks.core import _checks
from corehooks.core._contract import HOOKS
from corehooks.core._dispatch import LATER_FAILURE
from corehooks.core.check import CallbackError, check_callback
from corehooks.run.hooks import Callback
from corehooks.run.run import Run
from corehooks.train.trainer import Trainer

__all__ = ["HookCall", "Recorder", "exercise"]


class HookCall(NamedTuple):
    """One of `Recorder.calls`: the name of the `hook`, and its `arguments` by name."""

    hook: str
    arguments: dict[str, Any]


class Recorder(Callback[Any]):
    """Records the calls of every hook, or of just the named ones."""

    optional_hooks = ("on_check_step",)  # It never skips a step.

    def __init__(self, *hooks: str) -> None:
        self.calls: list[HookCall] = []
        for name in hooks or HOOKS:
            if name not in HOOKS:
                raise CallbackError(f"{name} is not a hook.{_checks.nearest(name, HOOKS, 0)}")
            setattr(self, name, functools.partial(self._record, name))

    @property
    def hooks(self) -> list[str]:
        """The names of the hooks that were called, in order."""
        return [call.hook for call in self.calls]

    def arguments_of(self, hook: str) -> list[dict[str, Any]]:
        """The arguments of each call of that hook, by name."""
        return [call.arguments for call in self.calls if call.hook == hook]

    def _record(self, hook: str, /, *args: Any, **kwargs: Any) -> None:
        arguments = dict(zip(HOOKS[hook].parameters, args, strict=False), **kwargs)
        if "metrics" in arguments:  # Later callbacks may change them.
            arguments["metrics"] = dict(arguments["metrics"])
        self.calls.append(HookCall(hook, arguments))


_STEPS, _SAVE_AT, _FAIL_AT = 6, 3, 4


class _PlannedError(Exception):
    pass


class _Media:
    """Records images and text at each validation."""

    def on_attach(self, run: Run) -> None:
        self._run = run

    def on_validation_end(self, model: Any, iteration: int = 0) -> None:
        images = torch.linspace(0, 1, 2 * 3 * 4 * 4).view(2, 3, 4, 4)
        if self._run.logs_media():
            self._run.record_media("samples", {"images": images, "text": f"Step {iteration}"})


def exercise(
    make_callback: Callable[[], object],
    *,
    make_model: Callable[[], nn.Module] | None = None,
    batches: Iterable[Any] | None = None,
    step: Callable[[Any, Any], Any] | None = None,
    ignore: Iterable[str] = (),
    make_others: Callable[[], Iterable[object]] | None = None,
) -> None:
    """Drives a callback through a tiny real run. Raises AssertionError with all that went wrong.

    One callback trains unbroken, with accumulation, epochs, validation, media and checkpoints. A
    second meets an error, and a third resumes from its checkpoint. The first and the third must
    end with the same weights, the same `state_dict()` and the same plain attributes.

    Args:
        make_callback: Makes a new callback on each call. A class will do.
        make_model: With `batches` and `step`, for a callback that needs a certain model. By
            default a batch is `{"input": ..., "target": ...}`.
        ignore: Attributes and state keys that may differ, such as times.
        make_others: Makes the callbacks that it needs beside it, such as an `EMACallback`.
    """
    if not callable(make_callback):
        raise TypeError("Pass a class or a function that makes the callback: three are needed.")
    try:
        check_callback(make_callback())
    except CallbackError as error:
        raise AssertionError(str(error)) from None
    with torch.random.fork_rng([]), tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        data = [{"input": torch.randn(4, 3), "target": torch.randn(4, 1)} for _ in range(5)]
        drill = _ExerciseRun(
            make_callback,
            make_model or (lambda: nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))),
            data if batches is None else list(batches),
            step
            or (lambda model, batch: (model(batch["input"]) - batch["target"]).square().mean()),
            make_others or list,
        )
        unbroken = drill.run("an unbroken run", f"{folder}/unbroken")
        drill.run("a run that ends in an error", f"{folder}/broken", fail=True)
        # The error's own save has the callback's state as it was in the middle of a step.
        shutil.rmtree(f"{folder}/broken/step-{_FAIL_AT:08d}", ignore_errors=True)
        resumed = drill.run("a resumed run", f"{folder}/broken")
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    if unknown := ignored - _keys_in(unbroken):
        warnings.warn(
            f"ignore has {sorted(unknown)}, which names no attribute or key.", stacklevel=2
        )
    if lost := _differences(unbroken, resumed, "", ignored):
        heading = "A resumed run ends unlike an unbroken one. Keep what was lost in state_dict():"
        raise AssertionError("\n  - ".join([heading, *lost]))


@dataclass
class _ExerciseRun:
    make_callback: Callable[[], Any]
    make_model: Callable[[], nn.Module]
    batches: list[Any]
    step: Callable[[Any, Any], Any]
    make_others: Callable[[], Iterable[Any]]

    def run(self, title: str, folder: str, fail: bool = False) -> dict[str, Any]:
        """Returns all that can be compared of the callback and the model at the end."""
        torch.manual_seed(0)
        model, callback = self.make_model(), self.make_callback()

        def step(model: nn.Module, batch: Any) -> Any:
            if fail and trainer.run.iteration == _FAIL_AT and torch.is_grad_enabled():
                raise _PlannedError
            return self.step(model, batch)

        try:
            trainer: Trainer = Trainer(
                [*self.make_others(), callback, _Media()],
                max_iter=_STEPS,
                grad_accum_iter=2,
                logging_iter=1,
                validation_iter=2,
                checkpoint_dir=folder,
                save_iter=_SAVE_AT,
            )
            optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
            data = copy.deepcopy(self.batches)
            trainer.fit(model, optimizer, data, step=step, val_loader=data[:2])
        except _PlannedError as error:
            notes = [note for note in getattr(error, "__notes__", ()) if LATER_FAILURE in note]
            if notes:
                raise AssertionError(f"It broke in {title}. {' '.join(notes)}") from None
        except Exception as error:
            lines = [
                traceback.format_exception_only(error)[0].strip(),
                *getattr(error, "__notes__", ()),
            ]
            raise AssertionError(f"It broke in {title}. {' '.join(lines)}") from error
        slots = (name for cls in type(callback).__mro__ for name in vars(cls).get("__slots__", ()))
        names = [*getattr(callback, "__dict__", ()), *(n for n in slots if not n.startswith("__"))]
        return {
            "attribute": {name: getattr(callback, name, None) for name in names},
            "state": callback.state_dict() if hasattr(callback, "state_dict") else None,
            "model": model.state_dict(),
        }


def _keys_in(value: Any) -> set[Any]:
    if isinstance(value, Mapping):
        return set(value).union(*map(_keys_in, value.values()))
    return set().union(*map(_keys_in, value)) if isinstance(value, list | tuple) else set()


def _differences(expected: Any, found: Any, path: str, ignore: set[str]) -> list[str]:
    """Objects other than plain data and tensors have no equality to go by, and are passed over."""
    if isinstance(expected, Mapping) and isinstance(found, Mapping):
        keys = [key for key in {**expected, **found} if key not in ignore]
        parts = [(expected.get(key), found.get(key), f"{path} {key}") for key in keys]
    elif isinstance(expected, list | tuple) and isinstance(found, list | tuple):
        if len(expected) != len(found):
            return [f"{path.strip()} has {len(found)} entries, not {len(expected)}"]
        parts = [
            (*pair, f"{path}[{i}]") for i, pair in enumerate(zip(expected, found, strict=True))
        ]
    elif isinstance(expected, Tensor) and isinstance(found, Tensor):
        try:
            torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        except AssertionError:
            return [f"{path.strip()} has other values"]
        return []
    else:
        differs = _plainly_differ(expected, found)
        return [f"{path.strip()} is {found!r}, not {expected!r}"] if differs else []
    return [
        line for ours, theirs, where in parts for line in _differences(ours, theirs, where, ignore)
    ]


def _plainly_differ(expected: Any, found: Any) -> bool:
    if expected is None or found is None:
        return expected is not found
    if isinstance(expected, float):
        # By its repr, NaN equals itself.
        return not isinstance(found, float) or (expected != found and repr(expected) != repr(found))
    plain = isinstance(expected, int | str | bytes | set)
    return plain and (type(expected) is not type(found) or expected != found)
