"""Checkpoints, snapshots and exports in an S3 server on loopback, through the real s3fs."""

import itertools
import os
import re
import signal
import socket
import subprocess
import sys
import traceback
import warnings
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pytest
import torch
from safetensors.torch import load, save_file
from torch import nn

from corehooks import CheckpointError, FunctionCallback, Trainer, read_weights, reconstruct_ema
from corehooks.callbacks import BestCheckpointCallback, EMASnapshotCallback
from corehooks.cli import main
from tests import s3
from tests.helpers import ROOT, assert_same, batches, environment, mse, python, sgd, small_model
from tests.test_formats import train_with_a_teacher
from tests.train.programs import job

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("S3")]
_numbers = itertools.count()


@pytest.fixture(scope="module")
def _running():
    with s3.serving() as server:
        server.make_bucket("bucket")
        yield server


@pytest.fixture(autouse=True)
def server(_running, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    _running.log.clear()
    yield _running
    _running.fault = lambda request: None


@pytest.fixture
def store(server):
    return fsspec.filesystem("s3", use_listings_cache=False)


@pytest.fixture
def url():
    return f"s3://bucket/{next(_numbers)}/run"


def names_in(store, url):
    """Without the empty markers that a failed save leaves, until a later one sweeps them."""
    names = (path.rpartition("/")[2] for path in store.ls(url))
    return sorted(name for name in names if not name.startswith(".corehooks-"))


def files_in(store, url):
    return [path for path in store.find(url) if "/.corehooks-" not in path]


def fit(url, max_iter, *callbacks, model=None, step=mse, **settings):
    torch.manual_seed(0)
    model = model or small_model()
    trainer = Trainer(callbacks, max_iter=max_iter, checkpoint_dir=url, **settings)
    trainer.fit(model, torch.optim.AdamW, batches(), step=step)
    return dict(model.state_dict())


def never(model, batch):
    pytest.fail("It began to train.")


@pytest.mark.parametrize("async_save", [False, True])
def test_a_signalled_run_resumes_exactly_and_keeps_what_it_should(store, url, async_save):
    def disturb(run, iteration):
        if iteration == 2:
            run.pin_checkpoint()
        if iteration == 5:
            signal.raise_signal(signal.SIGTERM)

    url += "[1]"  # To fsspec's `rm`, that is a pattern.
    settings = {"save_iter": 4, "keep_last": 2, "async_save": async_save}
    with pytest.warns(UserWarning, match="SIGTERM"):
        job.train(url, FunctionCallback(on_training_step_end=disturb), terminated=True, **settings)
    unbroken = job.train(None)
    assert_same(job.train(url, seed=1, **settings), unbroken)
    assert names_in(store, url) == [f"step-{step:08d}" for step in (2, 8, 12)]
    assert_same(read_weights(url, 1), unbroken["exports"][1])
    assert os.listdir() == []


def test_the_best_checkpoints_path_can_be_read(url):
    model, best = small_model(), BestCheckpointCallback()
    trainer = Trainer([best], max_iter=2, checkpoint_dir=url)
    trainer.fit(model, sgd, batches(), step=mse, val_loader=batches())
    assert best.path == trainer.run.last_checkpoint == f"{url}/step-00000002"
    assert_same(read_weights(best.path), dict(model.state_dict()))


@pytest.mark.parametrize(
    ("fault", "for_good"), [("refuse", False), ("refuse", True), ("lose the answer", False)]
)
def test_a_failure_at_each_request_in_turn_loses_nothing(server, store, url, fault, for_good):
    """A store that fails for good is, to its files, a job that was killed."""
    expected = {steps: fit(None, steps) for steps in (1, 2)}
    fit(url, 1)
    first = {
        path.removeprefix(url[5:]): content
        for path, content in store.cat(url, recursive=True, on_error="omit").items()
    }

    def fail(request):
        seen.append(request)
        is_due = len(seen) == moment or (for_good and len(seen) > moment)
        return fault if is_due else None

    def copy():
        place = f"{url}-{next(_numbers)}"
        store.pipe({place + name: content for name, content in first.items()})
        return place

    seen, moment, place = [], 9999, copy()
    server.fault = fail
    fit(place, 2, keep_last=1)
    # At a request that changes nothing, the other kinds of failure show nothing new.
    moments = [
        number
        for number, request in enumerate(seen, 1)
        if request.method not in ("GET", "HEAD") or (fault, for_good) == ("refuse", False)
    ]
    assert len(moments) > 12
    for moment in moments:
        server.fault = lambda request: None
        seen, place, steps = [], copy(), []
        server.fault = fail
        watcher = FunctionCallback(
            on_train_start=lambda iteration, steps=steps: steps.append(iteration),
            on_save_checkpoint_success=lambda iteration, steps=steps: steps.append(iteration),
        )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "An old checkpoint could not be deleted")
                fit(place, 2, watcher, keep_last=1)
        except CheckpointError as error:
            assert "damaged" not in str(error)
        server.fault = lambda request: None
        assert steps in ([], [1], [1, 2]), seen[moment - 1]
        resumed = []
        watcher = FunctionCallback(
            on_train_start=lambda iteration, to=resumed: to.append(iteration)
        )
        weights = fit(place, 0, watcher)  # Which only loads.
        assert resumed[0] >= max(steps, default=1)
        assert_same(weights, expected[resumed[0]])
        fit(place, 3, keep_last=1)
        assert len(files_in(store, place)) == 4, seen[moment - 1]
        assert not [path for path in store.find(place) if "partial" in path]


