"""Real ranks over NCCL, on as many cards as there are. Their twins on the CPU run over gloo."""

from pathlib import Path

import pytest
import torch

from tests.helpers import torchrun


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [pytest.param("cpu", id="native"), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_ddp_and_fsdp2_train_as_one_process_does(tmp_path, kind):
    ranks = torch.cuda.device_count() if kind == "cuda" else 2
    program = Path(__file__).parent / "programs/on_devices.py"
    output = torchrun(ranks, program, kind, tmp_path, NCCL_SOCKET_IFNAME="lo").stdout
    assert output.count("passed") == 2 * ranks
