"""A bridge's state in a host's checkpoint: inside the host's own file, or in a folder of ours."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from corehooks._checkpoint import embedded, folders
from corehooks._checkpoint.lock import DirectoryClaim, on_all_ranks
from corehooks._checkpoint.manifest import MANIFEST
from corehooks._checkpoint.reader import open_checkpoint
from corehooks._checkpoint.staging import StagedState
from corehooks._checkpoint.trees import map_leaves
from corehooks._checkpoint.writer import CheckpointWriter
from corehooks._storage.files import Location
from corehooks._torch import collectives, module_utils
from corehooks._torch.tensors import is_dtensor, raw_bytes, whole
from corehooks.run.run import Run


def embeddable(state: dict[str, Any], run: Run) -> dict[str, Any]:
    """A copy on the CPU that any host can pickle, now or from another thread. A collective.

    Rank 0 gets sharded tensors whole, so they load on any number of ranks. The others get meta
    tensors in their place.
    """
    gathered: list[str] = []

    def copied(value: Any, path: str) -> Any:
        if not isinstance(value, Tensor):
            return value
        if is_dtensor(value):
            gathered.append(path)
            return whole(value).to("meta" if run.rank else "cpu")
        return value.detach().to("cpu", copy=True)

    return embedded.sealed({**map_leaves(copied, state), "gathered": gathered})


def shared_from_rank_0(state: dict[str, Any], run: Run) -> dict[str, Any]:
    """Gives all ranks rank 0's state, under a trainer whose ranks each read their own copy."""
    embedded.verify(state, "the checkpoint")
    gathered = set(state.get("gathered", ())) if run.world_size > 1 else set()

    def received(value: Any, path: str) -> Any:
        if path not in gathered:
            return value
        tensor = (
            torch.empty(value.shape, dtype=value.dtype, device="cpu")
            if run.rank
            else value.contiguous()
        )
        if tensor.numel():
            content = torch.frombuffer(raw_bytes(tensor), dtype=torch.uint8)
            dist.broadcast(content, group=collectives.side_group(run.process_group), group_src=0)
        return tensor

    filled: dict[str, Any] = map_leaves(received, state)
    return filled


def write_folder(
    state: dict[str, Any], directory: Location, model: nn.Module, run: Run, iteration: int
) -> None:
    """Writes the state into a checkpoint folder of ours, with shards as shards. A collective."""
    is_needed = state["callbacks"]["callbacks"] or state["extras"]
    is_needed = is_needed or state.keys() & {"optimized", "lacks_raw"}
    if not any(collectives.gather(run, bool(is_needed))):
        return
    save = CheckpointWriter(
        run, DirectoryClaim(directory, is_alone=isinstance(directory, Path)), iteration
    )
    on_all_ranks(run, lambda: None if run.rank else _delete_earlier_save(save.folder))
    save.write(StagedState(state, module_utils.live_tensors(model), copy=False), keep_last=None)
    if save.error is not None:
        raise save.error
    save.raise_if_incomplete()


def _delete_earlier_save(folder: Location) -> None:
    """Deletes this step's earlier state: the trainer may save a step twice."""
    if (folder / MANIFEST).exists():
        folders.delete(folder, folders.attempts_in(folder)[0])


def read_folder(
    directory: Location, model: nn.Module, run: Run, iteration: int
) -> dict[str, Any] | None:
    """What `write_folder` wrote at that iteration, if it did. A collective."""
    folder = folders.folder_for(directory, iteration)

    def is_there() -> bool:
        with folders.reading(folder):
            return run.rank == 0 and folders.is_checkpoint(folder)

    if not on_all_ranks(run, is_there)[0]:
        return None
    stored, first = open_checkpoint(folder, run).state_for(run), next(model.parameters(), None)
    device, templates = None if first is None else first.device, module_utils.live_tensors(model)
    state: dict[str, Any] = {}
    on_all_ranks(run, lambda: state.update(stored.read(stored.skeleton, templates, device)))
    return state
