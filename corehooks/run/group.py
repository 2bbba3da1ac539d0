"""The group that a loop calls: the core's, with a `Run`, metrics and skipped steps."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, overload

from torch.amp.grad_scaler import GradScaler
from torch.optim.lr_scheduler import LRScheduler

from corehooks._step.stored_averages import is_for_snapshots, is_of_ema_callback
from corehooks._torch import collectives
from corehooks.core import _checks
from corehooks.core._contract import HOOKS, Hook
from corehooks.core._dispatch import StandIns
from corehooks.core._group import Group
from corehooks.core.check import Listener
from corehooks.core.protocols import B, M, Opt
from corehooks.run._firing import FiringCheck, PollCheck
from corehooks.run._metrics import StandardMetrics
from corehooks.run._protocols import Average, OwnsWeights, WrapsHooks
from corehooks.run._stand_ins import ConstantSchedule, disabled_scaler
from corehooks.run.hooks import AnyCallback, Callback
from corehooks.run.run import Run
from corehooks.run.step import SkipDecision

# Not Iterable: a dict is one too, which leaves mypy unable to infer its values.
Callbacks = Sequence[AnyCallback[M, B, Opt] | None] | Mapping[str, AnyCallback[M, B, Opt] | None]
METRIC_HOOKS = ("on_before_log_metrics", "on_log_metrics")

_PICKLE_VERSION = 1
# The attributes that a pickle leaves out, or stores in a form of its own.
_INTERNALS = {
    *("_require", "_hooks", "_members", "_ended", "_compiled", "_found", "_numbers"),
    *("_member_ids", "_hooks_in_use", "metrics", "_trainer_logs", "trainers_loggers"),
    "_skip_decision",
}


class CallbackGroup(Group, Callback[M, B, Opt], Generic[M, B, Opt]):
    """Has every hook as a method, which calls the callbacks that implement it.

    Higher `priority` runs first, and ties keep their order. Leaving a `with` block fires
    `on_error` if it raised, then `on_app_end`.

    Args:
        callbacks: A sequence, or a mapping from name to callback. Saved state goes by name.
            None is passed over, as a config gives that for a callback that is switched off.
        run: Handed to each callback in `on_attach`.
        require: A Protocol whose hooks every callback must have.
        hooks: A Protocol with hooks of your own, to check and dispatch as well. Those that a
            callback's class names in `@callback(hooks=)` are added by themselves.
    """

    run: Run
    trainers_loggers: Any = None
    """While a bridge runs: the `TrainersLoggers` that get what callbacks record."""
    _always_watches_skips = _trainer_logs = _trusts_the_loop = False
    _STAND_INS: ClassVar[StandIns] = {
        "scheduler": ConstantSchedule,
        "grad_scaler": lambda optimizer: disabled_scaler(),
    }

    @overload
    def __init__(
        self,
        callbacks: Callbacks[M, B, Opt] = (),
        run: Run | None = None,
        require: type | None = None,
    ) -> None: ...
    @overload
    def __init__(
        self,
        callbacks: Iterable[object] | Mapping[str, object] = (),
        run: Run | None = None,
        require: type | None = None,
        *,
        hooks: type | None,
    ) -> None: ...
    def __init__(
        self,
        callbacks: Any = (),
        run: Run | None = None,
        require: type | None = None,
        *,
        hooks: type | None = None,
    ) -> None:
        if run is not None and not isinstance(run, Run):
            raise TypeError(f"run must be a corehooks.Run, not a {type(run).__name__}.")
        super().__init__(callbacks, Run() if run is None else run, require, hooks)

    def add(self, callback: AnyCallback[M, B, Opt], name: str | None = None) -> None:
        """Checks and attaches a callback. By default it is named after its class."""
        self._join([(name, callback)])

    if TYPE_CHECKING:  # A loop may pass None here, which no callback gets.

        def on_before_optimizer_step(
            self,
            model: M,
            optimizer: Opt,
            scheduler: LRScheduler | None,
            grad_scaler: GradScaler | None,
            iteration: int = 0,
        ) -> None: ...
        def on_before_zero_grad(
            self, model: M, optimizer: Opt, scheduler: LRScheduler | None, iteration: int = 0
        ) -> None: ...

    def __getstate__(self) -> dict[str, Any]:
        left_out = _INTERNALS | self._hooks.keys()
        return {
            "version": _PICKLE_VERSION,
            "attributes": {key: value for key, value in vars(self).items() if key not in left_out},
            "callbacks": dict(self._members),
            "require": self._require,
            "hooks": {n: hook.declaration for n, hook in self._hooks.items() if n not in HOOKS},
            "ended": sorted(self._ended),
            "metrics": self.metrics.store.totals(),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "attributes" not in state:
            from corehooks._compat.upgrades import load_old_group

            load_old_group(self, state)
            return
        _checks.state_version("a pickled CallbackGroup", state, _PICKLE_VERSION)
        vars(self).update(state["attributes"])
        # No callback is looked at before the first hook: it may not be whole yet.
        self._set_up(state["callbacks"], state["require"])
        self._add_hooks({n: Hook.declared_as(n, method) for n, method in state["hooks"].items()})
        self._ended.update(state["ended"])
        self.metrics.store.add_totals(state["metrics"])

    # For loops and bridges.

    @functools.cached_property
    def metrics(self) -> StandardMetrics:
        """What records and logs this group's metrics."""
        return StandardMetrics(self.run, self)

    @property
    def logs_metrics(self) -> bool:
        """Whether anyone takes the metrics. If nobody does, none are recorded."""
        return self._trainer_logs or self.has_listeners(*METRIC_HOOKS)

    def send_metrics_to(self, logger: Callable[[dict[str, float]], None] | None) -> None:
        """Hands the metrics to a trainer, which later fires the logging hooks itself."""
        self.metrics.trainer_logger, self._trainer_logs = logger, logger is not None
        self._forget_compiled()

    def averages(self) -> list[Average]:
        """The averages of the group's callbacks, for `run.result`."""
        return [each.average() for each in self if isinstance(each, OwnsWeights)]

    def states_for_scoring(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """The saved state of each callback, for scoring a checkpoint. No state is required.

        An average finds its state under another name too, or the raw weights would be scored.
        """
        stateful = self.stateful()
        unclaimed = (state for name, state in saved.items() if name not in stateful)
        spare = (s for s in unclaimed if is_of_ema_callback(s) and not is_for_snapshots(s))
        states = {name: saved[name] for name in stateful if name in saved}
        new = (
            n for n, each in stateful.items() if n not in saved and isinstance(each, OwnsWeights)
        )
        return states | dict(zip(new, spare, strict=False))

    def load_for_scoring(self, saved: Mapping[str, Any]) -> None:
        """Loads `states_for_scoring`. A built-in without state forgets the run that it has seen."""
        states = self.states_for_scoring(saved)
        for name, callback in self.stateful().items():
            callback.load_state_dict(states[name]) if name in states else self.reset_callbacks(name)

    def watch_skips(self) -> None:
        """Turns on the warning about skipped steps, also where nobody takes the metrics."""
        if not self._always_watches_skips:
            self._always_watches_skips = True
            self._forget_compiled()

    def callbacks_needing(self, hook: str) -> list[str]:
        """The names of the callbacks that have this hook, unless it is in `optional_hooks`."""
        owners = (listener.owner for listener in self.listeners(hook))
        return [name for name in owners if hook not in getattr(self[name], "optional_hooks", ())]

    def warn_of_missing(self, hooks: Iterable[str], loop_does_not: str) -> None:
        """Warns of each callback that needs one of these hooks, which the loop never fires."""
        for hook in hooks:
            for name in self.callbacks_needing(hook):
                warnings.warn(f"{loop_does_not} {hook}, which callback {name!r} has.", stacklevel=4)

    def trust_the_loop(self) -> None:
        """Ends the check that the loop fires the hooks that the callbacks have."""
        if not self._trusts_the_loop:
            self._trusts_the_loop = True
            self._forget_compiled()

    # What this adds to the core's group.

    @functools.cached_property
    def _skip_decision(self) -> SkipDecision:
        """The group's one SkipDecision, which outlasts a compilation in the middle of a step."""
        return SkipDecision(self.run)

    def _set_up(self, members: dict[str, Any], require: type | None) -> None:
        super()._set_up(members, require)
        self.run.register(self)

    def _leave(self, *names: str) -> None:
        for name in names:
            self.run.unblock_ephemeral_checkpoints(self[name])
        super()._leave(*names)

    def _own_listeners(self) -> Iterator[object]:
        yield _RankCheck(self)
        yield PollCheck(self.run)
        if not self._trusts_the_loop and len(self):
            yield FiringCheck(self)
        checks_steps = self.has_listeners("on_check_step")
        if checks_steps:
            yield self._skip_decision
        if checks_steps or self.logs_metrics or self._always_watches_skips:
            yield self.metrics.skips
        if self.logs_metrics:
            yield self.metrics

    def _wrapped(self, listeners: list[Listener]) -> list[Listener]:
        """The listeners, with their methods wrapped by each callback that is a `WrapsHooks`."""
        # By its class, since a mock answers to any name.
        for wrapper in (each for each in self if issubclass(type(each), WrapsHooks)):
            wrap = wrapper.wrap_hook
            listeners = [dataclasses.replace(e, method=wrap(e.owner, e.method)) for e in listeners]
        return listeners


class _RankCheck:
    """Raises at the start if the ranks' callbacks differ in a way that would hang them later."""

    priority = math.inf

    def __init__(self, group: CallbackGroup) -> None:
        self._group = group

    def on_train_start(self, model: object, iteration: int = 0) -> None:
        run, logs = self._group.run, self._group.logs_metrics
        kind = f"one that logs every {run.logging_iter} steps" if logs else "none"
        collectives.agree(run, "their metric listeners", kind, collectives.SAME_CALLBACKS)
        checks = self._group.has_listeners("on_check_step")
        collectives.agree(
            run, "whether a callback has on_check_step", checks, collectives.SAME_CALLBACKS
        )
