"""Accumulates recorded values where they are, and reduces them when it is time to log."""

from __future__ import annotations

import math
import numbers
from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor

from corehooks._torch.tensors import is_dtensor
from corehooks.core import _checks

_REDUCTIONS = ("mean", "sum", "max", "last")

Totals = dict[str, tuple[str, float, float]]
"""By name: the reduction, the total and the weight of one rank."""


class _Total:
    """A running sum, maximum or last value, of Python numbers and of tensors on their device."""

    __slots__ = ("number", "tensor")

    def __init__(self, start: float = 0.0) -> None:
        self.number = start
        self.tensor: Tensor | None = None

    def add(self, value: float | Tensor, weight: float | Tensor = 1) -> None:
        if isinstance(value, Tensor):
            if isinstance(weight, Tensor):
                total = self._tensor_for(weight if value.is_cpu else value)
                value, weight = _on_device_of(value, total), _on_device_of(weight, total)
                total.add_(torch.where(weight != 0, value.to(total.dtype) * weight, 0))
            else:
                total = self._tensor_for(value)
                total.add_(_on_device_of(value, total), alpha=weight)
        elif isinstance(weight, Tensor):
            total = self._tensor_for(weight)
            weight = _on_device_of(weight, total)
            total.add_(torch.where(weight != 0, weight.to(total.dtype) * value, 0))
        else:
            self.number += value * weight

    def raise_to(self, value: float | Tensor) -> None:
        if isinstance(value, Tensor):
            total = self._tensor_for(value, -math.inf)
            torch.maximum(total, _on_device_of(value, total), out=total)
        else:
            self.number = _largest([self.number, value])

    def set(self, value: float | Tensor) -> None:
        if isinstance(value, Tensor):
            self.number = 0.0
            self._tensor_for(value).copy_(value)
        else:
            self.number, self.tensor = value, None

    def _tensor_for(self, value: Tensor, start: float = 0.0) -> Tensor:
        """The tensor part of the total, made on first use on the device of `value`."""
        if self.tensor is None or (self.tensor.is_cpu and not value.is_cpu):
            dtype = torch.float32 if value.is_mps else torch.float64
            start = start if self.tensor is None else self.tensor.item()
            with torch.inference_mode(False):
                self.tensor = torch.full((), start, dtype=dtype, device=value.device)
        return self.tensor


