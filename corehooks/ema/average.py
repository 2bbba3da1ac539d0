"""Exponential moving averages of a model's weights."""

from __future__ import annotations

import multiprocessing
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Generic, Literal, overload

import torch
from torch import Tensor, nn
from typing_extensions import TypeVar

from corehooks._compat import upgrades
from corehooks._step.fused import FusableAverages, FusedUpdate
from corehooks._step.skipping import ValueUnlessSkipped
from corehooks._step.swaps import holds_an_average
from corehooks._torch import module_utils
from corehooks._torch.optimizers import (
    fusing_optimizer,
    master_pairs,
    own_master_pairs,
    refresh_foreign_masters,
)
from corehooks._torch.signals import deferred_signals
from corehooks._torch.tensors import local
from corehooks.core import _checks
from corehooks.ema import _ema_state, _importers, _offload
from corehooks.ema._ema_state import Counts
from corehooks.ema._entries import Entry, check_patterns, values_of
from corehooks.ema._pairing import pair_with_model
from corehooks.ema._swap import Swap, SwapBlock
from corehooks.ema._teacher import Teachers
from corehooks.ema._tracked import TrackedTensors
from corehooks.ema._update import UpdatePlan
from corehooks.ema.decay import DEFAULT_DECAY, Decay, as_decays, decay_over
from corehooks.ops._copy import copy_, refresh_masters

Model = TypeVar("Model", bound=nn.Module, covariant=True, default=Any)
N = TypeVar("N", bound=nn.Module)
_PICKLE_VERSION = 3
_NOTHING = FusableAverages()
_PICKLED_FIELDS = ("names", "places", "parameter", "averaged", "values")