def test_a_write_that_is_stored_but_answered_with_an_error_is_repeated(server, url):
    def once_each(request):
        is_new = request.method == "PUT" and request.path not in seen
        seen.add(request.path if is_new else None)
        return "stumble" if is_new and "step-" in request.path else None

    seen, server.fault = set(), once_each
    assert_same(fit(url, 1), read_weights(url))


@pytest.mark.parametrize("right", ["bucket", "list", "read", "write", "delete"])
def test_a_missing_bucket_or_right_is_an_error_before_the_first_step(server, store, url, right):
    fit(url, 1, EMASnapshotCallback(url + "-snapshots", 1))
    is_denied = {
        "bucket": lambda request: False,
        "list": lambda request: "list-type" in request.query,
        "read": lambda request: request.method in ("GET", "HEAD") and "list" not in request.query,
        "write": lambda request: request.method == "PUT",
        "delete": lambda request: request.method in ("DELETE", "POST"),
    }[right]
    server.fault = lambda request: "refuse" if is_denied(request) else None
    url = url.replace("bucket", "absent") if right == "bucket" else url
    message = "bucket does not exist" if right == "bucket" else "Denied|Forbidden"
    with pytest.raises(CheckpointError, match=message):
        fit(url, 2, step=never)
    with pytest.raises(OSError, match=message):
        fit(None, 2, EMASnapshotCallback(url + "-snapshots", 1), step=never)
    if right not in ("write", "delete"):
        message = "there is no s3://absent" if right == "bucket" else message
        with pytest.raises(CheckpointError, match=message):
            read_weights(url)
        with pytest.raises(OSError, match=message):
            reconstruct_ema(url + "-snapshots", 0.1)
    assert not store.exists("absent")


@pytest.mark.parametrize("address", ["s3://AKIA:hush/hush@bucket/run", "s3://absent/run?sig=hush"])
def test_no_message_shows_a_secret(address, capsys):
    for action in (
        lambda: fit(address, 1),
        lambda: fit(None, 1, EMASnapshotCallback(address, 1)),
        lambda: fit(Path(address), 1),
        lambda: read_weights(address),
        lambda: reconstruct_ema(address, 0.1),
    ):
        with pytest.raises((CheckpointError, OSError, ValueError)) as caught:
            action()
        assert "hush" not in "".join(traceback.format_exception(caught.value))
    assert main(["export", address, "out.pt"]) == 2
    assert main(["export", "run", address.replace("run", "out.pt")]) == 2
    assert "hush" not in capsys.readouterr().err


