"""Exponential moving averages of a model's weights."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, TypeVar, overload

import torch
from torch import Tensor, nn

from corehooks import _checks, _compat, _modules
from corehooks._optimizers import (
    is_ours,
    leaf_optimizers,
    master_pairs,
    own_master_pairs,
    refresh_foreign_masters,
)
from corehooks._signals import deferred_signals
from corehooks.ops._copy import copy_
from corehooks.weights import _ema_state, _importers, _offload, _swap
from corehooks.weights._average_plan import AveragePlan
from corehooks.weights._entries import Entry, check_patterns
from corehooks.weights._model_copy import copy_without_weights, refuse_calls_into
from corehooks.weights._swap import Swap, SwapBlock
from corehooks.weights._teacher import Teacher, find_teacher, pair_with_model
from corehooks.weights._tracked import TrackedTensors
from corehooks.weights._update import Counts, StepCounter, Update
from corehooks.weights.decay import DEFAULT_DECAY, Decay, as_decays

N = TypeVar("N", bound=nn.Module)
_PICKLE_VERSION = 3
_PICKLED_FIELDS = ("names", "places", "parameter", "averaged", "values")


class EMA:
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

    def __init__(
        self,
        model: nn.Module,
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
        check_patterns(model, patterns)
        # As a tensor reports it: "cuda" compares unequal to "cuda:0".
        device = None if device is None else torch.empty(0, device=device).device
        model, skip_nonfinite = (
            _modules.unwrap(model),
            _checks.flag("skip_nonfinite", skip_nonfinite),
        )
        tracked = TrackedTensors(model, len(decays), buffers == "average", patterns, device)
        self._set_up(tracked, decays, optimizer, skip_nonfinite)
        self._sync()

    def _set_up(
        self,
        tracked: TrackedTensors,
        decays: tuple[Decay, ...],
        optimizer: object,
        skip_nonfinite: bool,
    ) -> None:
        self._tracked, self._decays = tracked, decays
        self._optimizer, self._skip_nonfinite, self._side_stream = optimizer, skip_nonfinite, False
        self._counter = StepCounter(Counts())
        self._plan: AveragePlan | None = None
        self._half_made_update: Update | None = None  # An optimizer's pass has made part of it.
        self._teachers: list[Teacher] = []
        self._buffers_for_teachers: dict[str, Mapping[str, Tensor]] = {}  # Loaded before module().
        # The averages' version counters, from `_copy_weights_until_first_step` until that step.
        self._versions_while_copying: dict[int, int] | None = None
        self._frozen_versions: dict[int, tuple[int, bool]] | None = {}
        self._warned_of_no_update = False

    @property
    def num_updates(self) -> int:
        """The updates made so far, without those of skipped steps."""
        return self._counts().updates

    @property
    def steps(self) -> int:
        """The optimizer steps that those updates stand for, which is the schedules' t."""
        return self._counts().steps

    @property
    def last_decay(self) -> float | None:
        """The first average's decay in the last update, or None before there was one."""
        return next(iter(self._counts().last_decays), None)

    def update(self, steps: int = 1) -> bool:
        """Moves the averages toward the weights. Returns False if `skip_nonfinite` prevented that.

        An update that stands for several optimizer `steps` uses the product of their decays.
        """
        update = self._update
        if torch.compiler.is_compiling():
            # Traced, the schedule's ever-changing numbers would cause a recompilation each step.
            update = torch.compiler.disable(update)  # type: ignore[no-untyped-call]
        return update(steps)

    @contextmanager
    def fused_update(self, steps: int = 1) -> Iterator[None]:
        """Updates within the step of one of our optimizers, in the same pass over the weights.

        Tensors that the step does not write are averaged when the block ends. If the block takes
        no step, or that step is skipped, there is no update.
        """
        update = Update(self, _checks.count("steps", steps))
        optimizer = self._optimizer_to_fuse_with()
        if optimizer is None:
            raise ValueError(
                "fused_update() needs EMA(model, optimizer=...) with one MasterWeightOptimizer or "
                "FusedAdamW, or a CombinedOptimizer. With any other, call update() after the step."
            )
        try:
            optimizer._add_update(update)
            yield
        finally:
            optimizer._remove_update(update)
            if update.was_stepped:
                update.finish()

    def swapped(
        self,
        index: int = 0,
        *,
        backup_device: torch.device | str | None = None,
        keep_buffers: bool = False,
    ) -> SwapBlock:
        """Inside the block the model has the average's values; after it, its own bit for bit.

        Parameters of the average's dtype trade places with it. Others, and buffers, are backed
        up on `backup_device`: by default, where the averages are. With `keep_buffers`, the
        average takes the buffers as the block leaves them, as after `update_bn`.
        """
        backup = None if backup_device is None else torch.device(backup_device)
        keep_buffers = _checks.flag("keep_buffers", keep_buffers)
        return SwapBlock(partial(self._make_swap, index, backup, keep_buffers=keep_buffers))

    @overload
    def module(
        self, index: int = 0, *, into: None = None, own_buffers: bool = False
    ) -> nn.Module: ...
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
        teacher = find_teacher(self._teachers, index, into, own_buffers)
        if teacher is None or not _swap.has_open_swap(self):
            with _swap.temporarily_unswapped(self):
                self._prepare_to_read()
                teacher = teacher or self._add_teacher(index, into, own_buffers)
        return teacher.network

    def copy_to(self, model: nn.Module | None = None, index: int = 0) -> None:
        """Writes the average into the model and its master weights, or into another like it."""
        if model is not None:
            _modules.check_model(model)
        index = self._checked_index(index)
        if model is None or _modules.unwrap(model) is self._tracked.model:
            self._copy_to_own_model(index)
            return
        with _swap.temporarily_unswapped(self):
            self._prepare_to_use()
            pairs = pair_with_model(model, self._tracked)
            copy_([theirs.tensor for theirs, _ in pairs], [ours.value(index) for _, ours in pairs])

    def load_average(
        self, source: Any, index: int | None = None, *, steps: int | None = None
    ) -> None:
        """Starts from an existing average. It loads all of it, or raises and changes nothing.

        Args:
            source: A module or a state dict; an `EMA`, diffusers' `EMAModel`, timm's `ModelEmaV3`,
                the average of ema-pytorch or torch-ema, or torch's `AveragedModel`, or its state;
                or a checkpoint of Lightning's `WeightAveraging`.
            index: The average to load. By default, all.
            steps: The steps that it has seen. By default, its own count if it has one.
        """
        self._load_average(source, index, steps, steps_if_unknown=0)

    def model_state_dict(self, index: int = 0) -> dict[str, Any]:
        """The unwrapped model's state dict, with views of the average in place of the weights."""
        index = self._checked_index(index)
        self._refuse_while_swapped("model_state_dict")
        self._prepare_to_use()
        # Put in the weights' places for a moment, so that state-dict hooks work on the average.
        with deferred_signals(), ExitStack() as restore:
            for entry in self._tracked.entries:
                for holder, key in entry.places:
                    restore.callback(holder.__setitem__, key, holder[key])
                    holder[key] = entry.value(index)
            return self._tracked.model.state_dict()

    def state_dict(self) -> dict[str, Any]:
        """Views of the averages, and the counts. It loads with `weights_only=True`."""
        self._refuse_while_swapped("state_dict")
        self._prepare_to_read()
        return _ema_state.pack(self._tracked, self._counts(), self._teacher_buffers())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads all of `state`, or raises and changes nothing."""
        self._refuse_while_swapped("load_state_dict")
        self._prepare_to_read()
        values, counts = _ema_state.unpack(state, self._tracked), _ema_state.counts_of(state)
        buffers = state.get("module_buffers", {})
        _ema_state.check_teacher_buffers(buffers, self._teacher_buffers())
        _ema_state.warn_of_another_decay(self._decays, counts)
        with deferred_signals():
            # The state decides what has an average: freezing may be yet to happen in this run.
            self._take_loaded(values, counts)
            self._buffers_for_teachers = {
                key: {name: tensor.clone() for name, tensor in each.items()}
                for key, each in buffers.items()
            }
            for teacher in self._teachers:
                if teacher.own_buffers:
                    teacher.load_buffers(self._buffers_for_teachers.pop(str(teacher.index), {}))

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_while_swapped("Copying or pickling an EMA")
        counts, tracked = self._counts(), self._tracked
        self._wait()
        if self._plan and self._plan.uses_lerp:
            self._prepare_to_read()
        for teacher in self._teachers:
            teacher.note_casts()
        return {
            "pickle_version": _PICKLE_VERSION,
            "model": tracked.model,
            "optimizer": self._optimizer,
            "decays": self._decays,
            "average_buffers": tracked.average_buffers,
            "exclude": list(tracked.exclude),
            "device": tracked.device,
            "skip_nonfinite": self._skip_nonfinite,
            "side_stream": self._side_stream,
            "counts": counts._asdict(),
            "copies_weights": self._copies_weights,
            "entries": [{key: getattr(e, key) for key in _PICKLED_FIELDS} for e in tracked.entries],
            "teachers": [
                (each.network, each.index, each.own_buffers, each.is_our_copy, each.follows_casts)
                for each in self._teachers
            ],
            "buffers_for_teachers": self._buffers_for_teachers,
            "attributes": {k: v for k, v in vars(self).items() if k not in _OWN_ATTRIBUTES},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Does not look at the model, which is not whole yet if it holds this EMA."""
        if "pickle_version" not in state:
            state = _compat.upgrade_ema(state)
        _checks.state_version(
            "a pickled EMA", {"version": state["pickle_version"]}, _PICKLE_VERSION
        )
        options = state["average_buffers"], state["exclude"], state["device"]
        tracked = TrackedTensors(state["model"], len(state["decays"]), *options)
        tracked.replace_entries([Entry(**entry) for entry in state["entries"]])
        self._set_up(tracked, state["decays"], state["optimizer"], state["skip_nonfinite"])
        self._side_stream = state["side_stream"]
        self._counter.set(Counts(**state["counts"]))
        self._versions_while_copying = {} if state["copies_weights"] else None
        for network, index, own_buffers, is_our_copy, follows_casts in state["teachers"]:
            teacher = Teacher(network, index, own_buffers=own_buffers, is_our_copy=is_our_copy)
            teacher.follows_casts = follows_casts
            self._teachers.append(teacher)
        self._buffers_for_teachers = state["buffers_for_teachers"]
        vars(self).update(state["attributes"])

    def __repr__(self) -> str:
        return f"EMA(decay={list(self._decays)}, num_updates={self.num_updates})"

    # Following the model.

    def _sync(self, *, thorough: bool = False) -> None:
        """Matches the averages and the teachers to the model, if that has changed."""
        masters = master_pairs(self._optimizer)
        if not self._tracked.is_current(masters, thorough=thorough):
            self._wait()
            self._tracked.sync(masters)
            self._link_teachers()

    def _current_plan(self) -> AveragePlan:
        if self._plan is None or self._plan.generation != self._tracked.generation:
            self._wait()
            self._plan = None  # Its pinned memory can serve the new one.
            self._plan = AveragePlan(self._tracked, own_master_pairs(self._optimizer))
        return self._plan

    def _prepare_to_read(self) -> None:
        """Comes before anything that reads or writes the averages, or writes the weights."""
        self._finish_half_made_update()
        _offload.fence()
        self._sync(thorough=True)
        if self._plan is not None and self._plan.uses_lerp:
            self._current_plan().prepare_to_read()
        self._wait()
        self._copy_weights_if_unstepped()

    def _prepare_to_use(self) -> None:
        """As `_prepare_to_read`, and warns if the weights have moved but the average never did."""
        self._prepare_to_read()
        if self.num_updates or self._warned_of_no_update or _swap.model_is_swapped(self):
            return
        if self._tracked.weights_have_moved():
            self._warned_of_no_update = True
            warnings.warn(
                "This average was never updated, and holds the weights as they were at its "
                "start. Call update() after each optimizer step.",
                RuntimeWarning,
                stacklevel=3,
            )

    def _wait(self) -> None:
        """Waits for the worker that updates averages on the CPU."""
        if self._plan is not None:
            self._plan.offload.wait()

    def _copy_weights_until_first_step(self) -> None:
        """Lets others load or initialise the weights after the average was made."""
        self._versions_while_copying = self._tracked.versions_of_averages()

    def _stop_copying_weights(self) -> None:
        self._versions_while_copying = None

    @property
    def _copies_weights(self) -> bool:
        return self._versions_while_copying is not None

    def _copy_weights_if_unstepped(self) -> None:
        before, tracked = self._versions_while_copying, self._tracked
        if before is None or _swap.model_is_swapped(self):
            return
        now = tracked.versions_of_averages()
        if any(now.get(address, version) != version for address, version in before.items()):
            self._stop_copying_weights()  # Someone has given the average values of its own.
        elif not tracked.averages_equal_weights():
            for entry in tracked.entries:
                copy_(entry.values, [entry.tensor] * len(entry.values))
            self._copy_weights_until_first_step()
            self._refresh_teachers()

    def _warn_if_frozen_parameters_train(self, update: int) -> None:
        """Looks at their version counters in the first updates, and then ever more seldom."""
        before = self._frozen_versions
        if before is None or (update > 4 and update.bit_count() > 1):
            return
        teachers = {id(p) for teacher in self._teachers for p in teacher.network.parameters()}
        now, training = {}, []
        for entry in self._tracked.frozen():
            if (key := id(entry.parameter)) not in teachers and not entry.tensor.is_inference():
                version, changed_before = before.get(key, (entry.tensor._version, False))
                now[key] = entry.tensor._version, version != entry.tensor._version
                if changed_before and now[key][1]:  # Once is no more than a load.
                    training.append(entry.name)
        self._frozen_versions = None if training else now
        if training:
            warnings.warn(
                f"{_checks.some_of(training)} are frozen, yet keep changing, and have no average. "
                "To average them, build the EMA while they require gradients, or update it before "
                "zero_grad(). To silence this, pass them as exclude=.",
                RuntimeWarning,
                stacklevel=4,
            )

    # Updates.

    def _update(self, steps: int) -> bool:
        return Update(self, _checks.count("steps", steps)).finish()

    def _optimizer_to_fuse_with(self) -> Any:
        """The EMA's optimizer, if that is one of ours and the only one."""
        leaves = list(leaf_optimizers(self._optimizer))
        return leaves[0] if len(leaves) == 1 and is_ours(leaves[0]) else None

    def _finish_half_made_update(self) -> None:
        if self._half_made_update is not None:
            self._half_made_update.finish()

    def _counts(self) -> Counts:
        """Finishes an update that an optimizer's pass has begun, and then gives the counts."""
        self._finish_half_made_update()
        return self._counter.counts

    # Swaps and copies.

    def _make_swap(self, index: int, backup_device: torch.device | None, **options: bool) -> Swap:
        index, tracked = self._checked_index(index), self._tracked
        shares_buffers = len(self._decays) > 1 and not tracked.average_buffers
        has_buffers = options.get("keep_buffers") and any(e.is_buffer for e in tracked.entries)
        if shares_buffers and has_buffers:
            raise ValueError(
                "These averages share one copy of the buffers, so keep_buffers would overwrite "
                "the others'. Use EMA(buffers='average'), or module(own_buffers=True)."
            )
        if not _swap.has_open_swap(self):  # Inside a block the entries must stay as they are.
            self._prepare_to_use()
        return Swap(self, index, backup_device, **options)

    def _refuse_while_swapped(self, action: str) -> None:
        if _swap.model_is_swapped(self):
            raise RuntimeError(
                f"{action} is refused inside swapped(), where the average and the weights have "
                "traded places. Do it after the block."
            )

    def _copy_to_own_model(self, index: int) -> None:
        self._refuse_while_swapped("copy_to")
        self._prepare_to_use()
        entries = self._tracked.entries
        master_of = {id(parameter): master for parameter, master in self._tracked.masters}
        led = [entry for entry in entries if id(entry.parameter) in master_of]
        with deferred_signals():
            copy_([entry.tensor for entry in entries], [entry.value(index) for entry in entries])
            copy_([master_of[id(e.parameter)] for e in led], [e.value(index) for e in led])
            refresh_foreign_masters(self._optimizer)

    def _checked_index(self, index: int) -> int:
        """The index counted from the front."""
        count = len(self._decays)
        if _checks.count("index", index, -count) >= count:
            raise IndexError(f"There is no average {index}: this EMA keeps {count}.")
        return index % count

    # Teachers.

    def _add_teacher(self, index: int, into: nn.Module | None, own_buffers: bool) -> Teacher:
        tracked = self._tracked
        if into is not None:
            pair_with_model(into, tracked)
        network = copy_without_weights(tracked.model) if into is None else into
        refuse_calls_into(tracked.model, network)
        teacher = Teacher(network, index, own_buffers=own_buffers, is_our_copy=into is None)
        if own_buffers:
            averaged = {name: e.value(index) for e in tracked.all for name in e.names}
            teacher.load_buffers(self._buffers_for_teachers.get(str(index)) or averaged)
            self._buffers_for_teachers.pop(str(index), None)
        teacher.link(tracked, self._before_a_teacher_runs)
        network.eval().requires_grad_(False)
        self._teachers.append(teacher)
        return teacher

    def _link_teachers(self) -> None:
        for teacher in self._teachers:
            teacher.link(self._tracked, self._before_a_teacher_runs)

    def _refresh_teachers(self) -> None:
        for teacher in self._teachers:
            self._wait()
            teacher.refresh()

    def _before_a_teacher_runs(self) -> None:
        if not _swap.has_open_swap(self) and (
            self._half_made_update is not None
            or self._copies_weights
            or self._tracked.was_converted()
        ):
            self._prepare_to_read()

    def _teacher_buffers(self) -> dict[str, Mapping[str, Tensor]]:
        own = {str(each.index): each.buffers() for each in self._teachers if each.own_buffers}
        return {**self._buffers_for_teachers, **own}

    # Loading.

    def _load_average(
        self, source: Any, index: int | None, steps: int | None, steps_if_unknown: int
    ) -> None:
        self._refuse_while_swapped("load_average")
        count, tracked = len(self._decays), self._tracked
        indices = range(count) if index is None else [self._checked_index(index)]
        self._prepare_to_read()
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
            self._counts(), self._decays, indices, steps, steps_if_unknown
        )
        with deferred_signals():
            self._take_loaded(_importers.values_to_load(tracked.included, loaded, count), counts)
            for each in indices:
                self._buffers_for_teachers.pop(str(each), None)
            for teacher in self._teachers:
                if teacher.own_buffers and teacher.index in loaded:
                    tensors = loaded[teacher.index].items()
                    teacher.load_buffers(
                        {n: value for entry, value in tensors for n in entry.names}
                    )

    def _take_loaded(self, values: Mapping[Entry, Sequence[Tensor | None]], counts: Counts) -> None:
        _ema_state.write(self._tracked, values)
        self._counter.set(counts._replace(pending_steps=self._counter.counts.pending_steps))
        self._stop_copying_weights()
        if self._teachers:
            # No new average starts yet: the model's own weights may be the next to be loaded.
            self._tracked.sync(master_pairs(self._optimizer), start_new=False)
            self._link_teachers()


_OWN_ATTRIBUTES = {
    "_tracked",
    "_decays",
    "_optimizer",
    "_skip_nonfinite",
    "_side_stream",
    "_counter",
    "_plan",
    "_half_made_update",
    "_teachers",
    "_buffers_for_teachers",
    "_versions_while_copying",
    "_frozen_versions",
    "_warned_of_no_update",
}
