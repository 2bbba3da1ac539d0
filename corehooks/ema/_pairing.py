"""Pairs the tensors of another network with those of the model, by name."""

from __future__ import annotations

import operator
from itertools import chain

from torch import Tensor, nn

from corehooks._torch import module_utils
from corehooks._torch.tensors import any_dtensor
from corehooks.ema._entries import Entry, by_name, places, refuse_mismatches, scan
from corehooks.ema._tracked import TrackedTensors
from corehooks.ops._watch import layouts_and_addresses

_LAZY = (nn.UninitializedParameter, nn.UninitializedBuffer)
_shape = operator.attrgetter("shape")


def pair_with_model(
    network: nn.Module, tracked: TrackedTensors
) -> tuple[list[Tensor], list[Entry]]:
    """The tensors of a network like the model, and the model's entries for them.

    Raises with every mismatch.
    """
    network, ours = module_utils.unwrap(network), tracked.by_name
    theirs = {name: tensor for name, _, _, _, tensor in places(network)}
    if theirs.keys() == ours.keys():
        tensors = list(map(theirs.__getitem__, ours))
        if _has_same_structure(tensors, tracked.named.get()):
            once = dict(zip(ours.values(), tensors, strict=True))
            return list(once.values()), list(once)
    entries = scan(network)
    _refuse_mismatches(entries, ours)
    return [entry.tensor for entry in entries], [ours[entry.name] for entry in entries]


def _has_same_structure(theirs: list[Tensor], ours: list[Tensor]) -> bool:
    """Whether two lists have the same shapes and ties, and share no tensor: the fast path."""
    their_ids, our_ids = set(map(id, theirs)), set(map(id, ours))
    pairs = zip(map(id, theirs), map(id, ours), strict=True)
    return (
        their_ids.isdisjoint(our_ids)
        and len(their_ids) == len(our_ids)
        and (len(their_ids) == len(theirs) or len(their_ids) == len(set(pairs)))
        and not any(issubclass(kind, _LAZY) for kind in set(map(type, theirs)))
        and _have_the_same_shapes(theirs, ours)
    )


def _have_the_same_shapes(theirs: list[Tensor], ours: list[Tensor]) -> bool:
    # Layouts are quicker to compare, but those of DTensors are only their shards'.
    are_plain = not any_dtensor(chain(theirs, ours))
    if are_plain and layouts_and_addresses(theirs)[0] == layouts_and_addresses(ours)[0]:
        return True
    return list(map(_shape, theirs)) == list(map(_shape, ours))


def _refuse_mismatches(entries: list[Entry], ours: dict[str, Entry]) -> None:
    theirs = by_name(entries)
    for entry in entries:
        is_shared = entry.name in ours and entry.parameter is ours[entry.name].tensor
        if is_shared and entry.tensor.requires_grad:
            raise ValueError(
                "That network shares trained parameters with the model. Give it its own."
            )
    problems = {
        "Not in the network": [name for name in ours if name not in theirs],
        "Not in the model": [name for name in theirs if name not in ours],
        "Tied only in the network": [
            entry.name for entry in entries if len({ours[n] for n in entry.names if n in ours}) > 1
        ],
        "Of another shape": [
            name
            for name, entry in theirs.items()
            if name in ours and entry.tensor.shape != ours[name].tensor.shape
        ],
    }
    refuse_mismatches("That network is not like the model; nothing was written.", problems)
