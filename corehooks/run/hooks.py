"""The hooks that are handed a `Run` or a `StepCheck`, and the Protocols of all hooks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, TypeAlias

from corehooks.core.protocols import AllHooks, AnyHook, Attaches, ChecksSteps, M

if TYPE_CHECKING:  # Declaring a callback loads no torch.
    from corehooks.run.run import Run  # noqa: F401
    from corehooks.run.step import StepCheck  # noqa: F401


class OnAttach(Attaches["Run"], Protocol):
    pass


class OnCheckStep(ChecksSteps[M, "StepCheck"], Protocol[M]):
    pass


class Callback(AllHooks[M, "Run", "StepCheck"], Protocol[M]):
    """Every hook, each a no-op, so it also serves as a base class. It may gain hooks."""


AnyCallback: TypeAlias = AnyHook[M] | OnAttach | OnCheckStep[M]
"""Anything with at least one hook."""
