"""Real processes, ended by real signals. `make test-kill` tries all 20 moments."""

import json
import os
import random
import subprocess
import sys
import time

import pytest
import torch

from tests.helpers import assert_same, environment
from tests.train.programs import job

pytestmark = pytest.mark.slow
MOMENTS = range(int(os.environ.get("COREHOOKS_KILL_MOMENTS", 3)))


def start(folder, **settings):
    command = [sys.executable, job.__file__, folder, json.dumps(settings)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, env=environment(), start_new_session=True, **pipes)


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
    return any((folder / "run").glob("step-*"))


@pytest.mark.parametrize("loader", [{}, {"num_workers": 1, "prefetch_factor": 1}])
def test_sigterm_finishes_the_step_saves_and_exits_cleanly(tmp_path, loader):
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
