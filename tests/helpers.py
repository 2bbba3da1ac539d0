import os
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

from corehooks.ops import FallbackWarning

ROOT = Path(__file__).parent.parent


def bits(tensor):
    integer = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    return tensor.detach().contiguous().view(integer).cpu()


def assert_same(actual, expected, path="state"):
    """Nested state, bit for bit."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), path
        assert torch.equal(bits(actual), bits(expected)), path
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{path}/{index}")
    else:
        assert actual == expected, path


def cloned(state):
    return {key: value.detach().clone() for key, value in state.items()}


def falls_back(backend, match):
    """Expects the warning, except where the user asked for plain torch."""
    forced = backend in ("reference", "foreach")
    return nullcontext() if forced else pytest.warns(FallbackWarning, match=match)


@contextmanager
def allocations():
    """Yields a list that afterwards holds the size of each tensor allocation in the block."""
    sizes = []
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
        yield sizes
    events = profiler.profiler.kineto_results.events()
    sizes += [e.nbytes() for e in events if e.name() == "[memory]" and e.nbytes() > 0]


@contextmanager
def no_waiting():
    """Makes it an error for the host to wait for a card."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def small_model(dtype=torch.float32):
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).to(dtype)


def batches(count=6, size=4, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    data = torch.randn(count, size, 5, generator=generator, device="cpu").to(dtype)
    return [[batch[:, :4], batch[:, 4:]] for batch in data]


def mse(model, batch):
    return (model(batch[0]) - batch[1]).float().square().mean()


def backward(model, index=0, scaler=None):
    like = next(model.parameters())
    loss = mse(model, [part.to(like) for part in batches()[index % 6]])
    (scaler.scale(loss) if scaler else loss).backward()
    return loss


def train(model, optimizer, steps, start=0):
    for index in range(start, start + steps):
        backward(model, index)
        optimizer.step()
        optimizer.zero_grad()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


@torch.no_grad()
def perturb(model, scale=1.0):
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=scale)


def environment(**extra):
    return {**os.environ, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", **extra}


def python(*arguments, check=True, cwd=None, timeout=300, **env):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(
        command, env=environment(**env), cwd=cwd, capture_output=True, text=True, timeout=timeout
    )
    assert not check or result.returncode == 0, result.stdout[-4000:] + result.stderr[-6000:]
    return result


def torchrun_arguments(ranks):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [
        *launcher,
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]


def torchrun(ranks, *arguments, **options):
    return python(*torchrun_arguments(ranks), *arguments, GLOO_SOCKET_IFNAME="lo", **options)


class MastersOnlySGD(torch.optim.Optimizer):
    """Has the interface of Cosmos's FusedAdam, which needs a GPU: it steps only its masters."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.master_weights, self.param_groups_master = True, None

    @torch.no_grad()
    def step(self):
        params = self.param_groups[0]["params"]
        if self.param_groups_master is None:
            self.param_groups_master = [{"params": [param.float() for param in params]}]
        for param, master in zip(params, self.param_groups_master[0]["params"], strict=True):
            master.sub_(param.grad.float(), alpha=0.1)
