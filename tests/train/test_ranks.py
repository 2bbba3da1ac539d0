"""Real torchrun processes over gloo on loopback. The cases are in programs/on_ranks.py."""

import functools
import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from corehooks.cli import main
from tests.helpers import assert_same, python, torchrun
from tests.train.programs import job

pytestmark = pytest.mark.slow
PROGRAM = Path(job.__file__).with_name("on_ranks.py")


def run(ranks, folder, *cases):
    assert re.findall(r"passed (\w+)", torchrun(ranks, PROGRAM, folder, *cases).stdout) == list(
        cases
    )


def test_two_ranks_resume_exactly_and_their_checkpoints_open_anywhere(tmp_path):
    run(2, tmp_path, "resumes", "goes_on_by_samples")
    run(3, tmp_path, "loads_what_two_ranks_saved", "ema_on_shards", "goes_on_by_samples")
    for name in ("ddp", "fsdp"):
        expected = torch.load(tmp_path / f"{name}.pt")
        loaded = job.train(tmp_path / name, seed=5)
        for part in ("model", "optimizer", "ema"):
            assert_same(loaded[part], expected[part])
        for options, weights in (([], expected["model"]), (["--ema", "1"], expected["exports"][1])):
            out = tmp_path / "out.safetensors"
            assert main(["export", str(tmp_path / name), str(out), *options]) == 0
            assert_same(load_file(out), weights)
    keys = [torch.load(p)["keys"] for p in sorted(tmp_path.glob("ddp/step-00000012/*/rank-*.pt"))]
    same = {name: key == keys[1][name] for name, key in keys[0].items()}
    assert (same["model/head.weight"], same["callbacks/callbacks/PerRank/0"]) == (True, False)


CASES = {
    2: [
        # It must be the first use of a kernel.
        "syncs_once_a_window_and_tells_the_sampler",
        "micro_batches_add_up_in_fp32",
        "metrics_equal_one_process_in_float64",
        "clipping_and_masters_on_dtensors",
        "the_norm_of_offloaded_shards_is_reduced_on_the_meshs_device",
        "fused_adamw_on_meshes",
        "fused_adamw_through_torchs_helpers",
        "combined_optimizer_equals_one_process_in_float64",
        "muon_and_stochastic_adamw_resume_exactly_on_shards",
        "a_warm_up_from_0_runs_although_one_rank_has_read_the_state",
        "one_ranks_word_skips_the_step_for_all",
        "a_norm_of_a_part_of_the_gradients_is_refused",
        "snapshots_from_shards",
        "embedded_state_loads_on_every_rank",
        "requests_and_hooks_reach_every_rank",
        "differences_that_would_hang_are_errors",
        "byol_on_shards",
        "other_layers_on_each_rank",
        "frozen_shards_are_left_out_and_checked_on_any_sharding",
        "a_nan_or_damage_on_one_rank_reaches_all",
        "the_monitors",
        "our_collectives_obey_the_users_timeout",
    ],
    4: [
        "ema_on_shards",
        "fused_adamw_on_meshes",
        "shards_get_other_random_bits_and_replicas_the_same",
        "a_run_on_some_ranks_leaves_later_groups_working",
    ],
}


@pytest.fixture(scope="module")
def result_on(tmp_path_factory):
    """Starting ranks is slow, so all cases for a number of ranks share one start."""

    @functools.cache
    def start(ranks):
        folder = tmp_path_factory.mktemp("ranks")
        return torchrun(ranks, PROGRAM, folder, *CASES[ranks], check=False)

    return start


@pytest.mark.parametrize(
    ("ranks", "case"),
    [
        pytest.param(ranks, case, marks=pytest.mark.xdist_group(f"{ranks} ranks"))
        for ranks, cases in CASES.items()
        for case in cases
    ],
)
def test_a_case(result_on, ranks, case):
    result = result_on(ranks)
    assert f"passed {case}\n" in result.stdout, result.stderr[-6000:]
    assert case != CASES[ranks][-1] or result.returncode == 0, result.stderr[-6000:]


def test_the_job_ends_when_one_rank_raises(tmp_path):
    result = torchrun(2, PROGRAM, tmp_path, "one_rank_raises", check=False, timeout=120)
    assert result.returncode != 0
    assert "ValueError: planned" in result.stderr
    assert (tmp_path / "raising/step-00000002").exists()


def test_two_ranks_resume_any_combination_and_sharded_stages(tmp_path):
    run(2, tmp_path, "any_combination_resumes_bit_for_bit", "sharded_stages_keep_their_own_moments")


def test_sigterm_on_one_rank_stops_all(tmp_path):
    torchrun(2, job.__file__, tmp_path, json.dumps({"parallel": "fsdp", "sigterm_at": 4}))
    ends = [torch.load(tmp_path / f"end-{rank}.pt") for rank in (0, 1)]
    assert [(end["iteration"], end["interrupted"]) for end in ends] == [(5, True)] * 2


def test_the_demo_under_torchrun(tmp_path):
    for steps, options in ((10, ["--fsdp"]), (20, [])):
        arguments = ["demo", "--steps", steps, "--checkpoint-dir", tmp_path, *options]
        result = torchrun(2, "-m", "corehooks", *arguments)
        assert result.stdout.count("averaged weights") == 1
        assert result.stderr.count(f" {steps - 10}/{steps} ") == 1


AT_EXIT = """
import atexit, pathlib, sys, time, torch.distributed as dist
def workers():
    threads = pathlib.Path("/proc/self/task").glob("*/comm")
    return sum("gloo_runloop" in each.read_text() for each in threads)
atexit.register(lambda: print(workers() - before))  # It runs after those that follow.
from corehooks._torch import collectives
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
dist.barrier(world := dist.group.WORLD)  # Kept alive, as by a device mesh.
time.sleep(1)  # Threads name themselves.
before = workers()
dist.barrier(collectives.side_group(None))
time.sleep(1)
print(workers() - before)
if sys.argv[1] == "destroyed":
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("group", ["destroyed", "left"])
def test_no_thread_of_our_groups_runs_on_into_pythons_exit(group):
    during, at_exit = python("-c", AT_EXIT, group, GLOO_SOCKET_IFNAME="lo").stdout.split()
    assert int(during) > 0
    assert int(at_exit) == 0
