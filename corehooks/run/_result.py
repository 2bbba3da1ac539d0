"""Says which weights are the result of a run: the raw ones, or which of its averages."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from torch import Tensor, nn

from corehooks._step.swaps import holds_an_average
from corehooks._torch import collectives
from corehooks._torch.tensors import any_dtensor, has_nan, local, not_finite
from corehooks.core import _checks
from corehooks.run._loop_info import LoopInfo
from corehooks.run._protocols import Average, OwnsWeights


class RunView(collectives.Ranks, Protocol):
    """What this module needs of a Run."""

    @property
    def loop(self) -> LoopInfo: ...
    @property
    def callbacks(self) -> list[Any]: ...


class Result:
    """The result is what validation scores, and a plain load of a checkpoint finds that too.

    `apply_at_end=False` keeps the raw weights everywhere but in a validation. An average that is
    still mostly its starting copy does not replace the final weights, and is a checkpoint's result
    only if the run validates.
    """

    def __init__(self, run: RunView) -> None:
        self._run = run
        self._scores_the_model_as_it_is = False

    def is_scored(self, average: Average) -> bool:
        """Whether validation uses the average.

        Of several averages of the same weights, it uses the last.
        """
        if self._scores_the_model_as_it_is or not average.can_be_scored():
            return False
        averages, own = self._averages(), average.parameter_ids()
        later = averages[averages.index(average) + 1 :] if average in averages and own else []
        return not any(each.can_be_scored() and own <= each.parameter_ids() for each in later)

    def is_saved(self, average: Average) -> bool:
        """Whether a plain load of a checkpoint finds the average.

        A collective for a sharded model.
        """
        return (
            self._follows_validation(average)
            and (self._run.loop.validates is not False or not average.is_mostly_its_start())
            and not self._nan_parameters(average)  # The checkpoint must show a run that diverged.
        )

    def is_final(self, average: Average) -> bool:
        """Whether the model ends with the average."""
        if average.apply_at_end:
            return bool(average.parameter_ids())
        return self._is_applied_by_default(average) and not average.is_mostly_its_start()

    def finish(self, average: Average) -> None:
        """Writes the average into the model at the end of a run, if the model is to end with it."""
        if average.is_applied():
            return
        if self.is_final(average):
            self.refuse_nan(average)
            average.apply()
        elif self._is_applied_by_default(average):
            self.refuse_nan(average)
            average.keep_raw_weights()
            warnings.warn(
                "The average is still more than half its starting copy, so the model keeps its "
                "trained weights. Use a lower decay or a WarmupDecay, or pass apply_at_end=True to "
                "end with it all the same.",
                stacklevel=2,
            )

    def follow_checkpoint(
        self, saved: Mapping[str, Any], callbacks: Iterable[tuple[str, object]]
    ) -> None:
        """Keeps a loaded average out of the result, if the run that saved it had passed it over.

        That run did so if the average was mostly its starting copy, and was never validated.
        """
        if "result" not in saved:
            return
        for name, callback in callbacks:
            was_left_out = not saved["result"] or (
                name in saved["callbacks"]["callbacks"] and name not in saved["result"]
            )
            if was_left_out and isinstance(callback, OwnsWeights):
                average = callback.average()
                if self._follows_validation(average) and average.is_mostly_its_start():
                    average.keep_raw_weights()

    def finish_loading(self, average: Average) -> None:
        """Leaves the model the scored weights of a checkpoint that was not loaded to train on."""
        is_result = self._is_applied_by_default(average) or self.is_final(average)
        if is_result and not average.is_applied():
            average.apply()

    def refuse_nan(self, average: Average) -> None:
        """Raises if the weights hold NaN, which the average would hide."""
        if names := self._nan_parameters(average):
            raise FloatingPointError(
                f"{_checks.some_of(names, 3)} hold NaN, so training has diverged, and the average "
                "stopped moving there. To skip bad batches, clip the gradients, as with "
                "FusedAdamW(max_grad_norm=1)."
            )

    @contextmanager
    def swapped(
        self, model: nn.Module, averages: Iterable[Average], which: Callable[[Average], bool]
    ) -> Iterator[None]:
        """A block in which the model has the chosen averages.

        An average that the user has swapped in stays.
        """
        with ExitStack() as swaps:
            if not holds_an_average(model.parameters()):
                for average in list(filter(which, averages)):
                    swaps.enter_context(average.swapped(model))
            yield

    @contextmanager
    def scoring_the_model_as_it_is(self) -> Iterator[None]:
        self._scores_the_model_as_it_is = True
        try:
            yield
        finally:
            self._scores_the_model_as_it_is = False

    def describe(self, callbacks: Iterable[tuple[str, object]]) -> dict[str, int]:
        """What a checkpoint records: the index of each average in the result, by its callback."""
        averages = {name: c.average() for name, c in callbacks if isinstance(c, OwnsWeights)}
        return {
            name: average.index
            for name, average in averages.items()
            if not average.is_applied() and self.is_saved(average)
        }

    def _follows_validation(self, average: Average) -> bool:
        is_updated = bool(average.parameter_ids())
        return is_updated and average.apply_at_end is not False and self.is_scored(average)

    def _is_applied_by_default(self, average: Average) -> bool:
        """Whether validation scores the average, and no other insists on any of its weights."""
        own = average.parameter_ids()
        insisting = (each for each in self._averages() if each.apply_at_end)
        is_free = all(own.isdisjoint(each.parameter_ids()) for each in insisting)
        return is_free and self._follows_validation(average)

    def _averages(self) -> list[Average]:
        return [each.average() for each in self._run.callbacks if isinstance(each, OwnsWeights)]

    def _nan_parameters(self, average: Average) -> list[str]:
        tensors = average.weights().items()
        parameters = {name: each for name, each in tensors if isinstance(each, nn.Parameter)}
        shards: dict[str, Tensor] = {name: local(each) for name, each in parameters.items()}
        names = [name for name in not_finite(shards) if has_nan(shards[name])]
        if any_dtensor(parameters.values()):  # All ranks must decide alike.
            return next(filter(None, collectives.gather(self._run, names)), [])
        return names
