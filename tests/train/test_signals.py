"""Real processes, ended by real signals. `make test-kill` tries all 20 moments."""

import json
import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
import torch

from tests.helpers import assert_same, environment
from tests.train.programs import job

pytestmark = pytest.mark.slow
MOMENTS = range(int(os.environ.get("COREHOOKS_KILL_MOMENTS", 3)))


@contextmanager
def start(folder, **settings):
    command = [sys.executable, job.__file__, folder, json.dumps(settings)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment(), start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()  # Or a job that hangs would hang the test too.


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return job.train(tmp_path_factory.mktemp("unbroken"))


@pytest.mark.parametrize("seed", MOMENTS)
def test_a_killed_run_resumes_to_the_unbroken_result(tmp_path, unbroken, seed):
    moment = random.Random(seed)
    settings = {
        "save_iter": 3,
        "ephemeral_save_iter": 1,
        "keep_last": 1,
        "async_save": seed % 2 == 1,
    }
    # Two of three die within a save: once it has begun to write, or a little later.
    hook = "on_training_step_end" if seed % 3 == 2 else "on_save_checkpoint"
    with start(tmp_path, pause=0.02, **settings) as process:
        lines = (line for line in process.stdout if line.strip() == hook)
        for _ in range(moment.randint(1, 9)):
            next(lines)
        deadline = time.monotonic() + 1
        while seed % 3 != 2 and time.monotonic() < deadline:
            if any(name.startswith(".corehooks-partial") for name in os.listdir(tmp_path / "run")):
                break
        time.sleep(moment.uniform(0, 0.015) * (seed % 3))
        process.kill()
    assert process.returncode == -9
    assert_same(
        job.train(tmp_path / "run", seed=seed if _has_checkpoint(tmp_path) else 0), unbroken
    )
    assert not list((tmp_path / "run").glob(".corehooks*"))


def _has_checkpoint(folder):
    return any((folder / "run").glob("step-*/corehooks.json"))


@pytest.mark.parametrize("loader", [{}, {"num_workers": 1, "prefetch_factor": 1}])
def test_sigterm_finishes_the_step_and_saves(tmp_path, loader):
    with start(tmp_path, sigterm_at=4, grad_accum_iter=4, loader=loader) as process:
        _, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    assert "SIGTERM ended training at iteration 5" in errors
    assert torch.load(tmp_path / "end-0.pt")["interrupted"]
    assert os.listdir(tmp_path / "run") == ["step-00000005"]
    resumed = job.train(tmp_path / "run", seed=1, grad_accum_iter=4)
    assert_same(resumed, job.train(tmp_path / "unbroken", grad_accum_iter=4))


def test_sigterm_to_the_whole_job_in_validation_still_gives_the_score_and_a_checkpoint(tmp_path):
    workers = {"num_workers": 1, "prefetch_factor": 1}
    moment = {"sigterm_at": 6, "moment": "on_validation_step_start"}
    with start(tmp_path, val_loader=workers, **moment) as process:
        output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    assert output.count("on_validation_step_end") == 2 * 4
    assert os.listdir(tmp_path / "run") == ["step-00000006"]
    assert_same(job.train(tmp_path / "run", seed=1), job.train(tmp_path / "unbroken"))


KILLED_WITH_THE_LOCK = """
import os, signal, sys, time, torch
from corehooks import Trainer
from tests.helpers import batches, mse, sgd, small_model

class Data(list):
    def __getitem__(self, index):
        if index == 2 and not os.path.exists(mark := sys.argv[1] + "/signalled"):
            open(mark, "w").close()
            frame = sys._getframe()
            while "done_event" not in frame.f_locals:
                frame = frame.f_back
            time.sleep(0.5)  # The trainer is waiting for this batch by then.
            with frame.f_locals["done_event"]._cond:
                os.killpg(0, signal.SIGTERM)
                time.sleep(60)
        return super().__getitem__(index)

loaders = [batches(), torch.utils.data.DataLoader(Data(batches()), None, num_workers=1)]
validation, training = loaders if sys.argv[2] == "training" else loaders[::-1]
trainer = Trainer(max_iter=9, validation_iter=3, checkpoint_dir=sys.argv[1] + "/run")
trainer.fit(small_model(), sgd, training, step=mse, val_loader=validation)
"""


@pytest.mark.parametrize("loader", ["training", "validation"])
def test_a_worker_that_dies_with_the_loaders_lock_does_not_hang_the_job(tmp_path, loader):
    command = [sys.executable, "-c", KILLED_WITH_THE_LOCK, tmp_path, loader]
    ended = subprocess.run(command, env=environment(), start_new_session=True, timeout=60)
    assert ended.returncode == 143
    assert os.listdir(tmp_path / "run") == ["step-00000003"]
