"""`make test-gpu-check` rehearses the script itself."""

import json
import re
import sys

import pytest
import torch

from scripts import gpu_check
from tests.helpers import ROOT, python

EXTRAS = "boto3 botocore flask matplotlib moto mypy nvtx omegaconf pyright s3fs safetensors sybil "
EXTRAS += "tensorboard torchao torchdata wandb yaml PIL werkzeug"
PROGRAM = """
import sys, pytest
sys.modules.update(dict.fromkeys(sys.argv[1].split()))  # Importing one now raises.
sys.exit(pytest.main(sys.argv[2:]))
"""


@pytest.mark.slow
def test_it_finds_every_gpu_test_without_the_extras():
    def collected(missing, *options):
        arguments = "--collect-only", "-q", "-m", "gpu", "-p", "no:cacheprovider", *options
        output = python("-c", PROGRAM, missing, *arguments, cwd=ROOT).stdout
        return re.findall(r"(?m)^tests/\S+::.*", output)

    everything = collected("")
    assert len(everything) > 400
    assert collected(EXTRAS, "-p", "tests.without_extras") == everything


@pytest.mark.slow
def test_each_of_the_sanitizers_tests_exists_and_runs_on_a_card():
    arguments = "--collect-only", "-q", "-m", "gpu", *gpu_check.SANITIZED_TESTS
    output = python("-m", "pytest", *arguments, cwd=ROOT).stdout
    assert set(re.findall(r"(?m)^(tests/\S+::\w+)", output)) == set(gpu_check.SANITIZED_TESTS)


TRIAL_WORKS = 'case "$*" in *" -c "*) echo "Sum: 3.0"; exit;; esac; '


@pytest.mark.parametrize(
    ("script", "result", "status"),
    [
        ("echo 'Error: Device not supported'; exit 1", "not run", 0),
        ("echo 'ERROR SUMMARY: 0 errors'", "not run", 0),  # It never started the program.
        (TRIAL_WORKS + "echo 'Invalid __global__ read'; exit 1", "failed with status 1", 1),
        (TRIAL_WORKS + "echo 'ERROR SUMMARY: 0 errors'", "passed", 0),
    ],
)
def test_a_refusal_of_the_sanitizer_is_no_finding(tmp_path, monkeypatch, script, result, status):
    (tmp_path / "compute-sanitizer").write_text(f'#!/bin/sh\necho "$@"\n{script}\n')
    (tmp_path / "compute-sanitizer").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    name = "compute-sanitizer"
    plan = {name: gpu_check.steps("cuda", tmp_path)[name]}
    monkeypatch.setattr(gpu_check, "steps", lambda device, out: plan)
    monkeypatch.setattr(gpu_check, "copy_sources", lambda folder: None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", f"--out={tmp_path}"])
    assert gpu_check.main() == status
    assert json.loads((tmp_path / "report.json").read_text())["steps"] == {name: result}
    assert "--kernel-name kns=corehooks" in (tmp_path / f"{name}.log").read_text()
