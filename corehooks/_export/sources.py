"""Finds the weights, the callbacks' state and the optimizers' in each trainer's layout."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from corehooks import _modules
from corehooks._checkpoint import embedded, folders, foreign
from corehooks._checkpoint.folders import CheckpointError
from corehooks._checkpoint.manifest import MANIFEST
from corehooks._checkpoint.stored import Stored

_NUMBERED = re.compile(r"(?:step-?|checkpoint-|iter_)(\d+)(?:\.pt)?")


@dataclass
class Source:
    """What one rank saved. Its tensors may be stand-ins until `fetch` has read them."""

    weights: dict[str, Any]
    groups: list[dict[str, Any]]
    """The state of each bridge, or of the Trainer."""
    optimizers: Callable[[], list[Any]] = list
    stored: Stored | None = None
    other_averages: list[dict[str, Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.weights, *self.other_averages = (
            {_modules.without_wrappers(name): value for name, value in each.items()}
            for each in (self.weights, *self.other_averages)
        )

    @property
    def model_names(self) -> dict[str, str]:
        """The model's own, each with the first that it is tied to. Empty if they were not saved."""
        return next((group["names"] for group in self.groups if "names" in group), {})

    def fetch(self, part: Any) -> Any:
        return part if self.stored is None else self.stored.read(part, model={})


def sources_at(path: Path) -> list[Source]:
    """One checkpoint, or the newest in a folder of them."""
    if path.is_file():
        return [_from_one_file(path)]
    if (path / MANIFEST).exists() or path in folders.checkpoints_in(path.parent):
        return _ours(path)
    if (path / "trainer_state.json").exists() or (
        (path / embedded.KEY).is_dir() and _hf_files(path)
    ):
        return [_hugging_face(path)]
    if (path / "model_and_optim").is_dir():
        return [_olmo_core(path)]
    if (path / "model" / ".metadata").exists():
        weights = foreign.load_distributed(path / "model")
        return [_beside(weights, _cosmos_state(path))]
    entries = path.iterdir() if path.is_dir() else ()
    numbered = {
        int(found[1]): each for each in entries if (found := _NUMBERED.fullmatch(each.name))
    }
    if not numbered:
        raise CheckpointError(
            f"there is no checkpoint in {path}. Name a folder like step-00000100 or "
            "checkpoint-100, or a .ckpt file."
        )
    return sources_at(numbered[max(numbered)])


def _ours(folder: Path) -> list[Source]:
    manifest = folders.verify(folder)
    with folders.reading(folder):
        ranks = [Stored(folder, rank) for rank in range(manifest.world_size)]
    if "model" not in ranks[0].skeleton:
        raise CheckpointError(
            f"{folder} holds only the callbacks' state. Name the trainer's checkpoint."
        )
    if not manifest.finite:
        good = folders.newest_finite(folder.parent)
        cure = f" The newest finite checkpoint is {good}." if good else ""
        warnings.warn(f"{folder} holds NaN or infinity.{cure}", RuntimeWarning, stacklevel=2)
    return [_of_rank(each) for each in ranks]


def _of_rank(stored: Stored) -> Source:
    state = stored.skeleton
    group = {"callbacks": state["callbacks"], "optimized": [state["optimized"]]}
    return Source(state["model"], [group], lambda: [state["optimizer"]], stored)


def _beside(weights: dict[str, Any], folder: Path | None) -> Source:
    """With a bridge's own folder, if there is one."""
    if folder is None or not folder.is_dir():
        return Source(weights, [])
    folders.verify(folder)
    with folders.reading(folder):
        stored = Stored(folder, 0)
    return Source(weights, [stored.skeleton], stored=stored)


def _cosmos_state(checkpoint: Path) -> Path | None:
    found = _NUMBERED.fullmatch(checkpoint.name)
    return folders.folder_for(checkpoint.parent / embedded.KEY, int(found[1])) if found else None


def _from_one_file(path: Path) -> Source:
    saved = foreign.load_file(path)
    if not isinstance(saved, dict) or not {"state_dict", "model"} & saved.keys():
        raise CheckpointError(f"{path} is neither Lightning's checkpoint nor Cosmos's.")
    if "state_dict" not in saved:
        if embedded.KEY not in saved:
            return _beside(saved["model"], _cosmos_state(path))
        return Source(saved["model"], _verified([saved[embedded.KEY]], path))
    groups = _verified(list(saved.get(embedded.KEY, {}).values()), path)
    raw = saved.get("current_model_state") or saved["state_dict"]  # As WeightAveraging leaves it.
    others = [saved["state_dict"]] if "current_model_state" in saved else []
    return Source(raw, groups, lambda: saved.get("optimizer_states", []), other_averages=others)


def _verified(states: list[dict[str, Any]], path: Path) -> list[dict[str, Any]]:
    for state in states:
        embedded.verify(state, path)
    return states


def _hf_files(folder: Path) -> list[Path]:
    for name in (
        "model.safetensors",
        "pytorch_model.bin",
        "adapter_model.safetensors",
        "pytorch_model_fsdp.bin",
    ):
        if (index := folder / f"{name}.index.json").exists():
            shards = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
            return [folder / shard for shard in dict.fromkeys(shards)]
        if (folder / name).exists():
            return [folder / name]
    return []


def _hugging_face(folder: Path) -> Source:
    weights: dict[str, Any] = {}
    for path in _hf_files(folder):
        if path.suffix == ".bin":
            weights |= foreign.load_file(path)
        elif find_spec("safetensors") is None:
            raise CheckpointError(f"Reading {path} needs a package. Run: pip install safetensors")
        else:
            weights |= import_module("safetensors.torch").load_file(path)
    if not weights:
        weights = foreign.load_distributed(folder / "pytorch_model_fsdp_0", "model.")
    source = _beside(weights, next(iter(folders.checkpoints_in(folder / embedded.KEY)), None))
    if (optimizer := folder / "optimizer.pt").exists():
        source.optimizers = lambda: [foreign.load_file(optimizer)]
    return source


def _olmo_core(folder: Path) -> Source:
    weights = foreign.load_distributed(folder / "model_and_optim", "model.")
    trainer = folder / "train" / "rank0.pt"
    states = foreign.load_file(trainer).get("callbacks", {}).values() if trainer.exists() else ()
    ours = [state for state in states if isinstance(state, dict) and "gathered" in state]
    return Source(weights, _verified(ours, trainer))
