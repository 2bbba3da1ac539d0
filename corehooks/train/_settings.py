"""Lets the settings that a script has changed since a checkpoint take effect when it resumes.

An optimizer's state mixes settings with progress: `lr` is both. So a checkpoint also holds the
settings as its script made them, before any step. What this script makes otherwise has changed.
"""

from __future__ import annotations

import math
import numbers
import warnings
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.optim import lr_scheduler

from corehooks._checkpoint.folders import CheckpointError
from corehooks.run._protocols import ClipsGradients, OwnsWeights
from corehooks.run._stand_ins import ConstantSchedule
from corehooks.train._added_groups import CYCLED_KEYS, SCHEDULE_KEYS, AddedGroups
from corehooks.train._freezing import Freezing
from corehooks.train._step_runner import StepRunner

Values = dict[str, Any]

_NOT_SETTINGS = {"params", "param_names"}
_PROGRESS = {"last_epoch", "_step_count", "_last_lr", "_get_lr_called_within_step", "_is_initial"}
# Formats 1 and 2 do not tell a setting from a counter, such as a schedule-free optimizer's `k`.
_KNOWN_SETTINGS = SCHEDULE_KEYS | {"weight_decay", "betas", "eps", "momentum", "dampening"}
_KNOWN_SETTINGS |= {"nesterov", "alpha", "rho", "amsgrad", "centered", "maximize"}
_SCALER_KEYS = ("growth_factor", "backoff_factor", "growth_interval")

# For an optimizer or scheduler that an earlier fit used: its settings then, and how it was left.
_earlier_fits: weakref.WeakKeyDictionary[Any, tuple[list[Values], list[Values]]]
_earlier_fits = weakref.WeakKeyDictionary()


