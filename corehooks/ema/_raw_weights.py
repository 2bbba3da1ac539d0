"""The weights that `apply_at_end` has replaced, kept so that training can go on exactly."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from corehooks._step.swaps import holds_an_average
from corehooks._torch.layout import LOW_PRECISION
from corehooks._torch.optimizers import master_pairs, own_master_pairs
from corehooks._torch.tensors import local, shard_for, sharded_like
from corehooks.ema.average import EMA
from corehooks.ops._copy import copy_, refresh_masters


@dataclass(eq=False)
class RawWeights:
    """A backup of the raw weights, from the moment the average is applied until the next step.

    When training starts again, `put_back` restores the weights. The masters follow in
    `put_back_masters`, once the optimizer is known.
    """

    tensors: dict[str, Tensor]
    """On the CPU, and the masters where there are any."""
    is_back: bool = False
    """Whether the model has them again."""

    @classmethod
    def of(cls, ema: EMA) -> RawWeights:
        ema.synchronize(may_drop=False)
        refresh_masters(own_master_pairs(ema.optimizer))
        master_of = {id(parameter): master for parameter, master in ema.tracked.masters}
        tensors = {}
        for entry in ema.tracked.entries:
            tensor = master_of.get(id(entry.parameter), entry.tensor)
            tensors[entry.name] = sharded_like(local(tensor).detach().to("cpu", copy=True), tensor)
        return cls(tensors)

    def apply(self, ema: EMA, index: int) -> None:
        """Writes the average into the model."""
        for earlier, model in list(_applied.items()):
            # Where another average is there already, the raw weights pass from that one to this.
            if model() is ema.tracked.model and earlier is not self and not earlier.is_back:
                for name in earlier.tensors.keys() & self.tensors.keys():
                    self.tensors[name] = earlier.tensors.pop(name)
        self.is_back, _applied[self] = False, ref(ema.tracked.model)
        ema.copy_to(index=index)

    def model_has_an_average(self, ema: EMA) -> bool:
        """Whether the model's parameters still are an average, and nobody has changed them.

        Buffers do not tell: `update_bn`, or any forward pass, changes them.
        """
        ema.synchronize()
        if holds_an_average(entry.tensor for entry in ema.tracked.entries):
            return True  # Another callback has swapped its own in, which hides them.
        entries = [e for e in ema.tracked.entries if e.name in self.tensors and not e.is_buffer]
        # The run that applied it may have had another validate_with, or another precision.
        return any(
            all(_is_rounded_from(e.tensor, e.value(index)) for e in entries if e.averaged)
            for index in range(ema.tracked.averages)
        )

    def put_back(self, ema: EMA) -> None:
        """Writes the raw weights into the model, unless the model has other parameters by now."""
        if self.model_has_an_average(ema):
            # Also into tensors that the run which applied the average had, and this one excludes.
            entries = [entry for entry in ema.tracked.all if entry.name in self.tensors]
            copy_([entry.tensor for entry in entries], [self.tensors[e.name] for e in entries])
            self.is_back = True

    @torch.no_grad()
    def put_back_masters(self, ema: EMA, optimizer: Any) -> None:
        names = {id(entry.parameter): entry.name for entry in ema.tracked.all}
        for parameter, master in master_pairs(optimizer):
            raw = self.tensors.get(names.get(id(parameter), ""))
            if raw is not None and raw.dtype == master.dtype:  # Otherwise it was never replaced.
                local(master).copy_(shard_for(raw, master))
                refresh_masters([(parameter, master)])


_applied: WeakKeyDictionary[RawWeights, ref[nn.Module]] = WeakKeyDictionary()


def _is_rounded_from(live: Tensor, average: Tensor) -> bool:
    live, average = local(live), local(average)
    dtypes = (average.dtype, *LOW_PRECISION) if average.is_floating_point() else (average.dtype,)
    return any(torch.equal(live, average.to(dtype).to(live)) for dtype in dtypes)
