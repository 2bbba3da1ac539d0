"""The cases of on_ranks.py that are about sharded weights, averages and optimizers."""

import os
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from corehooks import (
    EMA,
    FusedAdamW,
    Run,
    Trainer,
    callbacks,
    ops,
    reconstruct_ema,
)
from corehooks._modules import reshard
from corehooks._tensors import local
from corehooks.bridges import _storage
from corehooks.ops import _plain
from corehooks.testing import Recorder
from tests import byol
from tests.helpers import MastersOnlySGD, assert_same, batches, mse, small_model
from tests.train.programs import job

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **(kwargs or {}))


def ema_on_shards():
    world = dist.get_world_size()
    shape, names = ((2, 2), ("replicate", "shard")) if world == 4 else ((world,), ("shard",))
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    torch.manual_seed(0)
    model, plain = job.Net().eval(), job.Net().eval()
    plain.load_state_dict(model.state_dict())
    early = EMA(model, 0.5)
    batch_norm_policy = MixedPrecisionPolicy(torch.float32, output_dtype=torch.bfloat16)
    fully_shard(model.body, mesh=mesh, mp_policy=batch_norm_policy)
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    ema, expected, x = EMA(model, 0.5), EMA(plain, 0.5), torch.randn(3, 4)
    for _ in range(2):
        with torch.no_grad():
            for parameter in (*model.parameters(), *plain.parameters()):
                parameter.mul_(1.5)
        ops.backend("cpu")
        with Ops() as seen, pytest.MonkeyPatch.context() as patch:
            patch.delattr(_plain, "run")
            ema.update()
        assert not [name for name in seen.names if "c10d" in name]
        expected.update()
        early.update()
    for each in (ema, early):
        assert_same(job.whole(each.state_dict()), expected.state_dict())
    exported = ema.model_state_dict()
    assert local(exported["head.weight"]).shape == local(model.head.weight).shape
    assert_same(job.whole(dict(exported)), dict(expected.model_state_dict()))

    with torch.no_grad():
        raw = model(x)  # Leaves the root's parameters gathered.
        with ema.swapped():
            averaged = model(x)
        assert_same(model(x), raw)
        assert ema.update(1)
        reshard(model)
        assert_same(job.whole(dict(model.state_dict())), dict(plain.state_dict()))
        ema.load_state_dict(expected.state_dict())
        model.load_state_dict(ema.model_state_dict())
        assert_same(model(x), averaged)
    assert not torch.equal(raw, averaged)


def fused_adamw_on_meshes():
    """Sharded, replicated and plain parameters, and a gradient that is a partial sum."""
    world = dist.get_world_size()
    mesh = init_device_mesh("cpu", (2, 2) if world == 4 else (1, world))
    layouts = [[Replicate(), Shard(0)], [Shard(1), Shard(0)], [Replicate()] * 2, None]
    torch.manual_seed(0)
    plain = [nn.Parameter(torch.randn(5, 3).bfloat16()) for _ in layouts]

    def spread(tensors):
        pairs = zip(tensors, layouts, strict=True)
        return [distribute_tensor(t.clone(), mesh, how) if how else t.clone() for t, how in pairs]

    sharded = list(map(nn.Parameter, spread(parameter.detach() for parameter in plain)))
    optimizers = [
        FusedAdamW(
            [{"params": each[:1]}, {"params": each[1:]}], max_grad_norm=1, skip_nonfinite=True
        )
        for each in (plain, sharded)
    ]
    for step in range(3):
        gradients = [torch.randn(5, 3).bfloat16() for _ in layouts]
        gradients[0][0, 0] *= torch.nan if step == 1 else 1  # In one rank's shard.
        for parameter, gradient in zip(plain + sharded, gradients + spread(gradients), strict=True):
            parameter.grad = gradient
        share = gradients[2] * (mesh.get_local_rank(1) == 0)
        sharded[2].grad = DTensor.from_local(share, mesh, [Replicate(), Partial()])
        for optimizer in optimizers:
            optimizer.step()
    expected, found = (job.whole(each.state_dict()["state"]) for each in optimizers)
    torch.testing.assert_close(
        [found, optimizers[1].grad_norm], [expected, optimizers[0].grad_norm]
    )
    assert found[3]["step"] == 2


