"""Mistakes that the command line reports in one message, with no traceback."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


class UsageError(Exception):
    """A mistake in a command. The message names the cause and the cure."""


@contextmanager
def reporting(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise UsageError(str(error)) from error
