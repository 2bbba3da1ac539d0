"""The hooks that are handed a `Run` or a `StepCheck`, and the Protocols of all hooks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from typing_extensions import TypeAliasType

from corehooks.core.protocols import AllHooks, AnyHook, Attaches, B, ChecksSteps, M, Opt

if TYPE_CHECKING:  # Declaring a callback loads no torch.
    from corehooks.run.run import Run  # noqa: F401
    from corehooks.run.step import StepCheck  # noqa: F401


class OnAttach(Attaches["Run"], Protocol):
    pass


class OnCheckStep(ChecksSteps[M, "StepCheck"], Protocol[M]):
    pass


class Callback(AllHooks[M, "Run", "StepCheck", B, Opt], Protocol[M, B, Opt]):
    """Every hook, each a no-op, so it also serves as a base class. It may gain hooks.

    `Callback[Model, Batch, Optimizer]` names the types that its hooks get. Each is Any by default.
    """


# With a plain union, `AnyCallback[Model]` raises in some Pythons, which ignore the defaults.
AnyCallback = TypeAliasType(
    "AnyCallback", AnyHook[M, B, Opt] | OnAttach | OnCheckStep[M], type_params=(M, B, Opt)
)
"""Anything with at least one hook."""
