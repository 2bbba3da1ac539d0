"""Whether a step was skipped: decided on the device, and read by the host when it must know."""

from __future__ import annotations

import torch
from torch import Tensor


class Verdict:
    """Asked a step later, it is there already, and reading it waits for none of the newer work."""

    def __init__(self, skip: Tensor | None) -> None:
        self._skip, self._arrival = skip, None
        if skip is not None and skip.is_cuda:
            self._skip = torch.empty_like(skip, device="cpu", pin_memory=True)
            self._skip.copy_(skip, non_blocking=True)
            self._arrival = torch.cuda.current_stream(skip.device).record_event()

    def skipped(self) -> bool:
        if self._arrival is not None:
            self._arrival.synchronize()
        return bool(self._skip)

    def __reduce__(self) -> tuple[object, ...]:
        return Verdict, (torch.tensor(self.skipped(), device="cpu"),)
