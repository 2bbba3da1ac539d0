"""A job with all that makes resuming hard. Tests call it, or run it alone or under torchrun."""

import json
import os
import random
import signal
import sys
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from corehooks import FunctionCallback, FusedAdamW, MasterWeightOptimizer, PowerDecay, Trainer
from corehooks._torch.tensors import is_dtensor
from corehooks.callbacks import EMACallback, GradClipCallback


class Net(nn.Module):
    """Sharded, its 5 rows are uneven and its head leaves some ranks nothing."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout(0.3), nn.Tanh())
        self.first, self.second, self.head = nn.Linear(5, 5), nn.Linear(5, 5), nn.Linear(5, 1)
        self.second.weight = self.first.weight
        self.frozen = nn.Parameter(torch.randn(5), requires_grad=False)

    def forward(self, x):
        return self.head(self.second(self.first(self.body(x)).tanh()) + self.frozen)


class PerRank:
    """State that differs between ranks, of kinds that a distributed checkpoint would change."""

    def __init__(self):
        self.state = {0: torch.zeros(3).double(), "0": {}, "seen": (0, None), "array": np.zeros(2)}

    def on_training_step_batch_end(self, model, data_batch, output_batch, loss, iteration):
        self.state[0] += loss
        self.state["seen"] = (self.state["seen"][0] + 1, loss.item())

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        assert isinstance(state["array"], np.ndarray)
        self.state = state


def step(model, batch):
    x, y = (part.to(next(model.parameters()).dtype) for part in batch)
    return (model(x) - y).float().square().mean() * (1 + random.random() + np.random.rand())


def wrap(model, parallel):
    if parallel == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    if parallel:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(model.body, mesh=mesh)
        fully_shard(model, mesh=mesh)
    return model


def whole(state):
    def gather(value):
        value = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
        if not isinstance(value, torch.Tensor):
            return value
        return (value.full_tensor() if is_dtensor(value) else value).detach().clone()

    return tree_map(gather, state)


@contextmanager
def one_thread():
    """Sums depend on the number of threads, and child processes run with one."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_thread()
def train(
    folder,
    *callbacks,
    parallel=None,
    masters=False,
    seed=0,
    loader=None,
    val_loader=None,
    **settings,
):
    """Returns all state at the end. A resumed run must not depend on `seed`."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(seed)
    model = wrap(Net().to(torch.bfloat16 if masters else torch.float32), parallel)
    for seed_function in (torch.manual_seed, random.seed, np.random.seed):
        seed_function(100 * seed + rank)
    data = torch.randn(56, 5, generator=torch.Generator().manual_seed(7))
    dataset = TensorDataset(data[:, :4], data[:, 4:])
    order = {"sampler": DistributedSampler(dataset)} if parallel else {"shuffle": True}
    adam = (
        partial(MasterWeightOptimizer, optimizer_class=torch.optim.AdamW)
        if masters
        else torch.optim.AdamW
    )
    adam = partial(FusedAdamW, max_grad_norm=0.5) if masters == "fused" else adam
    optimizer = adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: np.cos(t / 100))
    scaler = torch.amp.GradScaler("cpu", growth_interval=5, enabled=not parallel)
    own = [
        EMACallback([0.9, PowerDecay(0.1)], 2, buffers="average", apply_at_end=False),
        PerRank(),
        GradClipCallback(1),
    ]
    ending = (
        pytest.raises(SystemExit, match="143") if settings.pop("terminated", 0) else nullcontext()
    )
    settings = {"max_iter": 12, "grad_accum_iter": 2, "validation_iter": 3, **settings}
    trainer = Trainer([*own, *callbacks], checkpoint_dir=folder, **settings)
    with ending:
        trainer.fit(
            model,
            optimizer,
            (loader or DataLoader)(dataset, 4, **order),
            step=step,
            val_loader=DataLoader(dataset, 14, **(val_loader or {})),
            scheduler=scheduler,
            grad_scaler=scaler,
        )
    state = {
        "model": dict(getattr(model, "module", model).state_dict()),
        "optimizer": optimizer.state_dict()["state"],
        "rest": [float(scheduler.get_last_lr()[0]), scaler.state_dict(), own[1].state],
        "ema": own[0].state_dict(),
        "exports": [dict(own[0].ema.model_state_dict(index)) for index in range(2)],
        "iteration": trainer.run.iteration,
        "interrupted": trainer.interrupted,
    }
    return whole(state)


def stop_at(iteration):
    return FunctionCallback(
        on_training_step_end=lambda run: run.iteration == iteration and run.request_stop()
    )


def main():
    """Takes the folder, the settings as JSON, and how to be disturbed."""
    folder, settings = Path(sys.argv[1]), json.loads(sys.argv[2])
    sigterm_at, pause = settings.pop("sigterm_at", None), settings.pop("pause", 0)
    settings["terminated"] = sigterm_at is not None
    moment = settings.pop("moment", "on_before_forward")
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    rank = int(os.environ.get("RANK", 0))

    def disturb(iteration):
        time.sleep(pause)
        if iteration == sigterm_at and rank == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            os.killpg(0, signal.SIGTERM)  # The loader's workers too, as schedulers do.
            time.sleep(0.1)

    def announce(hook):
        return lambda: print(hook, flush=True)

    announced = ("on_save_checkpoint", "on_training_step_end", "on_validation_step_end")
    hooks = {hook: announce(hook) for hook in announced}
    loader = partial(DataLoader, **settings.pop("loader", {}))
    watcher = FunctionCallback(**{moment: disturb}, **hooks)
    torch.save(train(folder / "run", watcher, loader=loader, **settings), folder / f"end-{rank}.pt")
    if "RANK" in os.environ:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
