import json
import os
import pickle
import resource
import signal
import threading
import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    WeightedRandomSampler,
)
from torchdata.stateful_dataloader import StatefulDataLoader

from corehooks import CheckpointError, FunctionCallback, Trainer
from corehooks._checkpoint import folders
from corehooks._checkpoint.reader import open_checkpoint
from corehooks._storage.local import LocalPath
from corehooks.callbacks import EMACallback
from corehooks.testing import Recorder
from tests.helpers import assert_same, batches, cloned, mse, sgd, small_model
from tests.train.programs import job
from tests.train.short_runs import file_of, fit, saved


def own_generator(*arguments, **options):
    return DataLoader(*arguments, generator=torch.Generator().manual_seed(3), **options)


@pytest.mark.parametrize("stops", [(5, 9), (7,)], ids=["mid-epoch", "at the end of an epoch"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"async_save": True, "save_iter": 1, "masters": True},
        {"loader": own_generator},
        {"loader": StatefulDataLoader},
        {"loader": partial(DataLoader, num_workers=1, persistent_workers=True)},
    ],
    ids=["plain", "async, masters", "generator", "stateful", "workers"],
)
def test_a_resumed_run_ends_bit_for_bit_where_an_unbroken_one_does(tmp_path, options, stops):
    noise = partial(
        FunctionCallback, on_train_start=lambda: torch.rand(1), on_epoch_start=lambda: torch.rand(1)
    )
    unbroken = job.train(tmp_path / "a", noise(), max_iter=16, **options)
    for seed, stop in enumerate((*stops, 16)):
        resumed = job.train(
            tmp_path / "b", noise(), job.stop_at(stop), max_iter=16, seed=seed, **options
        )
        assert resumed["iteration"] == stop
    assert_same(resumed, unbroken)


def test_a_generator_that_others_draw_from_too(tmp_path):
    def run(name, max_iter):
        torch.manual_seed(0)
        model, shared = small_model(), torch.Generator().manual_seed(0)
        training, validation = (
            DataLoader(batches(), None, True, generator=shared) for _ in range(2)
        )
        trainer = Trainer(max_iter=max_iter, validation_iter=2, checkpoint_dir=tmp_path / name)
        trainer.fit(model, sgd, training, step=mse, val_loader=validation)
        return model.state_dict()

    run("b", 5)
    assert_same(run("b", 14), run("a", 14))


def test_the_hooks_of_a_save_and_a_load(tmp_path):
    extras = {"mine": {1: torch.ones(2, dtype=torch.bfloat16), "empty": {}, "pair": (None, "1e3")}}
    adding = FunctionCallback(on_save_checkpoint=lambda state_dict: state_dict.update(extras))
    trainer = fit(tmp_path, first := Recorder(), adding)
    saving = [f"on_save_checkpoint{end}" for end in ("_start", "", "_end", "_success")]
    assert [h for h in first.hooks if "metrics" not in h][-8:-3] == [
        "on_training_step_end",
        *saving,
    ]
    assert trainer.run.last_checkpoint == str(tmp_path / "step-00000004")
    again = fit(tmp_path, second := Recorder())
    loading = [f"on_load_checkpoint{end}" for end in ("_start", "", "_end")]
    assert second.hooks[3:] == [*loading, "on_train_start", "on_train_end", "on_app_end"]
    assert_same(second.arguments_of("on_load_checkpoint")[0]["state_dict"], extras)
    assert (again.run.iteration, again.run.last_checkpoint) == (4, trainer.run.last_checkpoint)
    assert torch.load(file_of(tmp_path, "rank-0.pt"), weights_only=True)["keys"]


def test_an_async_save_reports_later_from_the_training_thread_and_holds_its_own_step(
    tmp_path, monkeypatch
):
    release, reports, model, weights = threading.Event(), [], small_model(), {}
    write = folders.mark

    def held_up(*arguments):
        release.wait()
        return write(*arguments)

    def step_end(iteration):
        weights[iteration] = cloned(model.state_dict())
        if iteration == 3:
            time.sleep(0.05)
            release.set()

    def success(run, iteration, elapsed_time):
        reports.append((iteration, run.iteration, threading.current_thread(), elapsed_time))

    monkeypatch.setattr(folders, "mark", held_up)
    watcher = FunctionCallback(on_training_step_end=step_end, on_save_checkpoint_success=success)
    fit(tmp_path, watcher, model=model, save_iter=2, async_save=True)
    assert [(report[0], report[2]) for report in reports] == [
        (n, threading.current_thread()) for n in (2, 4)
    ]
    assert reports[0][1] > 2
    assert reports[0][3] >= 0.05
    os.rename(tmp_path / "step-00000004", tmp_path / "away")
    fit(tmp_path, model=model, max_iter=2)
    assert_same(dict(model.state_dict()), weights[2])


