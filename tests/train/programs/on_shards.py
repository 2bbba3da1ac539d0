"""The cases of on_ranks.py that are about sharded weights, averages and optimizers."""

import copy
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
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

from corehooks import (
    EMA,
    CombinedOptimizer,
    FunctionCallback,
    FusedAdamW,
    MasterWeightOptimizer,
    Run,
    Trainer,
    callbacks,
    ops,
    reconstruct_ema,
)
from corehooks._torch.module_utils import reshard
from corehooks._torch.tensors import local
from corehooks.bridges import _storage
from corehooks.ops import _plain
from corehooks.testing import Recorder
from tests import byol
from tests.helpers import MastersOnlySGD, assert_same, backward, batches, mse, small_model
from tests.train.programs import job

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.names.append(str(function))
        return function(*args, **(kwargs or {}))


def _refuses_the_shards_of_rank_0(ema):
    if RANK == 0:
        torch.save(ema.state_dict(), FOLDER / "rank-0.pt")
    dist.barrier()
    if RANK == 1:
        with pytest.raises(ValueError, match="another rank's shard"):
            ema.load_state_dict(torch.load(FOLDER / "rank-0.pt", weights_only=False))
    dist.barrier()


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
    _refuses_the_shards_of_rank_0(ema)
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


def combined_optimizer_equals_one_process_in_float64():
    def parts(model, adamw):
        matrices, vectors = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
        return [torch.optim.SGD(matrices, 0.02, 0.9), adamw(vectors, 0.01)]

    data = batches(8)
    data[3][1][0] = torch.nan  # Rank 1's second batch.
    for parallel in ("ddp", "fsdp"):
        torch.manual_seed(0)
        twin = copy.deepcopy(model := small_model()).double()
        if parallel == "ddp":
            model = nn.parallel.DistributedDataParallel(model)
        else:
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        ours = CombinedOptimizer(parts(model, FusedAdamW), max_grad_norm=0.3, skip_spikes=6)
        averaging, theirs = (
            callbacks.EMACallback(0.5, apply_at_end=False),
            parts(twin, torch.optim.AdamW),
        )
        Trainer([averaging], max_iter=4).fit(model, ours, data[RANK::2], step=mse)
        average = copy.deepcopy(twin.state_dict())
        for step in (0, 2, 3):
            twin.zero_grad()
            for x, y in data[2 * step : 2 * step + 2]:
                ((twin(x.double()) - y).square().mean() / 2).backward()
            norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.3)
            for each in theirs:
                each.step()
            average = {name: t.lerp(average[name], 0.5) for name, t in twin.state_dict().items()}
        found = [list(model.parameters()), dict(averaging.ema.model_state_dict()), ours.grad_norm]
        torch.testing.assert_close(
            job.whole(found),
            [list(twin.parameters()), average, norm],
            check_dtype=False,
            rtol=1e-5,
            atol=1e-6,
        )
        assert (ours.skipped_steps.item(), averaging.ema.num_updates) == (1, 3)


def muon_and_stochastic_adamw_resume_exactly_on_shards():
    def run(name, max_iter):
        torch.manual_seed(0)
        model = fully_shard(small_model(torch.bfloat16), mesh=init_device_mesh("cpu", (2,)))
        first, *others = model.parameters()
        muon = MasterWeightOptimizer([first], torch.optim.Muon)
        adamw = FusedAdamW(others, 0.01, moment_dtype=torch.bfloat16, master_weights=False)
        optimizer = CombinedOptimizer([muon, adamw], max_grad_norm=0.3, skip_spikes=6)
        averaging = callbacks.EMACallback(0.5, apply_at_end=False)
        trainer = Trainer([averaging], max_iter=max_iter, checkpoint_dir=FOLDER / name)
        trainer.fit(model, optimizer, batches(dtype=torch.bfloat16)[RANK::2], step=mse)
        return job.whole([model.state_dict(), optimizer.state_dict(), averaging.state_dict()])

    run("combined, broken", 2)
    assert_same(run("combined, broken", 5), run("combined", 5))


def shards_get_other_random_bits_and_replicas_the_same():
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2))
    layouts = [[Shard(0), Replicate()], [Replicate(), Replicate()], None]
    ones = torch.ones(8192, dtype=torch.bfloat16)
    tensors = [
        distribute_tensor(ones.clone(), mesh, how) if how else ones.clone() for how in layouts
    ]
    parameters = list(map(nn.Parameter, tensors))
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    # Half of the last place, so each element is a toss of a coin.
    FusedAdamW(parameters, 2**-9, weight_decay=0, master_weights=False).step()
    for parameter, how in zip(parameters, layouts, strict=True):
        own = local(parameter).detach().float()
        dist.all_gather(everyones := [own.clone() for _ in range(dist.get_world_size())], own)
        for rank, other in enumerate(everyones):
            is_replica = how != layouts[0] or rank // mesh.shape[1] == RANK // mesh.shape[1]
            expected = 1 if is_replica else pytest.approx(0.5, abs=0.04)
            assert (own == other).double().mean().item() == expected


def a_warm_up_from_0_runs_although_one_rank_has_read_the_state():
    model = fully_shard(small_model(), mesh=init_device_mesh("cpu", (2,)))
    optimizer = FusedAdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 100)
    if RANK == 0:
        optimizer.state_dict()
    Trainer(max_iter=2).fit(model, optimizer, batches(), step=mse, scheduler=scheduler)
    assert {entry["step"].item() for entry in optimizer.state.values()} == {2}


def one_ranks_word_skips_the_step_for_all():
    for kind in (FusedAdamW, torch.optim.AdamW):
        model = fully_shard(small_model(), mesh=init_device_mesh("cpu", (2,)))
        optimizer, averaging = (
            kind(model.parameters()),
            callbacks.EMACallback(0.5, apply_at_end=False),
        )
        skip = FunctionCallback(on_check_step=lambda step, iteration: step.skip(iteration == RANK))
        Trainer([averaging, skip], max_iter=5).fit(model, optimizer, batches(), step=mse)
        assert {entry["step"].item() for entry in optimizer.state.values()} == {3}
        assert averaging.ema.num_updates == 3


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


def a_norm_of_a_part_of_the_gradients_is_refused():
    model = small_model()
    zero = ZeroRedundancyOptimizer(model.parameters(), FusedAdamW, max_grad_norm=1.0)
    backward(model)
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer shows FusedAdamW only a part"):
        zero.step()
    zero = ZeroRedundancyOptimizer(model.parameters(), FusedAdamW, moment_dtype=torch.bfloat16)
    zero.step()
    assert {entry["exp_avg"].dtype for entry in zero.optim.state.values()} == {torch.bfloat16}

    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))  # Only the middle is sharded.
    model[1] = FullyShardedDataParallel(model[1], device_id=torch.device("cpu"))
    model(torch.ones(4)).sum().backward()
    with pytest.raises(ValueError, match="FSDP1"):
        FusedAdamW(model.parameters(), max_grad_norm=1.0).step()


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
