"""Cases that run under torchrun. Starting ranks is slow, so one start runs several by name."""

import datetime
import gc
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard

from corehooks import (
    EMA,
    CallbackGroup,
    CheckpointError,
    FunctionCallback,
    Run,
    Trainer,
    callbacks,
    read_weights,
    reconstruct_ema,
)
from corehooks._checkpoint import staging
from corehooks._torch import collectives
from corehooks._torch.tensors import local
from corehooks.testing import Recorder
from tests.helpers import assert_same, batches, mse, sgd, small_model
from tests.train.programs import combinations, job, on_shards
from tests.train.programs.on_shards import FOLDER, RANK


def resumes():
    for name, options in {
        "ddp": {"parallel": "ddp"},
        "fsdp": {"parallel": "fsdp", "async_save": True, "save_iter": 2},
        "masters": {"parallel": "fsdp", "masters": True},
        "fused-ddp": {"parallel": "ddp", "masters": "fused"},
        "fused-fsdp": {"parallel": "fsdp", "masters": "fused"},
    }.items():
        unbroken = job.train(FOLDER / name, **options)
        # Rank 1 alone asks, and both stop.
        stopped = job.train(FOLDER / f"{name}-broken", job.stop_at(5 if RANK else -1), **options)
        assert stopped["iteration"] == 5
        assert_same(job.train(FOLDER / f"{name}-broken", seed=1, **options), unbroken)
        if RANK == 0:
            torch.save(unbroken, FOLDER / f"{name}.pt")


def loads_what_two_ranks_saved():
    for saved, parallel in (("fsdp", "fsdp"), ("fsdp", "ddp"), ("ddp", "fsdp")):
        loaded = job.train(FOLDER / saved, parallel=parallel, seed=5)
        expected = torch.load(FOLDER / f"{saved}.pt")
        for state in (loaded, expected):  # These two differ by rank.
            for tensors in state["ema"]["ema"]["averages"].values():
                for name in ("mean", "var") if RANK else ():
                    del tensors[f"body.1.running_{name}"]
        assert_same([loaded["ema"], loaded["optimizer"]], [expected["ema"], expected["optimizer"]])


def goes_on_by_samples():
    """Two ranks take 26 samples. Then three pass over 24 of those, and so stay in step."""

    def fit(steps, size, seed=0):
        def step(model, batch):
            seen.extend(int(each) for each in batch)
            return model(batch).mean()

        seen, data = [], torch.arange(60.0)[:, None]
        sampler = torch.utils.data.DistributedSampler(data, seed=seed)
        loader = torch.utils.data.DataLoader(data, size, sampler=sampler)
        trainer = Trainer(max_iter=steps, checkpoint_dir=FOLDER / "samples")
        trainer.fit(nn.Linear(1, 1), sgd, loader, step=step)
        return [sample for each in collectives.gather(trainer.run, seen) for sample in each]

    order = torch.randperm(60, generator=torch.Generator().manual_seed(0)).tolist()
    if dist.get_world_size() == 2:
        assert sorted(fit(1, 13)) == sorted(order[:26])
        return
    with pytest.raises(CheckpointError, match="another order"):
        fit(2, 4, seed=1)
    assert sorted(fit(2, 4) + fit(4, 4)) == sorted(order[24:])