class ScriptSettings:
    """The settings of the optimizer, the scheduler and the scaler, as `fit` was given them.

    Attributes:
        freezing, added_groups: How the run has since changed what it trains.
    """

    def __init__(self, runner: StepRunner) -> None:
        self._runner = runner
        self._optimizer_is_used = _earlier_fit_of(runner.optimizer) is not None
        self._scheduler_is_used = _earlier_fit_of(runner.scheduler) is not None
        self._groups = _with_original_settings(runner.optimizer, self._live_groups())
        (self._scheduler,) = _with_original_settings(runner.scheduler, [self._live_scheduler()])
        self._scaler = {k: v for k, v in runner.scaler.state_dict().items() if k in _SCALER_KEYS}
        self._function_rates: list[float] | None = None
        self._others = _other_settings(runner)
        self._earlier_stages: list[Values] = []  # The settings of the fits with another `max_iter`.
        self._replayed_groups: dict[int, Values] = {}  # By their index in the checkpoint.
        self.freezing, self.added_groups = Freezing(runner), AddedGroups(runner)

    def state_dict(self) -> Values:
        return {
            "groups": self._groups,
            "scheduler": self._scheduler,
            "scaler": self._scaler,
            "others": self._others,
            "max_iter": self._runner.group.run.max_iter,
            "earlier_stages": self._earlier_stages,
        }

    def edits_since(self, earlier: Values | None, iteration: int) -> list[str]:
        """Describes each setting that the script had otherwise when it saved that iteration.

        A script that trains in stages, with a fit for each, is compared with its own stage.
        """
        max_iter = self._runner.group.run.max_iter or 0
        # Older checkpoints do not say whether a later stage has saved them.
        if earlier is None or ("max_iter" not in earlier and iteration > max_iter):
            return []
        stages = earlier.get("earlier_stages", ())
        earlier = next((each for each in stages if each["max_iter"] == max_iter), earlier)
        pairs = [(self._scaler, earlier["scaler"])]
        for own, was in zip(self._groups, earlier["groups"], strict=False):
            # A setting that the state did not fit was saved as it was used.
            pairs.append(
                ({k: own[k] for k in own if k in was and not _needs_other_state(was, k)}, was)
            )
        if (others := earlier.get("others", {})).get("world_size") == self._others["world_size"]:
            pairs.append((self._others, others))
        shared = [
            ({k: own[k] for k in own if k in was}, {k: was[k] for k in own if k in was})
            for own, was in pairs
        ]
        shared.append((self._scheduler, earlier["scheduler"]))
        return list(dict.fromkeys(line for pair in shared for line in _differences(*pair)))

    def remember(self) -> None:
        """Records how this fit leaves the optimizer and the scheduler.

        Call it at the end of a fit, or the next would take these objects' progress for edits.
        """
        with suppress(TypeError):  # One that cannot be hashed.
            _earlier_fits[self._runner.optimizer] = self._groups, self._live_groups()
            _earlier_fits[self._runner.scheduler] = [self._scheduler], [self._live_scheduler()]

    def apply_to(self, state: Values, iteration: int) -> None:
        """Writes the changes into a checkpoint's state, before that is loaded.

        `state["scheduler"]` becomes the state to load, or None if the live one is right as it is.
        """
        all_groups, earlier = state["optimizer"]["param_groups"], state.get("settings")
        self._keep_stages(earlier)
        missing = self.added_groups.begin_resume(state)
        saved_groups = [group for index, group in enumerate(all_groups) if index not in missing]
        live_groups = list(self._runner.optimizer.param_groups)  # A replay may add to them.
        ((kind, saved_scheduler),) = state["scheduler"].items()
        if kind != type(self._runner.scheduler).__name__:
            self._restart_scheduler()
            self._warn_of_other_scheduler(kind)
            scheduled: set[str] | None = set(CYCLED_KEYS)
            changes = self._changes(self._groups, saved_groups, earlier)
        else:
            changes, scheduled = self._reschedule(saved_groups, saved_scheduler, earlier, iteration)
        for index, (saved, live) in enumerate(zip(saved_groups, live_groups, strict=True)):
            taken = set() if scheduled is None else scheduled | SCHEDULE_KEYS
            if "momentum" in taken & saved.keys() and _needs_other_state(saved, "momentum"):
                if "max_momentum" in live:
                    raise CheckpointError(
                        "The saved optimizer has no momentum for this scheduler to cycle. Give the "
                        "scheduler cycle_momentum=False."
                    )
                taken.discard("momentum")
            for key in sorted(changes[index] - taken):
                if self._takes_effect(index, key, live, saved, earlier):
                    saved[key] = live[key]
            for key in taken:
                if key in live:
                    saved[key] = live[key]
                else:
                    saved.pop(key, None)
        if scheduled is not None:
            for index, live in self._replayed_groups.items():
                all_groups[index].update(
                    {k: live[k] for k in live if k in scheduled | SCHEDULE_KEYS}
                )
        self.added_groups.add_the_rest()
        state["scheduler"] = saved_scheduler if scheduled is None else None
        if scheduled is None:
            self._function_rates = self._rates_by_function(saved_scheduler)
        self._apply_to_scaler(state["scaler"], earlier)

    def follow_changed_function(self) -> None:
        """Gives the first step the rate of a LambdaLR's new function, which no state shows.

        Call it once all state is back. A function that depends on that state is left alone.
        """
        scheduler, groups = self._runner.scheduler, self._runner.optimizer.param_groups
        rates = self._function_rates
        if rates is None or rates != self._rates_by_function(vars(scheduler)):
            return
        if len(scheduler._last_lr) != len(groups):  # A group has come since the last step.
            return
        for index, (group, rate) in enumerate(zip(groups, rates, strict=False)):
            last = float(scheduler._last_lr[index])
            if float(group["lr"]) == last and not math.isclose(last, rate, rel_tol=1e-6):
                _set_rate(group, rate)
                scheduler._last_lr[index] = rate

    def _keep_stages(self, earlier: Values | None) -> None:
        """Takes over the settings of each fit before this one that had another `max_iter`."""
        last = dict(earlier or {})
        stages = [*last.pop("earlier_stages", ()), last]
        own = self._runner.group.run.max_iter
        self._earlier_stages = [each for each in stages if each.get("max_iter", own) != own]

    def _live_groups(self) -> list[Values]:
        return _plain_groups(self._runner.optimizer.param_groups)

    def _live_scheduler(self) -> Values:
        state: Values = _plain(self._runner.scheduler.state_dict())
        return state

    def _changes(
        self, groups: list[Values], saved_groups: list[Values], earlier: Values | None
    ) -> list[set[str]]:
        """For each group, the keys whose values are neither the saved script's nor the saved."""
        changes = []
        for index, saved in enumerate(_plain_groups(saved_groups)):
            own = groups[index] if index < len(groups) else {}
            keys = {key for key in own if key not in saved or own[key] != saved[key]}
            if earlier is None or index >= len(earlier["groups"]):
                keys &= _KNOWN_SETTINGS
            else:
                keys -= {
                    key for key, was in earlier["groups"][index].items() if own.get(key) == was
                }
            if "initial_lr" in own and self._has_scheduler() and not self._scheduler_is_used:
                keys.discard("lr")  # The scheduler has just set it.
            changes.append(keys)
        return changes

    def _has_scheduler(self) -> bool:
        return not isinstance(self._runner.scheduler, ConstantSchedule)

    def _reschedule(
        self,
        saved_groups: list[Values],
        saved_scheduler: Values,
        earlier: Values | None,
        iteration: int,
    ) -> tuple[list[set[str]], set[str] | None]:
        """Brings a changed schedule to the saved step.

        Returns the groups' changes, and the keys that the schedule drives. Those are None if it has
        not changed, and loading the saved state then undoes any replay.
        """
        changes, saved = self._changes(self._groups, saved_groups, earlier), _plain(saved_scheduler)
        differing = _differences(self._scheduler, saved)
        if earlier is not None and not _differences(self._scheduler, earlier["scheduler"]):
            differing = []
        if not self._has_scheduler() or not (differing or any(changes)):
            return changes, None
        scheduler = self._runner.scheduler
        steps = _position(saved_scheduler, iteration)
        steps -= _position(scheduler.state_dict(), iteration + 1 if self._scheduler_is_used else 0)
        if steps < 0:
            if differing:
                _warn(
                    f"The scheduler has changed ({'; '.join(differing)}), but is already past the "
                    "checkpoint's step, so the saved one is used. Build a new one to use yours."
                )
            return changes, None
        self._restart_scheduler()
        driven = self._replay(steps, iteration)
        if earlier is None:  # Only now can they be compared: both are at the same step.
            changes = self._changes(self._live_groups(), saved_groups, None)
            differing = _differences(self._live_scheduler(), saved)
            if differing and type(scheduler).__module__ != lr_scheduler.__name__:
                _warn(
                    f"The scheduler differs from the saved one ({'; '.join(differing)}). This "
                    "script's is used. For the saved one, give the scheduler those values."
                )
        is_changed = differing or any(keys & (SCHEDULE_KEYS | driven) for keys in changes)
        return changes, driven if is_changed else None

    def _replay(self, steps: int, iteration: int) -> set[str]:
        """Steps the scheduler up to `iteration`. Returns the groups' keys that it has changed."""
        groups = list(self._runner.optimizer.param_groups)
        before = _plain_groups(groups)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r".*lr_scheduler\.step\(\)")
                for done in range(iteration - steps, iteration):
                    self._replayed_groups |= self.added_groups.add_those_of(done)
                    self._runner.scheduler.step()
        except (ValueError, IndexError) as error:
            raise CheckpointError(
                f"This script's scheduler cannot take the {steps} steps that the saved one has "
                f"taken. Make its schedule longer. {error}"
            ) from error
        pairs = zip(before, _plain_groups(groups), strict=True)
        return {key for old, new in pairs for key in new if new[key] != old.get(key)}

    def _restart_scheduler(self) -> None:
        """Resets a new scheduler on a used optimizer to the initial learning rates.

        It would otherwise start from the last learning rate of the old scheduler.
        """
        scheduler: Any = self._runner.scheduler
        if self._scheduler_is_used or not self._optimizer_is_used or not self._has_scheduler():
            return
        is_chain = isinstance(scheduler, lr_scheduler.ChainedScheduler)
        parts = scheduler._schedulers if is_chain else [scheduler]
        # A SequentialLR goes back to the initial rates by itself.
        if all(
            getattr(part, "last_epoch", None) == 0 and hasattr(part, "base_lrs") for part in parts
        ):
            for group in self._runner.optimizer.param_groups:
                _set_rate(group, float(group["initial_lr"]))
            for part in parts:
                part.last_epoch = -1
                part._initial_step()

    def _warn_of_other_scheduler(self, saved_kind: str) -> None:
        saved = "no scheduler" if saved_kind == ConstantSchedule.__name__ else f"a {saved_kind}"
        rate = float(self._runner.optimizer.param_groups[0].get("lr", math.nan))
        own = f"has none, and trains at lr={rate:g}"
        if self._has_scheduler():
            name = type(self._runner.scheduler).__name__
            own = f"has a {name}, which starts afresh from its own first step, at lr={rate:g}"
        _warn(f"The saved run had {saved}. This one {own}. To go on as saved, resume with {saved}.")

    def _takes_effect(
        self, index: int, key: str, live: Values, saved: Values, earlier: Values | None
    ) -> bool:
        """Whether the script's value of a setting replaces the saved value. Warns if in doubt."""
        own = _plain(live[key])
        if key not in saved:
            return True
        was = _plain(saved[key])
        both = f"In the optimizer's group {index}, {key} is {own} here and was {was} when saved."
        if _needs_other_state(saved, key):
            self._groups[index][key] = was  # So that the next resume says it again.
            _warn(
                f"{both} The saved state fits only {was}, so that is used. A new run, in a new "
                f"checkpoint_dir, can use {own}."
            )
            return False
        if earlier is None or index >= len(earlier["groups"]):
            both += " The checkpoint does not say whether the script or a callback changed it."
            if key == "lr" and own > was:  # As a callback leaves it that cuts it on a plateau.
                _warn(f"{both} {was} is used. For {own}, set it in a callback's on_train_start.")
                return False
            _warn(f"{both} {own} is used. For {was}, put that in the script.")
        elif (first := earlier["groups"][index].get(key, was)) != was:
            _warn(
                f"{both} The saved run had moved it there from {first}. {own} is used. To go on "
                f"from {was}, put {first} back in the script."
            )
        return True

    def _rates_by_function(self, state: Mapping[str, Any]) -> list[float] | None:
        scheduler = self._runner.scheduler
        if type(scheduler) is not lr_scheduler.LambdaLR:
            return None
        if not all(isinstance(each, FunctionType | partial) for each in scheduler.lr_lambdas):
            return None  # An object's attributes are in the state, and a call may change them.
        pairs = zip(state["base_lrs"], scheduler.lr_lambdas, strict=False)
        with suppress(Exception):  # It may need state that is not loaded yet.
            return [float(base * function(state["last_epoch"])) for base, function in pairs]
        return None

    def _apply_to_scaler(self, saved: Values, earlier: Values | None) -> None:
        was = saved if earlier is None else earlier["scaler"]
        if saved and (changed := {k: v for k, v in self._scaler.items() if v != was.get(k)}):
            saved.update(changed)
            # The scale grows when the count equals the interval, so it must not be past it.
            saved["_growth_tracker"] = min(saved["_growth_tracker"], saved["growth_interval"] - 1)


