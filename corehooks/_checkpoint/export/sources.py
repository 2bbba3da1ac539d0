"""Finds the weights, the callbacks' state and the optimizers' in each trainer's layout."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import Tensor

from corehooks._checkpoint import embedded, folders, foreign
from corehooks._checkpoint.export import names
from corehooks._checkpoint.folders import CheckpointError
from corehooks._checkpoint.reader import RankState, newest_in, newest_without_nan, open_checkpoint
from corehooks._step.stored_averages import is_of_ema_callback
from corehooks._storage.files import Location
from corehooks._storage.urls import Url
from corehooks._torch import module_utils
from corehooks._torch.tensors import has_nan
from corehooks.core import _checks

_NUMBERED = re.compile(r"(?:step-?|checkpoint-|iter_)(\d+)(?:\.pt)?")
_ADAPTER_CONFIG = "adapter_config.json"


@dataclass
class Source:
    """What one rank saved. Its tensors may be stand-ins until `fetch` has read them."""

    weights: dict[str, Any]
    groups: list[dict[str, Any]]
    """The state of each bridge, or of the Trainer."""
    optimizers: Callable[[], list[Any]] = list
    stored: RankState | None = None
    other_averages: list[Callable[[], dict[str, Any]]] = field(default_factory=list)
    """Each reads an average that the trainer itself kept, as a whole state dict."""
    stored_name: names.StoredName = str

    def __post_init__(self) -> None:
        self.weights = _without_wrappers(self.weights)

    @property
    def model_names(self) -> dict[str, str]:
        """The model's names, each with the first name of the same tensor. Empty if not saved."""
        return next((group["names"] for group in self.groups if "names" in group), {})

    def fetch(self, part: Any) -> Any:
        return part if self.stored is None else self.stored.read(part, model={})


def _without_wrappers(state: dict[str, Any]) -> dict[str, Any]:
    return {module_utils.without_wrappers(name): value for name, value in state.items()}


def sources_at(path: Location, *, needs_our_state: bool = False) -> list[Source]:
    """The sources to export from a checkpoint, or from the newest checkpoint in a folder.

    Hugging Face's `output_dir` may hold a final model too, which has no state of ours.
    """
    if path.is_file():
        return [_from_one_file(path)]
    if folders.is_checkpoint(path):
        return _from_our_checkpoint(path)
    if needs_our_state and _has_bridged_checkpoints(path):
        return _newest_in(path)
    if _is_hugging_faces(path):
        return [_hugging_face(path)]
    if (path / _ADAPTER_CONFIG).exists() and _is_hugging_faces(path.parent):
        return [_hugging_face(path.parent, path)]
    if _has_file_like(path / "checkpoint", "*_model_states.pt"):
        return [_lightning_deepspeed(path)]
    if (path / "meta.pt").exists() and (path / ".metadata").exists():
        weights = foreign.load_distributed(path, "state_dict.")
        return [_lightning({**foreign.load_file(path / "meta.pt"), "state_dict": weights}, path)]
    if (path / "model_and_optim").is_dir():
        return [_olmo_core(path)]
    if (path / "model" / ".metadata").exists():
        weights = foreign.load_distributed(path / "model")
        return [_as_cosmos(_with_bridge_state(weights, _cosmos_state(path.parent, path.name)))]
    if _has_file_like(path / "model", "iter_*.pt"):  # The checkpoints of cosmos-predict2.
        return sources_at(path / "model")
    return _newest_in(path)


def _has_file_like(folder: Location, pattern: str) -> bool:
    return any(fnmatchcase(name, pattern) for name in folder.sizes())


def _newest_in(directory: Location) -> list[Source]:
    entries = directory.sizes()
    numbered = [(int(found[1]), name) for name in entries if (found := _NUMBERED.fullmatch(name))]
    if numbered and not folders.STEP.fullmatch(max(numbered)[1]):
        read = lru_cache(1)(sources_at)  # Another trainer's must be read to be checked.
        in_order = (name for _, name in sorted(numbered, reverse=True))
        theirs = (directory / name for name in in_order if not folders.STEP.fullmatch(name))
        if newest := newest_without_nan(
            theirs, lambda path: any(map(_has_nan_weights, read(path)))
        ):
            return read(newest)
    if newest := newest_in(directory):
        return sources_at(newest)
    if isinstance(directory, Url) and not entries and not directory.top.exists():
        raise CheckpointError(f"{directory} cannot be read: there is no {directory.top}.")
    raise CheckpointError(
        f"there is no checkpoint in {directory}. Name a folder like step-00000100 or "
        "checkpoint-100, or a .ckpt file."
    )


