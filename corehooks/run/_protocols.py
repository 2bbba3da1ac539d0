"""What a loop or a bridge may ask of a callback, without knowing its class."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, runtime_checkable

from torch import nn


@runtime_checkable
class OwnsWeights(Protocol):
    """A callback that keeps weights of its own. `EMACallback` documents the methods."""

    def weights_loaded(self, model: nn.Module, state: Mapping[str, Any] | None) -> None: ...
    def scoring(
        self, model: nn.Module, *, as_result: bool = False
    ) -> AbstractContextManager[None]: ...
    def finish(self, model: nn.Module) -> None: ...
    def check_optimizers(self, model: nn.Module, optimizers: Sequence[Any]) -> None: ...


@runtime_checkable
class RanksCheckpoints(Protocol):
    """A callback that ranks checkpoints. `BestCheckpointCallback` documents the methods."""

    def ranked_iterations(self) -> list[int]: ...
    def checkpoint_moved(self, iteration: int, path: str) -> None: ...
    def saved_ranking(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


@runtime_checkable
class ClipsGradients(Protocol):
    """A callback that clips the gradients, which a trainer must then not do first."""

    def clips_to(self) -> float: ...
