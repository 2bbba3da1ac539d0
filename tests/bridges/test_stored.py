"""Checkpoints that a release wrote under another trainer resume in this one."""

import shutil

import pytest
import torch

from corehooks import read_weights
from corehooks.bridges.hf import HFBridge
from corehooks.bridges.lightning import LightningBridge
from corehooks.callbacks import EMACallback
from tests.bridges import in_hf, in_lightning
from tests.helpers import ROOT


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(ROOT / "tests/formats/4-hosts", tmp_path / "run")


def test_lightning(folder):
    raw = torch.load(folder / "step=3.ckpt", weights_only=False)["state_dict"]
    torch.testing.assert_close(read_weights(folder / "step=3.ckpt"), dict(raw), rtol=0, atol=0)
    trainer = in_lightning.fit(folder, LightningBridge([EMACallback(0.5)]), batches=6)
    expected = torch.load(folder / "expected.pt")["lightning"]
    torch.testing.assert_close(dict(trainer.lightning_module.state_dict()), expected)


def test_hugging_face(folder):
    trainer = in_hf.build(folder, HFBridge([EMACallback(0.5)]))
    trainer.train(resume_from_checkpoint=str(folder / "checkpoint-3"))
    expected = torch.load(folder / "expected.pt")["hf"]
    torch.testing.assert_close(dict(trainer.model.state_dict()), expected)
