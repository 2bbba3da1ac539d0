"""The parameter groups that a run adds to its optimizer, which a resume has to add again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from corehooks._checkpoint.folders import CheckpointError
from corehooks._torch import module_utils
from corehooks._torch.optimizers import is_ours
from corehooks.train._step_runner import StepRunner

Record = dict[str, Any]
"""One added group. docs/formats.md has the keys."""

# What torch's schedulers keep in an optimizer's groups, and what they may cycle there.
SCHEDULE_KEYS = {"lr", "initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum", "swa_lr"}
CYCLED_KEYS = {"momentum", "betas"}

ADD_IT_BEFORE_FIT = "To resume, add that group in the script, before the run starts."
_HAS_ITS_OWN_FUNCTION = (
    "The saved run had added a parameter group with a schedule function of its own, which a "
    f"checkpoint cannot hold. {ADD_IT_BEFORE_FIT}"
)


def missing_groups(state: Mapping[str, Any], optimizer: Any) -> list[Record]:
    """The groups that a checkpoint's run had added and this optimizer lacks, oldest first."""
    counts = [len(part.param_groups) for part in _parts_of(optimizer)]
    if "added_groups" in state:
        return [each for each in state["added_groups"] if each["place"] >= counts[each["part"]]]
    # Older checkpoints have no records, so the groups at the end count as added.
    unknown: Record = {"part": len(counts) - 1, "iteration": None, "settings": {}, "scheduler": {}}
    return [
        {**unknown, "index": index, "place": index - sum(counts[:-1])}
        for index in range(sum(counts), len(state["optimized"]))
    ]