class Metrics:
    """What one rank has recorded since the metrics were last logged."""

    def __init__(self) -> None:
        self._series: dict[str, tuple[str, _Total, _Total]] = {}

    def record(self, name: str, value: Any, weight: Any = 1, reduce: str = "mean") -> None:
        value, weight = _scalar(name, value), _scalar(name, weight)
        _, total, weights = self._entry(name, reduce)
        if reduce == "last":
            total.set(value)
        elif reduce == "max":
            total.raise_to(value)
        elif isinstance(weight, Tensor) or weight != 0:  # The mean of an empty batch is NaN.
            total.add(value, weight)
            weights.add(weight)

    def record_ratio(self, name: str, numerator: Any, denominator: Any) -> None:
        """Adds terms to a mean, which is exact however they are spread over batches and ranks."""
        _, total, weights = self._entry(name, "mean")
        total.add(_scalar(name, numerator))
        weights.add(_scalar(name, denominator))

    def move_to(self, other: Metrics, name: str, weight: float | Tensor) -> None:
        """Moves a mean's terms into another store. With a weight of 0, even a NaN is left out."""
        if (entry := self._series.pop(name, None)) is not None:
            for part, whole in zip(entry[1:], other._entry(name, "mean")[1:], strict=True):
                if part.number:
                    whole.add(part.number, weight)
                if part.tensor is not None:
                    whole.add(part.tensor, weight)

    def __contains__(self, name: str) -> bool:
        return name in self._series

    def names(self) -> list[str]:
        return list(self._series)

    def add_totals(self, totals: Totals) -> None:
        """Loads the metrics that `totals()` gave."""
        for name, (reduce, total, weight) in totals.items():
            self._series[name] = reduce, _Total(total), _Total(weight)

    def take(self, names: Container[str] | None = None) -> Totals:
        """Reads and resets the named metrics, or all metrics."""
        totals = {n: each for n, each in self.totals().items() if names is None or n in names}
        self._series = {n: each for n, each in self._series.items() if n not in totals}
        return totals

    def totals(self) -> Totals:
        """Reads all metrics, with one transfer from each device."""
        series = self._series
        by_device: dict[torch.device, list[tuple[str, _Total, Tensor]]] = {}
        for reduce, *totals in series.values():
            for total in totals:
                if total.tensor is not None:
                    by_device.setdefault(total.tensor.device, []).append(
                        (reduce, total, total.tensor)
                    )
        for entries in by_device.values():
            values = torch.stack([tensor for _, _, tensor in entries]).tolist()
            for (reduce, total, _), value in zip(entries, values, strict=True):
                both = [total.number, value]
                total.number, total.tensor = _largest(both) if reduce == "max" else sum(both), None
        return {name: (how, total.number, w.number) for name, (how, total, w) in series.items()}

    def _entry(self, name: str, reduce: str) -> tuple[str, _Total, _Total]:
        entry = self._series.get(name)
        if entry is None:
            if not isinstance(name, str):
                raise TypeError(f"A metric's name must be text, not {name!r}.")
            _checks.choice("reduce", reduce, _REDUCTIONS)
            start = -math.inf if reduce == "max" else 0.0
            entry = self._series[name] = reduce, _Total(start), _Total()
        elif entry[0] != reduce:
            raise _mixed_reductions(name, entry[0], reduce)
        return entry


def combine(ranks: Iterable[Totals]) -> dict[str, float]:
    """One value for each name that any rank has. A mean of nothing is left out."""
    by_name: dict[str, list[tuple[str, float, float]]] = {}
    for totals in ranks:
        for name, entry in totals.items():
            by_name.setdefault(name, []).append(entry)
    metrics = {}
    for name, entries in by_name.items():
        reductions, values, weights = zip(*entries, strict=True)
        if len(set(reductions)) > 1:
            raise _mixed_reductions(name, *sorted(set(reductions))[:2])
        if reductions[0] == "last":
            metrics[name] = float(values[0])  # That of the lowest rank that has one.
        elif reductions[0] == "max":
            metrics[name] = float(_largest(values))
        elif reductions[0] == "sum":
            metrics[name] = float(sum(values))
        elif sum(weights) != 0:
            metrics[name] = sum(values) / sum(weights)
    return metrics


def _on_device_of(value: Tensor, total: Tensor) -> Tensor:
    """Moves a value from another GPU to the total's GPU. A CPU tensor needs no move."""
    return value if value.is_cpu else value.to(total.device)


def _largest(values: Iterable[float]) -> float:
    return max(values, key=lambda value: (math.isnan(value), value))


def _mixed_reductions(name: str, first: str, second: str) -> ValueError:
    return ValueError(f"{name!r} is recorded with reduce={first!r} and {second!r}. Use two names.")


def _scalar(name: str, value: Any) -> float | Tensor:
    if type(value) is float or type(value) is int:
        return value
    if isinstance(value, Tensor):
        if type(value) is not Tensor and is_dtensor(value):
            value = value.full_tensor()
        tensor: Tensor = value.detach() if value.requires_grad else value
        if not tensor.dim():
            return tensor
        if tensor.numel() == 1:
            return tensor.reshape(())
        raise ValueError(
            f"{name!r} got a tensor of shape {tuple(value.shape)}. Reduce it to one value."
        )
    if isinstance(value, numbers.Real):
        return float(value)
    raise TypeError(f"{name!r} got {value!r}, but metrics are numbers or tensors.")