@pytest.mark.parametrize("moment", ["training", "__0_0.distcp", "corehooks.json"])
@pytest.mark.parametrize("newer_saves", [False, True])
def test_a_newer_job_takes_over_and_the_older_stops(server, store, url, moment, newer_saves):
    """The newer one runs while the older trains, or while a file of its save is on its way."""
    fit(url, 1)
    results = []

    def newer():
        server.fault = lambda request: None
        results.append(fit(url, 1 + newer_saves, step=lambda *given: -mse(*given), keep_last=1))

    stack = [FunctionCallback(on_before_forward=newer)] if moment == "training" else []
    server.fault = lambda request: (
        newer() if request.method == "PUT" and request.path.endswith(moment) else None
    )
    with pytest.raises(CheckpointError, match="Another job has taken over"):
        fit(url, 2, *stack, keep_last=1)
    is_committed = moment == "corehooks.json" and not newer_saves
    assert_same(read_weights(url), fit(None, 2) if is_committed else results[0])
    fit(url, 3, keep_last=1)
    assert len(store.find(url)) == 4


def test_requests_do_not_grow_with_the_tensors_or_the_checkpoints(server, url):
    def requests(action):
        server.log.clear()
        action()
        return len(server.log)

    def deep(layers):
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(layers)))

    counts = [
        [requests(lambda n=n: fit(f"{url}{n}", 1, model=deep(n))) for _ in ("save", "load")]
        for n in (2, 60)
    ]
    assert counts[0] == counts[1]
    for older in (10, 40):
        fit(f"{url}-{older}", older, save_iter=1)
    first_saves = [requests(lambda n=n: fit(f"{url}-{n}", n + 1)) for n in (10, 40)]
    assert first_saves[0] == first_saves[1]
    marks = []
    counting = FunctionCallback(on_save_checkpoint_success=lambda: marks.append(len(server.log)))
    fit(url, 6, counting, save_iter=1)
    assert len({after - before for before, after in itertools.pairwise(marks)}) == 1


def test_a_large_checkpoint_needs_no_upload_in_parts_and_its_export_reads_only_the_weights(
    server, store, url
):
    def model():
        return nn.Sequential(nn.Linear(4, 3000), nn.Linear(3000, 3000))

    server.fault = lambda request: "refuse" if request.path.endswith("__0_1.distcp") else None
    with pytest.raises(CheckpointError, match="Access Denied"):
        fit(url, 1, model=model())
    assert files_in(store, url) == []
    server.fault = lambda request: "refuse" if "upload" in request.query else None
    weights = fit(url, 1, model=model())
    server.log.clear()
    assert_same(read_weights(url), weights)
    assert sum(size for _, size in server.log) < 1.01 * sum(t.nbytes for t in weights.values())
    assert_same(fit(url, 1, model=model()), weights)


