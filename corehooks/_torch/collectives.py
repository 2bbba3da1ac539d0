"""Talk between ranks, over gloo so that no GPU waits for it."""

from __future__ import annotations

import atexit
import re
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TypeVar

import torch.distributed as dist

T = TypeVar("T")
SAME_CALLBACKS = "Give all ranks the same callbacks, and test run.rank inside them."
_ALL_RANKS = (
    "corehooks was waiting for the other ranks. Unless one of them has failed, check that all "
    "ranks fire this hook, poll and enter each validation."
)
_INTERFACE = "If gloo cannot connect, set GLOO_SOCKET_IFNAME to the interface between the machines."
_CANNOT_CONNECT = re.compile(r"connectFullMesh|[Uu]nable to (find|connect)|refused|unreachable")

_side_groups: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


class Ranks(Protocol):
    """What this module needs of a Run."""

    process_group: dist.ProcessGroup | None

    @property
    def rank(self) -> int: ...
    @property
    def world_size(self) -> int: ...


def initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


@contextmanager
def explaining_failure() -> Iterator[None]:
    """Adds the usual causes to the error of a collective."""
    try:
        yield
    except RuntimeError as error:
        if _ALL_RANKS not in str(error):
            cause = f" {_INTERFACE}" if _CANNOT_CONNECT.search(str(error)) else ""
            error.args = (f"{str(error).rstrip()} {_ALL_RANKS}{cause}",)
        raise


def side_group(group: dist.ProcessGroup | None, purpose: str = "loop") -> dist.ProcessGroup:
    """A gloo group of the same ranks, one for each purpose. Its first use is a collective."""
    group = group or dist.group.WORLD
    assert group is not None
    groups = _side_groups.setdefault(group, {})
    if purpose not in groups:
        members = dist.get_process_group_ranks(group)
        with explaining_failure():
            if len(members) == dist.get_world_size():
                groups[purpose] = dist.new_group(members, _timeout_of(group), "gloo")
            else:
                groups[purpose] = _new_group_without_the_others(group, members, purpose)
    side: dist.ProcessGroup = groups[purpose]
    return side


@atexit.register
def _end_side_groups() -> None:
    """Ends our gloo groups, as a thread that frees a tensor while Python exits aborts the process.

    Destroying the user's group does not end them, as a device mesh keeps that one alive.
    """
    sides = [side for groups in _side_groups.values() for side in groups.values()]
    _side_groups.clear()
    for side in sides if initialized() else ():
        with suppress(ValueError):  # It went with an earlier default group.
            dist.destroy_process_group(side)


def _new_group_without_the_others(
    group: dist.ProcessGroup, members: list[int], purpose: str
) -> Any:
    """Makes a group that only its members hear of, under a name of our own.

    torch would name it by a count of groups, which members need not agree on. From 2.14 it would
    also raise that count on these ranks alone, and the next group of all ranks would hang.
    """
    from unittest import mock  # Slow to import.

    name = f"corehooks-{purpose}-{group.group_name}"
    with mock.patch.object(dist.distributed_c10d, "_process_group_name", return_value=name):
        return dist.new_group(members, _timeout_of(group), "gloo", use_local_synchronization=True)


def _timeout_of(group: Any) -> Any:
    """The group's timeout, or None if its backends have none. torch has no public way to ask."""
    backends = map(group._get_backend, group._device_types)
    timeouts = (getattr(getattr(each, "options", None), "_timeout", None) for each in backends)
    return max(filter(None, timeouts), default=None)


def gather(run: Ranks, value: T) -> list[T]:
    """Every rank's value, on every rank."""
    values = [value] * run.world_size
    if len(values) > 1:
        with explaining_failure():
            dist.all_gather_object(values, value, group=side_group(run.process_group))
    return values


def agree(run: Ranks, what: str, value: object, cure: str) -> None:
    """Raises on every rank unless all have the same value."""
    values = gather(run, value)
    for rank, other in enumerate(values):
        if other != values[0]:
            raise RuntimeError(
                f"The ranks differ in {what}, and would wait for each other without end: rank 0 "
                f"has {values[0]!r}, and rank {rank} has {other!r}. {cure}"
            )


def all_arrive(run: Ranks, place: str, seconds: float) -> bool:
    """Whether every rank calls this with the same `place` within so many seconds.

    All that call it get the same answer. It goes through the store, as a collective would wait
    for a rank that is elsewhere.
    """
    if run.world_size == 1:
        return True
    group: Any = run.process_group or dist.group.WORLD
    key, deadline = f"corehooks {place}", time.monotonic() + seconds
    try:
        store = group.get_group_store()
        arrived = store.add(key, 1)
        while arrived < run.world_size and time.monotonic() < deadline:
            time.sleep(0.02)
            arrived = store.add(key, 0)
        answer = "all" if arrived == run.world_size else "some"
        return bool(store.compare_set(f"{key} answer", "", answer) == b"all")
    except RuntimeError:  # The store's process has ended.
        return False
