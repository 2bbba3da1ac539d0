"""Splits any nested state into tensors for torch.distributed.checkpoint, and the rest.

That format changes keys and dtypes, drops empty dicts, and keeps one rank's copy of whatever is
not sharded. So it gets a flat dict of tensors alone. Each rank saves the rest as a skeleton: its
state, with placeholders for the tensors.
"""

from __future__ import annotations

import copy
import functools
import re
import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from corehooks._checkpoint import subclasses, unloadable
from corehooks._checkpoint.checksums import crc32
from corehooks._checkpoint.folders import CheckpointError
from corehooks._checkpoint.trees import builtin, map_leaves
from corehooks._torch.tensors import (
    has_nan,
    is_dtensor,
    local,
    not_finite,
    placement,
    raw_bytes,
    sharded_like,
)

_MOMENT = re.compile(r"optimizer/state/[^/]+/exp_avg(_sq)?")


class StagedState:
    """One rank's state, ready to write. With `copy`, it is safe from further training.

    Args:
        weights: The paths at which a NaN means a run gone wrong.

    Attributes:
        left_out: Why, for each part that could not be stored. It is whole after `contents`.
    """

    def __init__(
        self,
        state: dict[str, Any],
        model: Mapping[str, Any],
        *,
        copy: bool,
        weights: Collection[str] = (),
    ) -> None:
        self._copy, self._weights = copy, weights
        self.left_out: dict[str, str] = {}
        self._sharded = {name: tensor for name, tensor in model.items() if is_dtensor(tensor)}
        self._like = {(placement(t), t.shape): name for name, t in self._sharded.items()}
        self._tensors: dict[str, Tensor] = {}
        self._records: dict[str, dict[str, Any]] = {}
        self._placeholders: dict[int, tuple[object, torch.Size]] = {}
        self._loadable: set[type] = set()
        self._skeleton = {
            key: map_leaves(self._stage_or_mark_unloadable, part, key)
            for key, part in state.items()
        }

    def contents(self, ranks: int) -> tuple[bytes, dict[str, Tensor]]:
        """This rank's own file, and the tensors by their keys."""
        tensors = self._tensors
        mark_of_mesh = functools.cache(lambda mesh: _key_suffix_of(mesh, ranks))
        keys = {name: name for name in tensors}
        for name, tensor in tensors.items() if ranks > 1 else ():
            # Ranks whose values agree get the same key, and so the tensor is stored once.
            keys[name] += (
                mark_of_mesh(tensor.device_mesh)
                if is_dtensor(tensor)
                else f"#{_checksum(tensor):08x}"
            )
        inner = {"state": self._skeleton, "tensors": list(self._records.values())}
        if (content := subclasses.serialised_if_loadable(inner)) is None:
            self.left_out = unloadable.leave_out(self._skeleton)
            self._skeleton["left_out"] = list(self.left_out)
            subclasses.check_loadable(inner, "as a whole")
            content = subclasses.serialised(inner)
        outer = {"keys": keys, "skeleton": content}
        return subclasses.serialised(outer), {keys[name]: t for name, t in tensors.items()}

    def nan_weights(self) -> list[str]:
        weights = {name: local(t) for name, t in self._tensors.items() if name in self._weights}
        return [name for name in not_finite(weights) if has_nan(weights[name])]

    def nonfinite_moments(self) -> list[str]:
        tensors = self._tensors.items()
        return not_finite({name: local(t) for name, t in tensors if _MOMENT.fullmatch(name)})

    def _stage_or_mark_unloadable(self, value: Any, path: str) -> Any:
        try:
            return self._stage(value, path)
        except (CheckpointError, TypeError) as error:  # What cannot be copied raises the second.
            self._records.pop(path, None)
            return unloadable.Unloadable(f"The state {path} cannot be saved: {error}")

    def _stage(self, value: Any, path: str) -> Any:
        if id(value) in self._placeholders:  # Tied weights are stored once.
            return self._placeholders[id(value)][1]
        if (plain := builtin(value)) is not value:
            return plain
        numpy = sys.modules.get("numpy")
        is_array = numpy and type(value) is numpy.ndarray and value.dtype.kind in "biufc"
        tensor = torch.from_numpy(value.copy()) if is_array else value
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided or tensor.is_meta:
            return copy.deepcopy(value) if self._copy else value
        tensor = tensor.detach()
        if is_dtensor(tensor) and any(each.is_partial() for each in tensor.placements):
            tensor = tensor.full_tensor()
        while path in self._tensors:  # The keys 0 and "0", say.
            path += "'"
        placeholder = torch.Size(list(tensor.shape))  # Known again by its identity.
        record = self._records[path] = {
            "name": path,
            "placeholder": placeholder,
            "dtype": tensor.dtype,
            "kind": "numpy" if is_array else local(tensor).device.type,
            **({"parameter": True} if isinstance(value, nn.Parameter) else {}),
            **self._sharding(tensor),
        }
        if subclasses.is_more_than_values(local(tensor), path):
            tensor = self._pickled(local(tensor), record)
        elif self._copy:
            tensor = sharded_like(local(tensor).to("cpu", copy=True), tensor)
        self._tensors[path] = tensor
        self._placeholders[id(value)] = value, placeholder
        return placeholder

    def _pickled(self, tensor: Tensor, record: dict[str, Any]) -> Tensor:
        if "mesh_of" in record:
            raise CheckpointError(
                f"The state {record['name']} has shards of a {type(tensor).__name__}, and is "
                "sharded like no tensor of the model, so it could not be loaded. Store it plain."
            )
        if type(tensor) not in self._loadable:
            subclasses.check_loadable(tensor, record["name"])
            self._loadable.add(type(tensor))
        content = subclasses.as_bytes(tensor)
        record["bytes"] = len(content)
        return content

    def _sharding(self, tensor: Tensor) -> dict[str, Any]:
        """Describes a tensor's sharding by the model's tensors, as the next mesh may differ."""
        if not is_dtensor(tensor):
            return {}
        if like := self._like.get((placement(tensor), tensor.shape)):
            return {"like": like}
        meshed = (name for name, t in self._sharded.items() if t.device_mesh == tensor.device_mesh)
        dims = [getattr(each, "dim", None) for each in tensor.placements]
        return {"mesh_of": next(meshed, None), "dims": dims}


def _key_suffix_of(mesh: Any, ranks: int) -> str:
    """A suffix for the keys of a partial mesh, as pipeline stages use the same paths."""
    return "" if mesh.size() == ranks else f"@{crc32(repr(mesh.mesh.tolist()).encode()):08x}"


def _checksum(tensor: Tensor) -> int:
    return crc32(raw_bytes(tensor), crc32(f"{tensor.dtype}{tensor.shape}".encode()))