def _other_settings(runner: StepRunner) -> Values:
    """The settings that a resume need not merge, and that only tell one run from another."""
    run, clipping = runner.group.run, ("max_grad_norm", "skip_spikes")
    return {
        "world_size": run.world_size,
        "grad_accum_iter": run.grad_accum_iter,
        "batch_size": runner.stream.batch_size,
        "autocast": str(runner.autocast),
        **{name: _plain(vars(runner.optimizer).get(name)) for name in clipping},
        **_settings_of_callbacks(runner),
    }


def _settings_of_callbacks(runner: StepRunner) -> Values:
    """The built-ins' settings that shape the result: a clip and the decays of an average."""
    settings: Values = {}
    for name, callback in runner.group.items():
        if isinstance(callback, ClipsGradients):
            settings[f"{name}'s max_norm"] = callback.clips_to()
        if isinstance(callback, OwnsWeights):
            settings[f"{name}'s decay"] = callback.average().describe_decays()
    return settings


def _needs_other_state(saved_group: Values, key: str) -> bool:
    """Whether the setting decides which state an optimizer makes at its first step."""
    makes_momentum_once = "centered" in saved_group  # RMSprop.
    if key in ("amsgrad", "centered") or (key == "momentum" and makes_momentum_once):
        return not saved_group[key]
    return key == "initial_accumulator_value"


