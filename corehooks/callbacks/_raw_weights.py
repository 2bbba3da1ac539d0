"""The weights that `apply_at_end` has replaced, kept so that training can go on exactly."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from corehooks._optimizers import master_pairs
from corehooks._tensors import local, shard_for, sharded_like
from corehooks.ops._pass import Pass
from corehooks.ops._reference import REFRESH
from corehooks.weights._averager import Averager
from corehooks.weights._mirror import write
from corehooks.weights._optimizer_base import LOW_PRECISION


@dataclass
class RawWeights:
    tensors: dict[str, Tensor]
    """On the CPU, and the masters where there are any."""
    is_back: bool = False

    @classmethod
    def of(cls, averager: Averager) -> RawWeights:
        averager.settled()
        averager.refresh_masters()
        masters = {id(parameter): master for parameter, master in master_pairs(averager.optimizer)}
        tensors = {}
        for shadow in averager.shadows:
            tensor = masters.get(id(shadow.parameter), shadow.slot.tensor)
            tensors[shadow.name] = sharded_like(local(tensor).detach().to("cpu", copy=True), tensor)
        return cls(tensors)

    def put_back(self, averager: Averager) -> bool:
        """Unless the model no longer holds an average: then someone has loaded what they want."""
        averager.settled()
        shadows = [shadow for shadow in averager.shadows if shadow.name in self.tensors]
        # The run that applied it may have had another validate_with, or another precision.
        if any(
            all(_is_rounded_from(s.slot.tensor, s.value(index)) for s in shadows if s.averaged)
            for index in range(len(averager.decays))
        ):
            write([s.slot.tensor for s in shadows], [self.tensors[s.name] for s in shadows])
            self.is_back = True
        return self.is_back

    @torch.no_grad()
    def put_back_masters(self, averager: Averager, optimizer: Any) -> None:
        names = {id(shadow.parameter): shadow.name for shadow in averager.shadows}
        for parameter, master in master_pairs(optimizer):
            raw = self.tensors.get(names.get(id(parameter), ""))
            if raw is not None and raw.dtype == master.dtype:  # Otherwise it was never replaced.
                local(master).copy_(shard_for(raw, master))
                Pass(REFRESH, [[local(parameter)], [local(master)]]).run()


def _is_rounded_from(live: Tensor, average: Tensor) -> bool:
    live, average = local(live), local(average)
    dtypes = (average.dtype, *LOW_PRECISION) if average.is_floating_point() else (average.dtype,)
    return any(torch.equal(live, average.to(dtype).to(live)) for dtype in dtypes)