@pytest.mark.parametrize("name", ["corehooks.json", "rank-0.pt", ".metadata", "__0_0.distcp"])
def test_damage_is_reported(store, url, name):
    fit(url, 2, save_iter=1)
    path = next(path for path in store.find(url + "/step-00000002") if path.endswith(name))
    content = bytearray(store.cat_file(path))
    content[-5 if name.endswith("json") else len(content) // 2] ^= 1
    for harm in (lambda: store.pipe_file(path, bytes(content)), lambda: store.rm_file(path)):
        harm()
        with pytest.raises(CheckpointError, match=r"(?s)00002 is damaged.*from step-00000001"):
            fit(url, 3, step=never)


def test_format_2_that_was_copied_to_a_store(store, url):
    formats = ROOT / "tests/formats/2"
    store.put(f"{formats}/packed/", url, recursive=True)
    assert_same(train_with_a_teacher(url, 4), torch.load(formats / "expected.pt"))


def test_snapshots_and_the_commands(server, store, url):
    for place in (url, "local"):
        for steps in (6, 4):  # The second is a new run.
            fit(None, steps, EMASnapshotCallback(place, 2))
    assert len(names_in(store, url + "/abandoned-1")) == 3
    expected, out = reconstruct_ema("local", 0.08), url + "/out.safetensors"
    assert main(["posthoc", url, "--sigma-rel", "0.08", "--out", out]) == 0
    assert_same(load(store.cat_file(out)), expected)
    server.fault = lambda request: (
        "refuse" if request.method == "GET" and ".zip" in request.path else None
    )
    with pytest.raises(OSError, match="Access Denied"):  # And not that it is damaged.
        reconstruct_ema(url, 0.08)


def test_other_trainers_checkpoints_are_read_there_too(store, url, tmp_path):
    import torch.distributed.checkpoint as dcp

    weights = dict(small_model().state_dict())
    (tmp_path / "hf/checkpoint-7").mkdir(parents=True)
    (tmp_path / "hf/checkpoint-7/trainer_state.json").write_text("{}")
    save_file(weights, "hf/checkpoint-7/model.safetensors")
    torch.save({"state_dict": weights}, "last.ckpt")
    dcp.save({"model": weights}, checkpoint_id="olmo/step7/model_and_optim", no_dist=True)
    store.put(f"{tmp_path}/", url, recursive=True)
    for name in ("hf", "last.ckpt", "olmo"):
        assert_same(read_weights(f"{url}/{name}"), weights)


@contextmanager
def ranks(server, count, *arguments, **variables):
    """Starts each rank in a folder of its own, and with its own access key."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    processes = []
    try:
        for rank in range(count):
            os.mkdir(folder := f"rank-{rank}-{port}")
            own = {"RANK": str(rank), "WORLD_SIZE": str(count), **server.environment(str(rank))}
            env, command = environment(**shared, **own, **variables), [sys.executable, *arguments]
            processes.append(subprocess.Popen(command, env=env, cwd=folder))
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_two_ranks_that_share_only_the_store(server, store, url):
    def fault(request):
        is_denied = "/denied/" in request.path or "failing/step-00000002" in request.path
        return "refuse" if is_denied and request.method == "PUT" and request.key == "1" else None

    server.fault = fault
    with ranks(server, 2, Path(job.__file__).with_name("on_store.py"), url) as processes:
        assert [process.wait(200) for process in processes] == [0, 0]
    assert names_in(store, url + "/failing") == ["step-00000001"]
    assert names_in(store, url + "/fsdp") == ["step-00000006"]
    for name, key in itertools.product(("layers", "whole"), "01"):
        gets = ((request, size) for request, size in server.log if request.method == "GET")
        reads = [size for request, size in gets if request.key == key and name in request.path]
        assert len(reads) < 16
        assert 0.49 < sum(reads) / store.du(f"{url}/{name}") < 0.53


def test_the_tutorial_is_killed_resumes_on_other_ranks_and_exports(server, store, url, tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    script = re.search(r"# train\.py\n(.*?)```", page, re.DOTALL)[1]
    assert script.count('checkpoint_dir="run"') == 1
    (path := tmp_path / "train.py").write_text(script.replace('"run"', repr(url)))

    def kill(request):
        if "step-00000200" in request.path and request.path.endswith("__1_0.distcp"):
            for process in processes:
                process.kill()

    server.fault = kill
    with ranks(server, 2, path) as processes:
        assert [process.wait(200) for process in processes] == [-signal.SIGKILL] * 2
    server.fault = lambda request: None
    assert store.find(url + "/step-00000200")
    resumed = python(path, STEPS="300")
    assert "Loaded iteration 100" in resumed.stdout + resumed.stderr
    assert names_in(store, url) == ["step-00000200", "step-00000300"]
    assert len(store.find(url)) == 8
    assert main(["export", url, "averaged.pt", "--ema", "--dtype", "bf16"]) == 0
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 1))
    model.load_state_dict(torch.load("averaged.pt"))
    x = torch.randn(999, 8)
    assert (model(x) - x[:, :1] * x[:, 1:2]).square().mean() < 0.1
