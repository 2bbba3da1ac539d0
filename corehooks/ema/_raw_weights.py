"""The weights that `apply_at_end` has replaced, kept so that training can go on exactly."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from corehooks._torch._layout import LOW_PRECISION
from corehooks._torch._optimizers import master_pairs, own_master_pairs
from corehooks._torch._tensors import local, shard_for, sharded_like
from corehooks.ema.average import EMA
from corehooks.ops._copy import copy_, refresh_masters


@dataclass
class RawWeights:
    """Made when the average goes into the model, and dropped after the next step.

    When training starts again, `put_back` restores the weights. The masters follow in
    `put_back_masters`, once the optimizer is known.
    """

    tensors: dict[str, Tensor]
    """On the CPU, and the masters where there are any."""
    is_back: bool = False
    """Whether the model has them again."""

    @classmethod
    def of(cls, ema: EMA) -> RawWeights:
        ema.settle(may_drop=False)
        refresh_masters(own_master_pairs(ema.optimizer))
        master_of = {id(parameter): master for parameter, master in ema.tracked.masters}
        tensors = {}
        for entry in ema.tracked.entries:
            tensor = master_of.get(id(entry.parameter), entry.tensor)
            tensors[entry.name] = sharded_like(local(tensor).detach().to("cpu", copy=True), tensor)
        return cls(tensors)

    def put_back(self, ema: EMA) -> None:
        """Writes them into the model, unless someone has loaded other parameters since.

        Buffers do not tell: `update_bn`, or any forward pass, changes them.
        """
        ema.settle()
        entries = [entry for entry in ema.tracked.entries if entry.name in self.tensors]
        parameters = [entry for entry in entries if entry.averaged and not entry.is_buffer]
        # The run that applied it may have had another validate_with, or another precision.
        if any(
            all(_is_rounded_from(entry.tensor, entry.value(index)) for entry in parameters)
            for index in range(ema.tracked.averages)
        ):
            copy_([entry.tensor for entry in entries], [self.tensors[e.name] for e in entries])
            self.is_back = True

    @torch.no_grad()
    def put_back_masters(self, ema: EMA, optimizer: Any) -> None:
        names = {id(entry.parameter): entry.name for entry in ema.tracked.entries}
        for parameter, master in master_pairs(optimizer):
            raw = self.tensors.get(names.get(id(parameter), ""))
            if raw is not None and raw.dtype == master.dtype:  # Otherwise it was never replaced.
                local(master).copy_(shard_for(raw, master))
                refresh_masters([(parameter, master)])


def _is_rounded_from(live: Tensor, average: Tensor) -> bool:
    live, average = local(live), local(average)
    dtypes = (average.dtype, *LOW_PRECISION) if average.is_floating_point() else (average.dtype,)
    return any(torch.equal(live, average.to(dtype).to(live)) for dtype in dtypes)