def micro_batches_add_up_in_fp32():
    data = torch.randint(1, 200, (256, 2, 4), generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = data.double().mean((0, 1))
    shard = partial(fully_shard, mesh=init_device_mesh("cpu", (2,)))
    for wrap, dtype in (
        (nn.parallel.DistributedDataParallel, torch.bfloat16),
        (shard, torch.bfloat16),
        (partial(shard, mp_policy=MixedPrecisionPolicy(torch.bfloat16)), torch.float32),
    ):
        model, seen = nn.Linear(4, 2, bias=False, dtype=dtype), []
        look = FunctionCallback(on_before_optimizer_step=lambda m, s=seen: s.append(m.weight.grad))
        Trainer([look], max_iter=2, grad_accum_iter=256).fit(
            wrap(model), sgd, data[:, RANK], step=lambda m, x: m(x).float().sum()
        )
        for gradient in seen:
            torch.testing.assert_close(local(gradient)[0].double(), expected, rtol=0.008, atol=0)


def syncs_once_a_window_and_tells_the_sampler():
    model, calls = nn.parallel.DistributedDataParallel(small_model()), []
    model.register_comm_hook(
        None, lambda state, bucket: calls.append(1) or allreduce_hook(state, bucket)
    )
    data = batches(4)
    sampler = torch.utils.data.DistributedSampler(data)
    loader = torch.utils.data.DataLoader(data, None, sampler=sampler)
    compiled = torch.compile(model, backend="eager")
    Trainer(max_iter=2, grad_accum_iter=3).fit(compiled, sgd, loader, step=mse)
    assert (len(calls), sampler.epoch) == (2, 2)
    sharded = fully_shard(small_model(), mesh=init_device_mesh("cpu", (2,)))
    reduced = FunctionCallback(
        on_after_backward=lambda m: calls.append(
            next(m.parameters()).grad is not None and job.is_dtensor(next(m.parameters()))
        )
    )
    Trainer([reduced], max_iter=1, grad_accum_iter=3).fit(sharded, sgd, loader, step=mse)
    assert calls[2:] == [False, False, True]


def metrics_equal_one_process_in_float64():
    generator = torch.Generator().manual_seed(0)
    sizes = [[1, 5, 2, 7], [3, 3, 9, 1]]
    losses = [[torch.rand(size, generator=generator) for size in each] for each in sizes]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1)))
    recorder = Recorder("on_log_metrics")
    lonely = FunctionCallback(
        on_after_forward=lambda run: RANK and run.record("lonely", torch.ones(()))
    )
    loggers = [callbacks.JSONLLoggerCallback(FOLDER / "m.jsonl"), callbacks.ProgressBarCallback()]
    Trainer([recorder, lonely, *loggers], max_iter=2, grad_accum_iter=2, logging_iter=2).fit(
        model,
        sgd,
        losses[RANK],
        step=lambda model, batch: model(torch.ones(2, 1)).sum() * 0 + batch.double().mean(),
        val_loader=losses[RANK] * RANK,  # Rank 0 has no batch at all.
    )
    training, validation = (call["metrics"] for call in recorder.arguments_of("on_log_metrics"))
    exact = [
        torch.cat(parts).double().mean().item() for parts in (losses[0] + losses[1], losses[1])
    ]
    assert [training["train/loss"], validation["val/loss"]] == pytest.approx(
        exact, rel=1e-15, abs=0
    )
    assert training["lonely"] == 1
    dist.barrier()
    assert len((FOLDER / "m.jsonl").read_text().splitlines()) == 2

    own = [dist.new_group([rank]) for rank in range(2)][RANK]
    with CallbackGroup([recorder], Run(process_group=own)) as group:
        group.run.record("rank", RANK)
        group.on_train_end(None)
    assert recorder.calls[-1].arguments["metrics"]["rank"] == RANK


def requests_and_hooks_reach_every_rank():
    def ask(run, iteration):
        if RANK and iteration == 2:
            run.request_checkpoint()
            run.block_ephemeral_checkpoints(ask)

    for max_iter in (5, 6):
        stack = [recorder := Recorder(), FunctionCallback(on_training_step_end=ask)]
        trainer = Trainer(
            stack, max_iter=max_iter, checkpoint_dir=FOLDER / "asked", ephemeral_save_iter=3
        )
        trainer.fit(small_model(), sgd, batches(), step=mse)
        saves = [call["iteration"] for call in recorder.arguments_of("on_save_checkpoint_success")]
        assert saves == ([2, 5] if max_iter == 5 else [6])
    assert len({hook for hook in recorder.hooks if "checkpoint" in hook}) == 7