class EMA(Generic[Model]):
    """One or more averages of a model's weights, in fp32, starting as a copy of them.

    Args:
        model: Plain, compiled, DDP or FSDP2. The averages follow its live tensors by name.
        decay: A number, a schedule, or a list of them for several averages.
        buffers: Whether floating-point buffers are copied at each update, or averaged.
        optimizer: If it keeps master weights, the averages follow those.
        exclude: Names of tensors or modules to leave out, with shell wildcards.
        device: Where to keep the averages. By default, beside the weights.
        skip_nonfinite: Skip an update if a weight is NaN or infinite. This waits for the GPU.
    """

    has_a_callback = False
    """Whether an EMACallback updates it, which may do so only after some steps."""

    # The types of DDP and of what torch.compile returns do not say which model is inside.
    @overload
    def __init__(
        self,
        model: Model | nn.parallel.DistributedDataParallel | nn.DataParallel[Model],
        decay: Decay | Sequence[Decay] = ...,
        buffers: Literal["copy", "average"] = ...,
        optimizer: object = ...,
        *,
        exclude: str | Iterable[str] = ...,
        device: torch.device | str | None = ...,
        skip_nonfinite: bool = ...,
    ) -> None: ...
    @overload
    def __init__(
        self: EMA[Any],
        model: Callable[..., Any],
        decay: Decay | Sequence[Decay] = ...,
        buffers: Literal["copy", "average"] = ...,
        optimizer: object = ...,
        *,
        exclude: str | Iterable[str] = ...,
        device: torch.device | str | None = ...,
        skip_nonfinite: bool = ...,
    ) -> None: ...
    def __init__(
        self,
        model: module_utils.Model,
        decay: Decay | Sequence[Decay] = DEFAULT_DECAY,
        buffers: Literal["copy", "average"] = "copy",
        optimizer: object = None,
        *,
        exclude: str | Iterable[str] = (),
        device: torch.device | str | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        _checks.choice("buffers", buffers, ("copy", "average"))
        decays = as_decays(decay)
        patterns = [exclude] if isinstance(exclude, str) else list(exclude)
        model = module_utils.check_model(model)
        check_patterns(model, patterns)
        # As a tensor reports it: "cuda" compares unequal to "cuda:0".
        device = None if device is None else torch.empty(0, device=device).device
        model = module_utils.unwrap(model)
        tracked = TrackedTensors(model, len(decays), buffers == "average", patterns, device)
        self._set_up(tracked, decays, optimizer, _checks.flag("skip_nonfinite", skip_nonfinite))
        self._sync()

    def _set_up(
        self,
        tracked: TrackedTensors,
        decays: tuple[Decay, ...],
        optimizer: object,
        skip_nonfinite: bool,
    ) -> None:
        self.tracked: TrackedTensors = tracked
        self.optimizer: object = optimizer
        self.side_stream: bool = False
        self._decays, self._skip_nonfinite = decays, skip_nonfinite
        self._counts = ValueUnlessSkipped(Counts())
        self._plan = UpdatePlan([], (), ())
        self._unfinished: tuple[FusedUpdate, Counts] | None = None  # Opened, and not yet counted.
        self._teachers = Teachers(tracked, self._before_a_teacher_runs)

    @property
    def num_updates(self) -> int:
        """The number of updates so far. Skipped steps make none."""
        return self._current_counts().updates

    @property
    def steps(self) -> int:
        """The optimizer steps that the updates stand for, which is the schedules' t."""
        return self._current_counts().steps

    @property
    def last_decay(self) -> float | None:
        """The first average's decay in the last update, or None before there was one."""
        return next(iter(self._current_counts().last_decays), None)

    def update(self, steps: int = 1, *, skip: Tensor | None = None) -> bool:
        """Moves the averages toward the weights. Returns False if `skip_nonfinite` prevented that.

        An update that stands for several optimizer `steps` uses the product of their decays. If
        `skip` is not 0, which only its device finds out, nothing moves and nothing is counted.
        """
        if torch.compiler.is_compiling():
            # Traced, the schedule's ever-changing numbers would cause a recompilation each step.
            eager = torch.compiler.disable(self.update)  # type: ignore[no-untyped-call]
            return bool(eager(steps, skip=skip))
        return self._update(self._counts_after(steps), skip, frozenset())

    @contextmanager
    def fused_update(self, steps: int = 1) -> Iterator[None]:
        """Updates within the step of one of our optimizers, in the same pass over the weights.

        Tensors that the step does not write are averaged when the block ends. If the block takes
        no step, or that step is skipped, there is no update.
        """
        optimizer = fusing_optimizer(self.optimizer)
        if optimizer is None:
            raise ValueError(
                "fused_update() needs EMA(model, optimizer=...) with one MasterWeightOptimizer or "
                "FusedAdamW, or a CombinedOptimizer. With any other, call update() after the step."
            )
        counts = self._counts_after(steps)
        if self._unfinished is not None:  # An outer block has asked already.
            yield
            return
        # A new average starts from the weights after the step, and a check must see those too.
        fuses = not self._skip_nonfinite
        _offload.wait_for_side_stream()
        needs_sync = fuses and not self.tracked.is_current(master_pairs(self.optimizer))
        if needs_sync and (fuses := not self.tracked.has_new_tensors()):
            self._sync()
        self._plan.refuse_capture()
        update = FusedUpdate(self._plan.fusable if fuses else _NOTHING, _lerp_weights(counts))
        try:
            self._unfinished = update, counts
            optimizer.pending_updates.append(update)
            yield
        finally:
            if update in optimizer.pending_updates:
                optimizer.pending_updates.remove(update)
            self._finish_fused_update()
            self._unfinished = None

    def restart(self) -> None:
        """Makes every average a copy of the weights again, and forgets the updates."""
        self._refuse_while_swapped("restart")
        self.synchronize()
        with deferred_signals():
            refresh_masters(own_master_pairs(self.optimizer))
            self.tracked.restart()
            self._counts.set(Counts())
            self._refresh_teachers()

    def synchronize(self, *, may_drop: bool = True) -> None:
        """Follows any change of the model, and waits for averages that are updated on the CPU.

        Every method that reads an average does this by itself, so only a benchmark needs it.
        Without `may_drop`, it raises if the model has lost a tensor that has an average.
        """
        self._finish_fused_update()
        _offload.wait_for_side_stream()
        self._sync(may_drop)
        self._plan.offload.wait()

    def swapped(
        self,
        index: int = 0,
        *,
        backup_device: torch.device | str | None = None,
        keep_buffers: bool = False,
    ) -> SwapBlock:
        """A block in which the model has the average's values. Its own come back bit for bit.

        The model's own are backed up on `backup_device`: by default, where the averages are. With
        `keep_buffers`, the average takes the buffers as the block leaves them (`update_bn`).
        """
        backup = self.tracked.device if backup_device is None else torch.device(backup_device)
        keep_buffers = _checks.flag("keep_buffers", keep_buffers)
        return SwapBlock(partial(self._swap, self._checked_index(index), backup, keep_buffers))

    @overload
    def module(self, index: int = 0, *, into: None = None, own_buffers: bool = False) -> Model: ...
    @overload
    def module(self, index: int = 0, *, into: N, own_buffers: bool = False) -> N: ...
    def module(
        self, index: int = 0, *, into: nn.Module | None = None, own_buffers: bool = False
    ) -> nn.Module:
        """A network in eval mode, without gradients, that always holds the average.

        The same call gives the same network. Do not write to its parameters: in fp32 they are the
        average's own memory.

        Args:
            into: A network like the model, to use in place of a copy of it. FSDP2 needs this.
            own_buffers: Leave it its own buffers, such as BatchNorm's, and save them with the EMA.
        """
        index, own_buffers = self._checked_index(index), _checks.flag("own_buffers", own_buffers)
        self.synchronize(may_drop=False)
        if not (self._teachers or self.has_a_callback):  # A teacher may lag until the first update.
            self._refuse_if_stale(index)
        return self._teachers.network(index, into, own_buffers)

    def copy_to(self, model: nn.Module | None = None, index: int = 0) -> None:
        """Writes the average into the model and its master weights, or into another like it."""
        if model is not None:
            module_utils.check_is_module(model)
        index = self._checked_index(index)
        self._refuse_if_stale(index)
        if model is None or module_utils.unwrap(model) is self.tracked.model:
            self._copy_to_own_model(index)
        else:
            tensors, entries = pair_with_model(model, self.tracked)
            copy_(tensors, values_of(entries, index))

    def load_average(
        self, source: Any, index: int | None = None, *, steps: int | None = None, run_steps: int = 0
    ) -> None:
        """Starts from an existing average. It loads all of it, or raises and changes nothing.

        Args:
            source: A module or a state dict; an `EMA`, diffusers' `EMAModel`, timm's `ModelEmaV3`,
                the average of ema-pytorch or torch-ema, or torch's `AveragedModel`, or its state;
                or a checkpoint of Lightning's `WeightAveraging`.
            index: The average to load. By default, all.
            steps: The steps that it has seen. By default, its own count if it has one.
            run_steps: The steps that this run has taken, from which a schedule goes on if the
                source has no count.
        """
        self._refuse_while_swapped("load_average")
        count, tracked = len(self._decays), self.tracked
        indices = range(count) if index is None else [self._checked_index(index)]
        self.synchronize()
        found = _importers.find(source, tracked.all)
        if len(found.averages) not in (1, count):
            raise ValueError(
                f"The source has {len(found.averages)} averages, and this EMA keeps {count}. Pass "
                "one of them, as from model_state_dict(index)."
            )
        needed = [entry for entry in tracked.entries if not entry.is_buffer]
        matched = [_importers.match(each, tracked.all, needed) for each in found.averages]
        loaded = {each: matched[each % len(matched)] for each in indices}
        steps = _checks.optional_count("steps", found.steps if steps is None else steps, 0)
        counts = _importers.counts_after_loading(
            self._current_counts(), self._decays, indices, steps, run_steps
        )
        with deferred_signals():
            self._write_loaded_averages(
                _importers.values_to_load(tracked.included, loaded, count), counts
            )
            for each, tensors in loaded.items():
                self._teachers.load_average(each, tensors)

    def model_state_dict(self, index: int = 0) -> dict[str, Any]:
        """The unwrapped model's state dict, with views of the average in place of the weights."""
        index = self._checked_index(index)
        if self._is_stale(index):
            return self.tracked.model.state_dict()
        # Put in the weights' places for a moment, so that state-dict hooks work on the average.
        with deferred_signals(), ExitStack() as restore:
            for entry in self.tracked.entries:
                for holder, key in entry.places:
                    restore.callback(holder.__setitem__, key, holder[key])
                    holder[key] = entry.value(index)
            return self.tracked.model.state_dict()

    def state_dict(self) -> dict[str, Any]:
        """Views of the averages, and the counts. It loads with `weights_only=True`."""
        self._refuse_while_swapped("state_dict")
        self.synchronize(may_drop=False)
        return _ema_state.pack(self.tracked, self._current_counts(), self._teachers.buffers())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads all of `state`, or raises and changes nothing."""
        self._refuse_while_swapped("load_state_dict")
        self.synchronize()
        values, counts = _ema_state.unpack(state, self.tracked), _ema_state.counts_of(state)
        buffers = state.get("module_buffers", {})
        _ema_state.check_teacher_buffers(buffers, self._teachers.buffers())
        _ema_state.warn_of_another_decay(self._decays, counts)
        with deferred_signals():
            # The state decides what has an average: freezing may be yet to happen in this run.
            self._write_loaded_averages(values, counts)
            self._teachers.load_buffers(buffers)

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_while_swapped("Copying or pickling an EMA")
        self._finish_fused_update()
        self._plan.offload.wait()
        tracked = self.tracked
        return {
            "pickle_version": _PICKLE_VERSION,
            "model": tracked.model,
            "optimizer": self.optimizer,
            "decays": self._decays,
            "average_buffers": tracked.average_buffers,
            "exclude": list(tracked.exclude),
            "device": tracked.device,
            "skip_nonfinite": self._skip_nonfinite,
            "side_stream": self.side_stream,
            "counts": self._current_counts()._asdict(),
            "entries": [{key: getattr(e, key) for key in _PICKLED_FIELDS} for e in tracked.entries],
            **self._teachers.pickled(),
            "attributes": {k: v for k, v in vars(self).items() if k not in _OWN_ATTRIBUTES},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restores a pickle without reading the model, which may hold this EMA and not be whole."""
        if "pickle_version" not in state:
            state = upgrades.upgrade_ema(state)
        _checks.state_version(
            "a pickled EMA", {"version": state["pickle_version"]}, _PICKLE_VERSION
        )
        options = state["average_buffers"], state["exclude"], state["device"]
        tracked = TrackedTensors(state["model"], len(state["decays"]), *options)
        tracked.replace_entries([Entry(**entry) for entry in state["entries"]])
        if multiprocessing.parent_process():  # Spawned ranks would all update the same memory.
            for entry in tracked.entries:
                entry.values = [_unshared(value) for value in entry.values]
        self._set_up(tracked, state["decays"], state["optimizer"], state["skip_nonfinite"])
        self.side_stream = state["side_stream"]
        self._counts.set(
            Counts(**{k: v for k, v in state["counts"].items() if k in Counts._fields})
        )
        self._teachers.unpickle(state)
        vars(self).update(state["attributes"])

    def __repr__(self) -> str:
        return f"EMA(decay={list(self._decays)}, num_updates={self.num_updates})"

    def _sync(self, may_drop: bool = True) -> None:
        """Matches the averages and the teachers to the model, if that has changed."""
        masters = master_pairs(self.optimizer)
        if not self.tracked.is_current(masters):
            self._plan.offload.wait()
            self.tracked.sync(masters, may_drop=may_drop)
            self._plan = UpdatePlan(self.tracked.entries, masters, own_master_pairs(self.optimizer))
            self._teachers.link()

    def _is_stale(self, index: int) -> bool:
        """Synchronizes, and says whether the weights have moved though the average never has."""
        self.synchronize(may_drop=False)
        is_swapped = holds_an_average(entry.tensor for entry in self.tracked.entries)
        return not (self.num_updates or is_swapped or self.tracked.weights_equal(index))

    def _refuse_if_stale(self, index: int) -> None:
        if self._is_stale(index):
            raise RuntimeError(
                "This average was never updated, and holds the weights as they were at its start. "
                "Call update() after each optimizer step, or restart() after loading weights."
            )

    def _current_counts(self) -> Counts:
        self._finish_fused_update()
        return self._counts.value

    def _finish_fused_update(self) -> None:
        """Completes and counts an update that the optimizer's step has begun.

        Every use does this first, as Ctrl-C may come between the step and the block's end.
        """
        if self._unfinished is not None and (done := self._unfinished[0].done) is not None:
            with deferred_signals():
                (update, counts), self._unfinished = self._unfinished, None
                self._update(counts, update.skip, done)

    def _counts_after(self, steps: int) -> Counts:
        self._refuse_while_swapped("update")
        before = self._current_counts()
        first, last = before.steps + 1, before.steps + _checks.count("steps", steps)
        decays = tuple([decay_over(decay, first, last) for decay in self._decays])
        return Counts(before.updates + 1, last, steps, decays)

    def _update(self, counts: Counts, skip: Tensor | None, done: Set[int]) -> bool:
        """Moves the averages of all but `done`, which an optimizer's pass has moved, and counts."""
        all_were_fused = bool(done) and len(done) == len(self._plan.entries)
        if not all_were_fused:
            _offload.wait_for_side_stream()
            self._sync()
            self._plan.refuse_capture()
            self._plan.offload.side_stream = self.side_stream
            if not self.tracked.parameter_ids:
                raise RuntimeError(
                    "This EMA has no parameter to average: all are frozen or excluded. Build it "
                    "while they require gradients, or update it before zero_grad()."
                )
        if self._skip_nonfinite and not skip and not self._plan.all_finite():
            message = f"EMA update {counts.updates} was skipped: a weight is NaN or infinite."
            warnings.warn(message, RuntimeWarning, stacklevel=3)
            return False
        with deferred_signals():
            if not all_were_fused:
                self._plan.run(_lerp_weights(counts), skip, done)
            self._counts.set(counts, unless=skip)
            self._refresh_teachers()
        return True

    def _swap(self, index: int, backup: torch.device | None, keep_buffers: bool) -> Generator[None]:
        is_stale = self._is_stale(index)  # Then it is only an old copy of the model.
        tracked = self.tracked
        kept = [entry for entry in tracked.entries if entry.is_buffer] if keep_buffers else []
        if kept and len(self._decays) > 1 and not tracked.average_buffers:
            raise ValueError(
                "These averages share one copy of the buffers, so keep_buffers would overwrite "
                "the others'. Use EMA(buffers='average'), or module(own_buffers=True)."
            )
        swap = Swap(tracked)
        try:
            try:
                swap.enter(None if is_stale else index, backup)
                yield
            finally:
                if kept and swap.is_open:
                    copy_(values_of(kept, index), [entry.tensor for entry in kept])
                    self._refresh_teachers()
                swap.exit()
        finally:
            swap.exit()  # In case the first was interrupted before it could hold signals back.

    def _refuse_while_swapped(self, action: str) -> None:
        if holds_an_average(entry.tensor for entry in self.tracked.entries):
            raise RuntimeError(
                f"{action} is refused inside swapped(), where the model holds an average. Do it "
                "after the block."
            )

    def _copy_to_own_model(self, index: int) -> None:
        self._refuse_while_swapped("copy_to")
        entries = self.tracked.entries
        master_of = {id(parameter): master for parameter, master in self.tracked.masters}
        with_masters = [entry for entry in entries if id(entry.parameter) in master_of]
        with deferred_signals():
            copy_(self.tracked.live.get(), values_of(entries, index))
            copy_(
                [master_of[id(entry.parameter)] for entry in with_masters],
                values_of(with_masters, index),
            )
            refresh_foreign_masters(self.optimizer)

    def _checked_index(self, index: int) -> int:
        """The index counted from the front."""
        count = len(self._decays)
        if _checks.count("index", index, -count) >= count:
            raise IndexError(f"There is no average {index}: this EMA keeps {count}.")
        return index % count

    def _refresh_teachers(self) -> None:
        if self._teachers:
            self._plan.offload.wait()
            self._teachers.refresh()

    def _before_a_teacher_runs(self) -> None:
        if self.tracked.was_converted():
            self.synchronize()

    def _write_loaded_averages(
        self, values: Mapping[Entry, Sequence[Tensor | None]], counts: Counts
    ) -> None:
        _ema_state.write(self.tracked, values)
        self._counts.set(counts)
        if self._teachers:
            # No new average starts yet: the model's own weights may be the next to be loaded.
            self.tracked.sync(master_pairs(self.optimizer), start_new=False)
            self._teachers.link()


def _unshared(value: Tensor) -> Tensor:
    return value.clone() if local(value).is_shared() else value  # type: ignore[no-untyped-call]


def _lerp_weights(counts: Counts) -> list[float]:
    return [1 - decay for decay in counts.last_decays]


_OWN_ATTRIBUTES = {
    *("tracked", "optimizer", "side_stream", "_decays", "_skip_nonfinite", "_counts", "_plan"),
    *("_unfinished", "_teachers"),
}
