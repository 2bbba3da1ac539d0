"""The names under which peft and Cosmos store a model's tensors, and the averages that they keep.

A `StoredName` takes a name in the model. It gives the key in the file, or None for a tensor that
such a file leaves out on purpose.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

StoredName = Callable[[str], "str | None"]

_NET, _NET_EMA = "net.", "net_ema."


def in_adapter(adapter: str, keys: Collection[str]) -> StoredName:
    """Maps names to the keys of a peft adapter's file, which leave out the adapter's name."""

    def stored_name(name: str) -> str | None:
        if name == f"prompt_encoder.{adapter}.embedding.weight":
            return "prompt_embeddings"
        parts = name.split(".")
        places = [place for place, part in enumerate(parts) if part == adapter]
        for place in reversed(places):
            before = ".".join(parts[:place]).removesuffix(".modules_to_save")
            # DoRA's vectors lose their last part too.
            for key in (".".join([before, *parts[place + 1 :]]), before):
                if key in keys:
                    return key
        return name if places else None

    return stored_name


def in_cosmos(keys: Collection[str]) -> StoredName:
    """Maps names to the keys of a Cosmos file, which has only the model's network."""
    only_the_network = all(key.startswith((_NET, _NET_EMA)) for key in keys)

    def stored_name(name: str) -> str | None:
        if name.startswith("pipe.dit."):
            return _NET + name.removeprefix("pipe.dit.")
        return None if only_the_network and not name.startswith(_NET) else name

    return stored_name


def cosmos_average(weights: Mapping[str, Any]) -> dict[str, Any]:
    """Cosmos's own average by the names of the raw weights: a second network's, or a tracker's."""
    return {
        name: weights[key]
        for name in weights
        for key in (_NET_EMA + name.removeprefix(_NET), "ema." + name.replace(".", "-"))
        if key in weights
    }