def differences_that_would_hang_are_errors():
    for extra, message in ((Recorder(), "metric listeners"), (job.PerRank(), "stateful callbacks")):
        trainer = Trainer([extra] * RANK, max_iter=1, checkpoint_dir=FOLDER / "differing")
        with pytest.raises(RuntimeError, match=f"differ in their {message}"):
            trainer.fit(small_model(), sgd, batches(), step=mse)
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(CheckpointError, match="ZeroDivision"),
    ):
        if RANK:
            patch.setattr("corehooks._checkpoint.distcp_writer.RankWriter.write", lambda *_: 1 / 0)
        Trainer(max_iter=1, checkpoint_dir=FOLDER / "failing").fit(
            small_model(), sgd, batches(), step=mse
        )
    old = nn.Sequential(FullyShardedDataParallel(small_model(), device_id=torch.device("cpu")))
    for use in (EMA, lambda model: Trainer(max_iter=1).fit(model, sgd, batches(), step=mse)):
        with pytest.raises(TypeError, match=r"FSDP1.*fully_shard"):
            use(old)


def other_layers_on_each_rank():
    def train(name, folder, *snapshots):
        torch.manual_seed(RANK)
        stage = nn.Sequential()
        stage.add_module(name, nn.Linear(4, 1))
        stage[0].bias.requires_grad_(False)
        stack = [averaging := callbacks.EMACallback(), *snapshots]
        Trainer(stack, max_iter=8, checkpoint_dir=folder).fit(stage, sgd, batches(), step=mse)
        return dict(averaging.ema.model_state_dict())

    own = train(f"layer{RANK}", FOLDER / "stages", callbacks.EMASnapshotCallback(FOLDER / "of", 2))
    dist.barrier()
    for found in (read_weights(FOLDER / "stages", 0), reconstruct_ema(FOLDER / "of", 0.1)):
        assert len(found) == 4
        torch.testing.assert_close({name: found[name] for name in own}, own)
    train("layer", FOLDER / "clashing")
    with pytest.raises(CheckpointError, match="different values as layer"):
        read_weights(FOLDER / "clashing")
    with pytest.raises(ValueError, match="different values under one name"):
        train("layer", None, callbacks.EMASnapshotCallback(FOLDER / "clashing", 2))


def frozen_shards_are_left_out_and_checked_on_any_sharding():
    def fit(wrap, steps, seed=0):
        torch.manual_seed(seed)
        (model := small_model())[0].requires_grad_(False)
        trainer = Trainer(max_iter=steps, checkpoint_dir=FOLDER / "frozen", save_frozen=False)
        trainer.fit(wrap(model), sgd, batches(), step=mse)
        return model

    shard = partial(fully_shard, mesh=init_device_mesh("cpu", (2,)))
    fit(shard, 1)
    with pytest.raises(CheckpointError, match="other values"):
        fit(shard, 2, seed=1)
    model = fit(nn.parallel.DistributedDataParallel, 2)
    with pytest.warns(UserWarning, match="only what was trained"):
        weights = read_weights(FOLDER / "frozen")
    assert_same(weights, dict(model[2:].state_dict()))


def a_nan_or_damage_on_one_rank_reaches_all():
    def poison(model, iteration):
        if RANK and iteration == 3:
            local(model[0].weight.detach()).fill_(torch.nan)

    def train():
        model = fully_shard(small_model(), mesh=init_device_mesh("cpu", (2,)))
        stack = [FunctionCallback(on_training_step_end=poison)]
        trainer = Trainer(stack, max_iter=3, checkpoint_dir=folder, save_iter=1, keep_last=1)
        trainer.fit(model, sgd, batches(), step=mse)

    folder = FOLDER / "nan"
    with pytest.raises(FloatingPointError, match=r"model/0\.weight"):
        train()
    assert sorted(path.name[-1] for path in folder.glob("step-*")) == ["2"]
    if RANK:
        (shard,) = folder.glob("step-00000002/*/__1_0.distcp")
        shard.write_bytes(shard.read_bytes()[::-1])
    dist.barrier()
    with pytest.raises(CheckpointError, match="checksum of __1_0"):
        train()