def test_what_is_kept(tmp_path):
    listings = {}

    def step_end(run, iteration):
        listings[iteration - 1] = saved(tmp_path)
        if iteration == 6:
            run.block_ephemeral_checkpoints(listings)
        if iteration == 8:
            run.unblock_ephemeral_checkpoints(listings)
        if iteration == 9:
            run.request_checkpoint()

    settings = {"save_iter": 4, "keep_last": 2, "ephemeral_save_iter": 1}
    fit(tmp_path, FunctionCallback(on_training_step_end=step_end), max_iter=11, **settings)
    assert ["+".join(listings[n]) for n in range(1, 11)] == [
        *["1", "2", "3", "4", "4+5", "4+5", "4+5", "4+8", "8+9", "8+9+10"]
    ]
    assert saved(tmp_path) == ["9", "11"]
    with pytest.warns(UserWarning, match="no checkpoint_dir"):
        fit(None, FunctionCallback(on_train_start=lambda run: run.request_checkpoint()))


def test_only_what_we_wrote_is_ever_deleted(tmp_path):
    fit(tmp_path, save_iter=2)
    theirs = [
        tmp_path / name / "notes.txt"
        for name in ("step-00000001", "step-00000002", "best", ".partial")
    ]
    for path in theirs:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    fit(tmp_path, max_iter=5, keep_last=1)
    assert saved(tmp_path) == [".partial", "best", "1", "2", "5"]
    assert all(path.exists() for path in theirs)


@pytest.mark.parametrize("async_save", [False, True])
@pytest.mark.parametrize("room", [0, 60_000])
def test_a_full_disk_raises_and_loses_nothing(tmp_path, async_save, room):
    def model():
        return nn.Sequential(nn.Linear(4, 9999), nn.Linear(9999, 1))

    fit(tmp_path, model=model(), max_iter=1)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(
        resource.RLIMIT_FSIZE, (room, limits[1])
    )  # Writes then fail as on a full disk.
    try:
        with pytest.raises(CheckpointError, match="older checkpoints are untouched"):
            fit(tmp_path, recorder := Recorder(), model=model(), keep_last=1, async_save=async_save)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert "on_save_checkpoint_success" not in recorder.hooks
    assert recorder.hooks[-2:] == ["on_error", "on_app_end"]
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
    assert fit(tmp_path, model=model()).run.iteration == 4


@pytest.mark.parametrize("name", ["corehooks.json", "rank-0.pt", ".metadata", "__0_0.distcp"])
@pytest.mark.parametrize("harm", ["truncated", "missing", "zeroed"])
def test_a_damaged_newest_checkpoint_is_reported(tmp_path, name, harm):
    fit(tmp_path, save_iter=2)
    path = file_of(tmp_path / "step-00000004", name)
    content = path.read_bytes()
    path.unlink()
    if harm != "missing":
        path.write_bytes(
            content[: len(content) // 2] if harm == "truncated" else bytes(len(content))
        )
    with pytest.raises(CheckpointError, match=r"(?s)00004 is damaged.*resume from step-00000002"):
        fit(tmp_path, max_iter=9, keep_last=1)
    assert saved(tmp_path) == ["2", "4"]


def test_a_checkpoint_that_does_not_fit(tmp_path):
    fit(tmp_path)
    other = nn.Sequential(nn.Linear(4, 9), nn.Linear(9, 1))
    before = cloned(other.state_dict())
    with pytest.raises(CheckpointError, match=r"(?s)checkpoint: 1.w.*model: 2.w.*saved \(8, 4\)"):
        fit(tmp_path, model=other)
    assert_same(dict(other.state_dict()), before)
    with pytest.raises(CheckpointError, match="another order"):
        fit(tmp_path, optimizer=lambda model: torch.optim.SGD(list(model.parameters())[::-1]))
    with pytest.raises(CheckpointError, match="folder above it"):
        fit(tmp_path / "step-00000004")
    manifest = tmp_path / "step-00000004/corehooks.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format": 2, "new": 1}))
    with pytest.raises(CheckpointError, match=r"has format 2.*Upgrade"):
        fit(tmp_path)


def test_callbacks_that_are_gone_or_new_are_named_and_wrappers_do_not_matter(tmp_path):
    fit(tmp_path, job.PerRank(), model=(model := small_model()))
    other = small_model()
    other[0] = torch.compile(other[0], backend="eager")
    with pytest.raises(ValueError, match="'PerRank' would be lost, and 'EMACallback' has none"):
        fit(tmp_path, EMACallback(), model=other)
    with pytest.warns(UserWarning, match="'PerRank'"):
        fit(tmp_path, model=other)
    assert_same(list(other.parameters()), list(model.parameters()))


