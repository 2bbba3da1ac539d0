"""What a release stored must open in every later one. Never regenerate tests/formats: add to it."""

import shutil
from pathlib import Path

import torch

from corehooks import MasterWeightOptimizer, Trainer, reconstruct_ema
from corehooks.callbacks import EarlyStoppingCallback, EMACallback, EMASnapshotCallback
from tests.helpers import assert_same, batches, mse, small_model

STORED = Path(__file__).parent / "formats/1"


def train(folder):
    model = small_model(torch.bfloat16)
    model[2].bias.requires_grad_(False)
    optimizer = MasterWeightOptimizer(model.parameters(), torch.optim.AdamW)
    callbacks = [EMACallback(0.9, 3), EarlyStoppingCallback("train/loss", 9)]
    callbacks.append(EMASnapshotCallback(folder / "snapshots", 2))
    trainer = Trainer(callbacks, max_iter=4, logging_iter=2, checkpoint_dir=folder)
    trainer.fit(model, optimizer, batches(dtype=torch.bfloat16), step=mse)
    return {
        "model": dict(model.state_dict()),
        "optimizer": optimizer.state_dict()["state"],
        "callbacks": trainer.callbacks.state_dict(),
    }


def test_format_1_of_checkpoints_states_and_snapshots(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "run")
    expected = torch.load(folder / "expected.pt", weights_only=True)
    torch.testing.assert_close(reconstruct_ema(folder / "snapshots", 0.08), expected.pop("rebuilt"))
    torch.manual_seed(99)  # Nothing may come from training afresh.
    assert_same(train(folder), expected)
