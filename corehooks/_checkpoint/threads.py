"""Reads or writes several files at once, with a bound on the memory that this takes."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")
_THREADS = 6


def in_parallel(function: Callable[[T], R], jobs: Iterable[T]) -> Iterator[R]:
    """The results in order. A job is taken only once a thread is free, and none outlives this."""
    running: deque[Future[R]] = deque()
    with ThreadPoolExecutor(_THREADS, "corehooks-io") as pool:
        for job in jobs:
            running.append(pool.submit(function, job))
            if len(running) == _THREADS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