class AddedGroups:
    """Records when and how a run adds parameter groups, and repeats that in a resume."""

    def __init__(self, runner: StepRunner) -> None:
        self._runner, self._parts = runner, _parts_of(runner.optimizer)
        self._counts = [len(part.param_groups) for part in self._parts]
        self._records: list[Record] = []
        self._missing: list[tuple[Record, list[str]]] = []  # With their parameters' names.
        self._restored: list[set[int]] = []  # The ids of the parameters of each group put back.
        self._shadowed: list[Any] = []
        self._resumed_entries: dict[str, list[Any]] = {}  # The scheduler's, before any repeat.

    def note(self) -> None:
        """Records the groups that are new since the last call."""
        for number, part in enumerate(self._parts):
            if (count := len(part.param_groups)) == self._counts[number]:
                continue
            self._records = [r for r in self._records if r["part"] != number or r["place"] < count]
            self._records += [self._record(number, n) for n in range(self._counts[number], count)]
            self._counts[number] = count

    def state(self) -> list[Record]:
        self.note()
        return [
            {**each, "index": self._index(each["part"], each["place"])} for each in self._records
        ]

    def begin_resume(self, state: Mapping[str, Any]) -> set[int]:
        """Takes a checkpoint's records. Returns the indices there of the groups to be added."""
        missing = missing_groups(state, self._runner.optimizer)
        self._records = list(state.get("added_groups", missing))
        self._missing = [(each, state["optimized"][each["index"]]) for each in missing]
        return {each["index"] for each in missing}

    def add_those_of(self, iteration: int) -> dict[int, dict[str, Any]]:
        """Adds the groups that the saved run had by that step. Returns them by their indices."""
        added = {}
        while self._missing and (since := self._missing[0][0]["iteration"]) is not None:
            if since > iteration:
                break
            record, names = self._missing.pop(0)
            added[record["index"]] = self._add(record, names)
        return added

    def add_the_rest(self) -> None:
        while self._missing:
            self._add(*self._missing.pop(0))

    def ignore_repeats(self) -> None:
        """Makes `add_param_group` pass over a group that the resume has put back.

        `on_train_start` and `on_epoch_start` fire again in a resumed run, and may add it again.
        """
        if not self._restored:
            return
        self._resumed_entries = {k: list(v) for k, v in _entries_of(self._runner.scheduler).items()}
        self._shadowed = list({id(o): o for o in (self._runner.optimizer, *self._parts)}.values())
        for optimizer in self._shadowed:
            optimizer.add_param_group = partial(self._add_if_new, optimizer.add_param_group)

    def allow_repeats(self) -> None:
        while self._shadowed:
            del self._shadowed.pop().add_param_group

    def finish_resuming(self) -> None:
        """Drops the scheduler's entries for a repeated group, but for a function that it needs."""
        self.allow_repeats()
        count, live = len(self._runner.optimizer.param_groups), _entries_of(self._runner.scheduler)
        for key, resumed in self._resumed_entries.items():
            entries = live[key]
            functions = [each for each in entries if callable(each) and each not in resumed]
            if repeats := max(0, len(entries) - count):
                entries[:] = resumed + entries[len(resumed) + repeats :]
            for index in reversed(range(len(entries))):
                if isinstance(entries[index], _UnknownFunction):
                    if not functions:
                        raise CheckpointError(_HAS_ITS_OWN_FUNCTION)
                    entries[index] = functions.pop()

    def _index(self, part: int, place: int) -> int:
        return sum(len(each.param_groups) for each in self._parts[:part]) + place

    def _record(self, part: int, place: int) -> Record:
        group, index = self._parts[part].param_groups[place], self._index(part, place)
        count, scheduler = len(self._runner.optimizer.param_groups), dict[str, float | None]()
        for key, entries in _entries_of(self._runner.scheduler).items():
            if len(entries) == count and callable(own := entries[index]):
                # A function cannot be stored, but it is usually that of another group.
                scheduler[key] = next((i for i in range(index) if entries[i] is own), None)
            elif len(entries) == count:
                scheduler[key] = float(own)
        settings = {
            key: tuple(map(float, value)) if key == "betas" else float(value)
            for key, value in group.items()
            if key in SCHEDULE_KEYS | CYCLED_KEYS and value is not None
        }
        when = {"part": part, "place": place, "iteration": self._runner.iteration}
        return {**when, "settings": settings, "scheduler": scheduler}

    def _add(self, record: Record, names: list[str]) -> dict[str, Any]:
        part, tensors = self._parts[record["part"]], module_utils.live_tensors(self._runner.model)
        is_named = "param_names" in part.param_groups[0]
        parameters = [(name, tensors[name]) if is_named else tensors[name] for name in names]
        part.add_param_group({**record["settings"], "params": parameters})
        self._counts[record["part"]] += 1
        self._restored.append({id(tensors[name]) for name in names})
        index = self._index(record["part"], record["place"])
        for key, entries in _entries_of(self._runner.scheduler).items():
            if key not in record["scheduler"]:
                continue
            entry = record["scheduler"][key]
            if key.endswith("lr_lambdas"):
                entry = _UnknownFunction() if entry is None else entries[entry]
            entries.insert(index, entry)
        group: dict[str, Any] = part.param_groups[-1]
        return group

    def _add_if_new(self, add: Callable[[Any], None], param_group: dict[str, Any]) -> None:
        given = param_group["params"]
        if not isinstance(given, set):  # torch refuses a set, and says why.
            param_group["params"] = given = [given] if isinstance(given, Tensor) else list(given)
        ids = {id(each[1] if isinstance(each, tuple) else each) for each in given}
        if ids not in self._restored:
            add(param_group)


class _UnknownFunction:
    """Stands in a scheduler for the function of an added group, which no checkpoint can hold."""

    def __call__(self, step: int) -> float:
        raise CheckpointError(_HAS_ITS_OWN_FUNCTION)


def _parts_of(optimizer: Any) -> list[Any]:
    return list(optimizer.parts()) if is_ours(optimizer) else [optimizer]


def _entries_of(scheduler: Any) -> dict[str, list[Any]]:
    """The lists in which a scheduler, and those inside it, have an entry for each group."""
    found = {name: getattr(scheduler, name, None) for name in ("base_lrs", "lr_lambdas")}
    lists = {name: entries for name, entries in found.items() if isinstance(entries, list)}
    for number, inner in enumerate(getattr(scheduler, "_schedulers", ())):
        lists |= {f"{number}.{name}": entries for name, entries in _entries_of(inner).items()}
    return lists