def _has_nan_weights(source: Source) -> bool:
    return any(has_nan(each) for each in source.weights.values() if isinstance(each, Tensor))


def _from_our_checkpoint(folder: Location) -> list[Source]:
    checkpoint = open_checkpoint(folder)
    manifest = checkpoint.manifest
    ranks = [checkpoint.state_of(rank) for rank in range(manifest.world_size)]
    if "model" not in ranks[0].skeleton:
        raise CheckpointError(
            f"{folder} holds only the callbacks' state. Name the trainer's checkpoint."
        )
    if checkpoint.has_nan_weights():
        warnings.warn(f"{folder} holds NaN.", RuntimeWarning, stacklevel=2)
    if frozen := list(ranks[0].skeleton.get("frozen", ())):
        warnings.warn(
            f"{folder} has only what was trained, and not {_checks.some_of(frozen, 2)}. Load it "
            "over the base model, with strict=False.",
            stacklevel=2,
        )
    return [_of_rank(each) for each in ranks]


def _of_rank(stored: RankState) -> Source:
    state = stored.skeleton
    group = {"callbacks": state["callbacks"], "optimized": [state["optimized"]]}
    group |= {"result": state["result"]} if "result" in state else {}
    return Source(state["model"], [group], lambda: [state["optimizer"]], stored)


def _with_bridge_state(weights: dict[str, Any], folder: Location | None) -> Source:
    """The source of these weights, with the state in a bridge's own folder if there is one."""
    if folder is None or not folders.is_checkpoint(folder):
        return Source(weights, [])
    stored = open_checkpoint(folder).state_of(0)
    return Source(weights, [stored.skeleton], stored=stored)


def _cosmos_state(checkpoints: Location, name: str) -> Location | None:
    found = _NUMBERED.fullmatch(name)
    return folders.folder_for(checkpoints / embedded.KEY, int(found[1])) if found else None


def _as_cosmos(source: Source) -> Source:
    """Adds what is known of Cosmos's names, and its own average."""
    source.stored_name = names.in_cosmos(source.weights)
    if average := names.cosmos_average(source.weights):
        source.other_averages.append(lambda: source.weights | average)
    return source


def _from_one_file(path: Location) -> Source:
    saved = foreign.load_file(path)
    if (
        isinstance(saved, dict)
        and path.parent.name == "model"
        and fnmatchcase(path.name, "iter_*.pt")
    ):
        # cosmos-predict2 has a folder for each part of a checkpoint.
        return _as_cosmos(_with_bridge_state(saved, _cosmos_state(path.parent.parent, path.name)))
    if not isinstance(saved, dict) or not {"state_dict", "model"} & saved.keys():
        raise CheckpointError(
            f"{path} is not a checkpoint of Lightning, Cosmos or timm. Of cosmos-predict2's files, "
            "name checkpoints/model/iter_N.pt."
        )
    if "state_dict" in saved:
        source = _lightning(saved, path)
    elif embedded.KEY in saved:
        source = _as_cosmos(Source(saved["model"], _verified([saved[embedded.KEY]], path)))
    else:
        source = _as_cosmos(
            _with_bridge_state(saved["model"], _cosmos_state(path.parent, path.name))
        )
    if ours := _states_of_ours(saved):
        source.groups.append({"callbacks": {"callbacks": ours}})
    for key in ("state_dict_ema", "model_ema", "ema"):  # timm's, torchvision's, and a script's own.
        is_state_dict = isinstance(saved.get(key), dict) and key not in ours
        if is_state_dict and any(isinstance(each, Tensor) for each in saved[key].values()):
            source.other_averages.append(partial(_averaged_module, saved[key], source.weights))
    return source


def _states_of_ours(saved: dict[str, Any]) -> dict[str, Any]:
    """The states of an EMA, an EMACallback or a group that a script saved, as a group's."""
    found = {}
    for key, state in saved.items():
        if is_of_ema_callback(state):
            found[key] = state
        elif isinstance(state, dict) and {"averages", "num_updates"} <= state.keys():
            found[key] = {"pending_steps": 0, "ema": state}
        elif isinstance(state, dict) and state.keys() == {"version", "callbacks"}:
            found |= {f"{key}/{name}": each for name, each in state["callbacks"].items()}
    return found


def _averaged_module(state: dict[str, Any], raw: dict[str, Any]) -> dict[str, Any]:
    """The state of a copy of the model, which may lie in a wrapper as its `module`."""
    state = _without_wrappers(state)
    return {
        name if name in raw else name.removeprefix("module."): value
        for name, value in state.items()
        if name in raw or name != "n_averaged"
    }