def _earlier_fit_of(owner: Any) -> tuple[list[Values], list[Values]] | None:
    with suppress(TypeError):
        return _earlier_fits.get(owner)
    return None


def _with_original_settings(owner: Any, live: list[Values]) -> list[Values]:
    """Puts back the settings of an earlier fit, but for settings that were edited after it."""
    settings, left = _earlier_fit_of(owner) or ([], [])
    result = list(live)
    for index, (was, then, now) in enumerate(zip(settings, left, live, strict=False)):
        result[index] = was | {k: v for k, v in now.items() if k not in then or then[k] != v}
    return result


def _plain_groups(groups: list[Values]) -> list[Values]:
    return [{k: _plain(v) for k, v in group.items() if k not in _NOT_SETTINGS} for group in groups]


def _plain(value: Any) -> Any:
    """A copy that can be stored and compared with ==, without a scheduler's counters."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items() if key not in _PROGRESS}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if hasattr(value, "tolist"):  # A tensor, or numpy's.
        return _plain(value.tolist())
    if isinstance(value, numbers.Real) and math.isnan(value):
        return "nan"
    return value if type(value) in (bool, int, float, str, type(None)) else type(value).__name__


def _differences(own: Any, saved: Any, path: str = "") -> list[str]:
    """Describes each value that differs."""
    if isinstance(own, dict) and isinstance(saved, dict):
        # torch's versions differ in which of these they keep.
        optional = {key for key in own.keys() ^ saved.keys() if key.startswith(("_", "verbose"))}
        keys = [key for key in own | saved if key not in optional]
        return [line for k in keys for line in _differences(own.get(k), saved.get(k), k)]
    if isinstance(own, list) and isinstance(saved, list) and len(own) == len(saved):
        return [line for pair in zip(own, saved, strict=True) for line in _differences(*pair, path)]
    return [] if own == saved else [f"{path} is {own} here and was {saved}"]


def _position(state: Mapping[str, Any], otherwise: int) -> int:
    """The steps that a scheduler has taken. A ChainedScheduler leaves the count to its parts."""
    if "last_epoch" not in state and state.get("_schedulers"):
        return _position(state["_schedulers"][0], otherwise)
    return int(state.get("last_epoch", otherwise))


def _set_rate(group: Values, rate: float) -> None:
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=3)