def fused_adamw_through_torchs_helpers():
    def build(seed):
        torch.manual_seed(seed)
        model = job.wrap(job.Net().eval().bfloat16(), "fsdp")
        return model, FusedAdamW(model.parameters(), max_grad_norm=1)

    def train(model, optimizer):
        for batch in batches(2, dtype=torch.bfloat16):
            mse(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        return job.whole(optimizer.state_dict()["state"])

    for full in (False, True):
        first, second, options = build(0), build(1), StateDictOptions(full_state_dict=full)
        get_state_dict(*first)
        train(*first)
        state = get_state_dict(*first, options=options)
        if not full:
            dcp.save(dict(enumerate(state)), checkpoint_id=FOLDER / "helpers")
            state = get_state_dict(*second)
            dcp.load(dict(enumerate(state)), checkpoint_id=FOLDER / "helpers")
        set_state_dict(
            *second, model_state_dict=state[0], optim_state_dict=state[1], options=options
        )
        resumed = train(*second)
        assert_same(resumed, train(*first))
        assert {entry["step"].item() for entry in resumed.values()} == {4}


def clipping_and_masters_on_dtensors():
    results = []
    for sharded in (False, True):
        torch.manual_seed(0)
        model, recorder = small_model(torch.bfloat16), Recorder("on_log_metrics")
        if sharded:  # One layer alone, so that plain tensors and DTensors mix.
            fully_shard(model[0], mesh=init_device_mesh("cpu", (2,)))
        stack = [callbacks.GradClipCallback(0.01), callbacks.LowPrecisionCallback(), recorder]
        before = job.whole(model[0].weight)
        Trainer(stack, max_iter=1).fit(
            model, MastersOnlySGD(model.parameters()), batches(), step=mse
        )
        assert not torch.equal(job.whole(model[0].weight), before)
        results.append(
            [job.whole(model[0].weight), recorder.calls[0].arguments["metrics"]["optim/grad_norm"]]
        )
    torch.testing.assert_close(*results, rtol=2**-7, atol=0)  # One step of bf16.


def the_norm_of_offloaded_shards_is_reduced_on_the_meshs_device():
    """As NCCL demands. The mesh only claims to be of meta devices, so nothing is reduced."""
    mesh = init_device_mesh("cpu", (2,))
    parameter = nn.Parameter(distribute_tensor(torch.ones(4), mesh, [Shard(0)]))
    parameter.grad, model, devices = parameter.detach().clone(), nn.ParameterList([parameter]), []

    def all_reduce(tensor, *arguments):
        devices.append(tensor.device.type)
        raise InterruptedError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(mesh), "device_type", "meta", raising=False)
        patch.setattr(dist, "all_reduce", all_reduce)
        for callback in (callbacks.GradClipCallback(1), callbacks.NormMonitorCallback()):
            with pytest.raises(InterruptedError):
                callback.on_before_optimizer_step(model, FusedAdamW([parameter]), None, None, 9)
    assert devices == ["meta", "meta"]


def snapshots_from_shards():
    snapshots = callbacks.EMASnapshotCallback(FOLDER / "snapshots", 4)
    job.train(None, snapshots, parallel="fsdp")
    tracked = job.whole(dict(snapshots.ema.model_state_dict(1)))
    dist.barrier()
    if RANK == 0:  # Buffers differ between the ranks.
        torch.testing.assert_close(reconstruct_ema(FOLDER / "snapshots", 0.1), tracked)


def embedded_state_loads_on_every_rank():
    mesh = init_device_mesh("cpu", (2,))
    saved, other = (EMA(fully_shard(small_model(), mesh=mesh)) for _ in range(2))
    state = _storage.embeddable(saved.state_dict(), Run())
    assert state["averages"]["0"]["0.weight"].is_meta == bool(RANK)
    other.load_state_dict(_storage.shared_from_rank_0(state, Run()))
    assert_same(job.whole(other.state_dict()), job.whole(saved.state_dict()))


def byol_on_shards():
    mesh = init_device_mesh("cpu", (2,))
    for dtype in (torch.float32, torch.bfloat16):
        byol.check(FOLDER / f"byol-{dtype}", dtype, lambda model: fully_shard(model, mesh=mesh))
    with pytest.raises(TypeError, match="pass it as into="):
        EMA(fully_shard(small_model(), mesh=mesh)).module()
