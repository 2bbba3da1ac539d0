"""`make test-gpu-check` rehearses the script itself."""

import re

import pytest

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
