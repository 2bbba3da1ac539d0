"""Runs every op once on a device, and compares it with its reference."""

from __future__ import annotations

from typing import Any

import torch

from corehooks.ops._reference import OPS, Op

_SIZE = 8192 + 13  # More than one chunk, with a ragged tail.


def fault(engine: Any, launcher: object, device: torch.device) -> str | None:
    try:
        wrong = [op.name for op in OPS if not _agrees(op, engine, launcher, device)]
    except RuntimeError as error:  # Such as a binary with no code for this card.
        return str(error).strip()
    return f"the results of {', '.join(wrong)} are wrong" if wrong else None


def _agrees(op: Op, engine: Any, launcher: object, device: torch.device) -> bool:
    dtypes, scalars = op.sample
    ramp = torch.linspace(0.5, 3, _SIZE, dtype=torch.float32, device=device)
    cells = [ramp.roll(index * 999).to(dtype) for index, dtype in enumerate(dtypes)]
    if op.per_row is not None:
        cells[op.per_row] = ramp[-1]
    expected = [cell.clone() for cell in cells]
    (batch, _), *_ = engine.read(op.name, [[cell] for cell in cells], op.first_written)[0]
    partials = ramp.new_empty(engine.count_partials(launcher, batch))
    engine.launch(launcher, batch, {**scalars, "skip": 0, "partials": partials})
    if (total := op.reference(expected, **scalars)) is not None:
        cells, expected = [partials.sum()], [total]
    return all(
        torch.allclose(ours, theirs, 0 if op.exact else max(1e-5, torch.finfo(ours.dtype).eps), 0)
        for ours, theirs in zip(cells, expected, strict=True)
    )