def the_monitors():
    def train(shard):
        torch.manual_seed(0)
        model, collections = shard(job.Net().eval()), []
        stack = [
            callbacks.NormMonitorCallback(),
            callbacks.SpeedMonitorCallback(tokens=lambda batch: 10 * (1 + RANK)),
            callbacks.GarbageCollectorCallback(2),
            callbacks.TensorBoardCallback(FOLDER / "board"),
            best := callbacks.BestCheckpointCallback(),
            recorder := Recorder("on_log_metrics"),
        ]
        folder = FOLDER / f"best-{job.is_dtensor(model.head.weight)}"
        trainer = Trainer(
            stack, max_iter=4, logging_iter=2, validation_iter=1, checkpoint_dir=folder
        )

        def step(model, batch):
            collections.append(gc.isenabled())
            return mse(model, batch)

        def score(model, batch):  # Rank 0 alone would choose step 1.
            return torch.tensor([[1.0, 2, 3, 4], [9, 9, 0, 9]])[RANK, trainer.run.iteration - 1]

        model.body[2].p = 0
        trainer.fit(model, sgd, batches(), step=step, val_loader=batches(1), val_step=score)
        assert (best.iteration, Path(best.path).is_dir(), any(collections)) == (3, True, False)
        rows = (call["metrics"] for call in recorder.arguments_of("on_log_metrics"))
        return next(row for row in rows if "speed/samples_per_second" in row)

    plain, sharded = train(lambda model: model), train(lambda model: job.wrap(model, "fsdp"))
    norms = [{name: v for name, v in row.items() if "_norm/" in name} for row in (plain, sharded)]
    assert len(norms[0]) == 10
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)
    per_sample = sharded["speed/tokens_per_second"] / sharded["speed/samples_per_second"]
    assert 10 / 4 < per_sample < 20 / 4
    dist.barrier()
    assert len(list((FOLDER / "board").glob("*.corehooks"))) == 2  # One writer for each run.


def our_collectives_obey_the_users_timeout():
    run = Run(process_group=dist.new_group(timeout=datetime.timedelta(seconds=3)))
    dist.barrier()
    run.poll()
    if RANK == 0:
        with pytest.raises(RuntimeError, match=r"3000ms.*all ranks fire this hook"):
            run.poll()


def a_run_on_some_ranks_leaves_later_groups_working():
    limit = datetime.timedelta(seconds=20)
    pairs = [dist.new_group(ranks, limit) for ranks in ([0, 1], [1, 2])]
    for index, pair in enumerate(pairs):
        if RANK in (index, index + 1):  # Rank 1 makes more side groups than the others.
            folder = FOLDER / f"pair-{index}"
            trainer = Trainer(max_iter=1, process_group=pair, checkpoint_dir=folder)
            trainer.fit(small_model(), sgd, batches(), step=mse)
    dist.barrier(dist.new_group(timeout=limit))


def one_rank_raises():
    def fail(iteration):
        if RANK and iteration == 3:
            raise ValueError("planned")

    job.train(
        FOLDER / "raising",
        FunctionCallback(on_before_backward=fail),
        parallel="ddp",
        save_iter=1,
        async_save=True,
    )


def any_combination_resumes_bit_for_bit():
    for seed in range(24):
        combinations.check(seed, FOLDER / f"combination-{seed}", ranks=2)


def sharded_stages_keep_their_own_moments():
    def train(folder, steps):
        torch.manual_seed(RANK)
        (stage := nn.Sequential()).add_module(f"layer{RANK}", nn.Linear(4, 1))
        fully_shard(stage, mesh=mesh)
        optimizer = torch.optim.AdamW(stage.parameters())
        Trainer(max_iter=steps, checkpoint_dir=folder).fit(stage, optimizer, batches(), step=mse)
        return combinations.shards([dict(stage.state_dict()), optimizer.state_dict()["state"]])

    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("stage", "shard"))["shard"]
    train(FOLDER / "sharded-stages", 2)
    assert_same(train(FOLDER / "sharded-stages", 5), train(None, 5))
    # As earlier releases saved.
    with mock.patch.object(staging, "_key_suffix_of", return_value=""):
        train(FOLDER / "lost", 2)
    with pytest.raises(
        CheckpointError, match=r"lost optimizer state.*layer0\.weight and of layer1"
    ):
        train(FOLDER / "lost", 5)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for case in sys.argv[2:]:
        (vars(on_shards) | globals())[case]()
        dist.barrier()
        if RANK == 0:
            print("passed", case, flush=True)
    dist.destroy_process_group()
