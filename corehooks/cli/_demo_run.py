"""The demo's training run, alone or under torchrun."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler

from corehooks import AnyCallback, CheckpointError, FusedAdamW, Trainer, ops
from corehooks._torch.module_utils import reshard, unwrap
from corehooks.callbacks import (
    EMACallback,
    EMASnapshotCallback,
    ProfilerStepCallback,
    ProgressBarCallback,
    WandBCallback,
)
from corehooks.cli._demo_model import (
    ByteTransformer,
    continue_text,
    next_byte_loss,
    read_text,
    split_windows,
)
from corehooks.cli._demo_sweep import sweep
from corehooks.cli._errors import UsageError, reporting

_BATCH = 32
_HELD_OUT_WINDOWS = 1024


def train(arguments: argparse.Namespace) -> None:
    training, held_out = split_windows(read_text(arguments.text_file))
    if arguments.fsdp and "RANK" not in os.environ:
        raise UsageError("--fsdp needs ranks: torchrun --nproc-per-node 2 -m corehooks demo --fsdp")
    with _ranks() as device, reporting(CheckpointError, ImportError), ExitStack() as stack:
        torch.manual_seed(0)
        model = _parallel(ByteTransformer().to(device), arguments.fsdp, device)
        averaging = EMACallback(validate_with=None)  # Both are scored at the end.
        callbacks: list[AnyCallback] = [averaging, ProgressBarCallback()]
        if arguments.sweep:
            folder = arguments.checkpoint_dir or Path(stack.enter_context(TemporaryDirectory()))
            callbacks.append(
                EMASnapshotCallback(folder / "snapshots", max(1, arguments.steps // 30))
            )
        if arguments.wandb:
            callbacks.append(WandBCallback(project="corehooks-demo"))
        if arguments.profile and os.environ.get("RANK", "0") == "0":
            callbacks.append(
                ProfilerStepCallback(stack.enter_context(_profiler(arguments.profile)))
            )
        trainer: Trainer = Trainer(
            callbacks,
            config={"steps": arguments.steps, "batch": _BATCH},
            max_iter=arguments.steps,
            checkpoint_dir=arguments.checkpoint_dir,
            ephemeral_save_iter=100 if arguments.checkpoint_dir else None,
        )
        rank, world_size = trainer.run.rank, trainer.run.world_size
        dataset: Any = training
        sampler: DistributedSampler[Tensor] = DistributedSampler(dataset, world_size, rank)
        batches = torch.split(held_out[:_HELD_OUT_WINDOWS].to(device), 256)
        if rank == 0:
            size = sum(parameter.numel() for parameter in model.parameters())
            source = arguments.text_file or "Python's documentation"
            print(f"Training a transformer of {size:,} parameters on {source}", flush=True)
        trainer.fit(
            model,
            partial(FusedAdamW, lr=1e-2, max_grad_norm=1.0),
            DataLoader(dataset, max(1, _BATCH // world_size), sampler=sampler),
            step=next_byte_loss,
        )
        if trainer.interrupted:
            return
        raw = _held_out_loss(model, batches)
        with averaging.ema.swapped():
            averaged = _held_out_loss(model, batches)
            text = continue_text(unwrap(model), "The ", 72, device)
            reshard(model)
        if rank == 0:
            print(f"Held-out loss after {trainer.run.iteration} steps, in nats per byte")
            print(f"  raw weights:      {raw:.4f}")
            print(f"  averaged weights: {averaged:.4f}")
            # A console that is not UTF-8 must not end the demo.
            encoding = sys.stdout.encoding or "utf-8"
            print(f"Text from the average: {text.encode(encoding, 'replace').decode(encoding)}")
            print(f"Backend: {ops.backend(device)}")
        if rank == 0 and arguments.sweep:
            evaluate = partial(_held_out_loss, batches=batches)
            sweep(folder / "snapshots", ByteTransformer().to(device), evaluate, raw, arguments.plot)


@torch.no_grad()
def _held_out_loss(model: nn.Module, batches: tuple[Tensor, ...]) -> float:
    total = sum(next_byte_loss(unwrap(model), batch).item() * len(batch) for batch in batches)
    reshard(model)
    return total / sum(map(len, batches))


def _profiler(path: Path) -> torch.profiler.profile:
    def export(profiler: torch.profiler.profile) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        profiler.export_chrome_trace(str(path))

    schedule = torch.profiler.schedule(wait=1, warmup=1, active=3, repeat=1)
    return torch.profiler.profile(schedule=schedule, on_trace_ready=export)


@contextmanager
def _ranks() -> Iterator[torch.device]:
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" not in os.environ:
        yield device
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield device
    dist.barrier()
    dist.destroy_process_group()


def _parallel(model: ByteTransformer, fsdp: bool, device: torch.device) -> nn.Module:
    if not fsdp:
        return nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model