def _lightning(saved: dict[str, Any], path: Location) -> Source:
    groups = _verified(list(saved.get(embedded.KEY, {}).values()), path)
    raw = saved.get("current_model_state") or saved["state_dict"]  # As WeightAveraging leaves it.
    source = Source(raw, groups, lambda: saved.get("optimizer_states", []))
    # NeMo saves its average as a second file.
    nemos = path.with_name(f"{path.name.removesuffix(path.suffix)}-EMA.ckpt")
    if "current_model_state" in saved or path.name.endswith("-EMA.ckpt"):
        source.other_averages.append(lambda: _without_wrappers(saved["state_dict"]))
    elif nemos.is_file():
        source.other_averages.append(lambda: _from_one_file(nemos).weights)
    return source


def _lightning_deepspeed(folder: Location) -> Source:
    whole = folder / "checkpoint" / "mp_rank_00_model_states.pt"
    if not whole.exists():
        raise CheckpointError(
            f"{folder} has the weights in ZeRO-3's partitions. Join them with the zero_to_fp32.py "
            "that DeepSpeed put there."
        )
    saved = foreign.load_file(whole)
    return _lightning({**saved, "state_dict": saved["module"]}, folder)


def _verified(states: list[dict[str, Any]], path: Location) -> list[dict[str, Any]]:
    for state in states:
        embedded.verify(state, path)
    return states


def _hf_files(folder: Location) -> list[Location]:
    for name in (
        "model.safetensors",
        "pytorch_model.bin",
        "adapter_model.safetensors",
        "adapter_model.bin",
        "pytorch_model_fsdp.bin",
    ):
        if (index := folder / f"{name}.index.json").exists():
            shards = json.loads(index.read_text(encoding="utf-8"))["weight_map"].values()
            return [folder / shard for shard in dict.fromkeys(shards)]
        if (folder / name).exists():
            return [folder / name]
    return []


def _is_hugging_faces(folder: Location) -> bool:
    if (folder / "trainer_state.json").exists():
        return True
    return (folder / embedded.KEY).is_dir() and bool(_hf_files(folder) or _adapters_in(folder))


def _has_bridged_checkpoints(folder: Location) -> bool:
    names = (name for name in folder.sizes() if fnmatchcase(name, "checkpoint-*"))
    return any((folder / name / embedded.KEY).is_dir() for name in names)


def _adapters_in(folder: Location) -> list[Location]:
    """The folders of a checkpoint's adapters. The adapter named "default" has none."""
    inner = sorted(name for name, size in folder.sizes().items() if size is None)
    return [folder / name for name in inner if (folder / name / _ADAPTER_CONFIG).exists()]


def _hugging_face(folder: Location, adapter: Location | None = None) -> Source:
    if adapter is None and not _hf_files(folder) and (adapters := _adapters_in(folder)):
        if len(adapters) > 1:
            raise CheckpointError(f"{folder} has several adapters. Name one, as in {adapters[0]}.")
        adapter = adapters[0]
    weights: dict[str, Any] = {}
    files = _hf_files(adapter or folder)
    for path in files:
        if path.suffix == ".bin":
            weights |= foreign.load_file(path)
        elif find_spec("safetensors") is None:
            raise CheckpointError(f"Reading {path} needs a package. Run: pip install safetensors")
        else:
            with path.local_copy() as file:
                weights |= import_module("safetensors.torch").load_file(file)
    if not weights:
        weights = foreign.load_distributed(folder / "pytorch_model_fsdp_0", "model.")
    source = _with_bridge_state(
        weights, next(iter(folders.checkpoints_in(folder / embedded.KEY)), None)
    )
    if (optimizer := folder / "optimizer.pt").exists():
        source.optimizers = lambda: [foreign.load_file(optimizer)]
    if files and files[0].name.startswith("adapter_"):
        name = "default" if adapter is None else adapter.name
        source.stored_name = names.in_adapter(name, source.weights)
    else:
        source.weights = _with_tied(source.weights, source.model_names)
    return source


def _with_tied(weights: dict[str, Any], first_names: dict[str, str]) -> dict[str, Any]:
    """Gives a tied tensor all of its names. A safetensors file has only one, and any one."""
    by_first = {first_names[name]: value for name, value in weights.items() if name in first_names}
    return weights | {
        name: by_first[first]
        for name, first in first_names.items()
        if first in by_first and name not in weights
    }


def _olmo_core(folder: Location) -> Source:
    weights = foreign.load_distributed(folder / "model_and_optim", "model.")
    trainer = folder / "train" / "rank0.pt"
    states = foreign.load_file(trainer).get("callbacks", {}).values() if trainer.exists() else ()
    ours = [state for state in states if isinstance(state, dict) and "gathered" in state]
    return Source(weights, _verified(ours, trainer))