def test_the_metadata_pickles_only_torchs_classes(tmp_path):
    """A Path from Python 3.13 does not unpickle on 3.12, nor one from Linux on Windows."""
    packages = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            packages.add(module.partition(".")[0])
            return super().find_class(module, name)

    fit(tmp_path, EMACallback())
    with file_of(tmp_path, ".metadata").open("rb") as file:
        Watching(file).load()
    assert packages == {"torch"}


def test_a_run_whose_callback_freezes_layers_resumes(tmp_path):
    def freeze(model, iteration):
        model[0].requires_grad_(iteration >= 6)

    def run(name, max_iter):
        torch.manual_seed(0)
        freezing = FunctionCallback(on_train_start=freeze, on_training_step_end=freeze)
        fit(tmp_path / name, freezing, averaging := EMACallback(0.9, 1, 2), max_iter=max_iter)
        return averaging.state_dict()

    run("b", 4)
    assert_same(run("b", 9), run("a", 9))


def batched(sampler):
    return DataLoader(torch.arange(8), None, sampler=BatchSampler(sampler, 2, False))


LOADERS = {
    "weighted": lambda data: StatefulDataLoader(data, 2, sampler=WeightedRandomSampler([1] * 8, 8)),
    "random": lambda data: StatefulDataLoader(data, 2, sampler=RandomSampler(data)),
    "batches": lambda data: StatefulDataLoader(
        data, batch_sampler=BatchSampler(RandomSampler(data), 2, False)
    ),
    "workers": lambda data: StatefulDataLoader(
        data, 2, sampler=RandomSampler(data), num_workers=1, persistent_workers=True
    ),
    "nested": lambda data: batched(DistributedSampler(data, 1, 0)),
    "nested generator": lambda data: batched(RandomSampler(data, generator=torch.Generator())),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_torchs_samplers_shuffle_each_epoch_and_resume_in_order(tmp_path, kind):
    def batches_seen(name, *stops):
        def step(model, batch):
            seen.append(batch.tolist())
            return nn.functional.dropout(model.weight).sum()

        seen = []
        for stop in stops:
            torch.manual_seed(0)
            trainer = Trainer(max_iter=stop, checkpoint_dir=tmp_path / name)
            trainer.fit(nn.Linear(1, 1), sgd, LOADERS[kind](torch.arange(8)), step=step)
        return seen

    unbroken = batches_seen("a", 12)
    assert unbroken[:4] != unbroken[4:8]
    assert batches_seen("b", 6, 12) == unbroken


def test_torch_itself_reads_the_tensors(tmp_path):
    import torch.distributed.checkpoint as dcp

    fit(tmp_path, model=(model := small_model()))
    state = {"model/0.weight": torch.empty(8, 4)}
    dcp.load(state, checkpoint_id=file_of(tmp_path, ".metadata").parent, no_dist=True)
    assert_same(state["model/0.weight"], model[0].weight.detach())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_rank_of_a_larger_job_reads_and_checks_only_its_rows(
    tmp_path, monkeypatch, dtype, transposed
):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, empty
    from torch.testing._internal.distributed.fake_pg import FakeStore

    table, model = torch.randn(1001, 1001).to(dtype), small_model()
    model.register_buffer("table", table := table.T if transposed else table)
    fit(tmp_path, model=model, max_iter=1)
    sizes, read = [], LocalPath.read_into

    def counting(path, start, buffers):
        sizes.append(sum(map(len, buffers)))
        return read(path, start, buffers)

    def part_of(rank, dim):
        torch.distributed.init_process_group("fake", rank=rank, world_size=3, store=FakeStore())
        try:
            layout = {"device_mesh": init_device_mesh("cpu", (3,)), "placements": [Shard(dim)]}
            sharded = empty(table.shape, dtype=dtype, **layout)
            open_checkpoint(LocalPath(tmp_path, "step-00000001")).fill({"model/table": sharded})
            return sharded.to_local()
        finally:
            torch.distributed.destroy_process_group()

    monkeypatch.setattr(LocalPath, "read_into", counting)
    for dim in (1, 0):
        for rank in range(3):
            assert_same(part_of(rank, dim), table.chunk(3, dim)[rank])
    assert max(sizes[3:]) < table.nbytes / 3 + 2 * 2**16
    content = bytearray((path := file_of(tmp_path, "*.distcp")).read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    with pytest.raises(CheckpointError, match="checksum of __0_0"):
        part_of(1, 0)
