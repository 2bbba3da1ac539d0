"""A small module and data, and Lightning's trainer for them."""

import os
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from tests.bridges.conformance import SAVE_EVERY, STEPS
from tests.helpers import batches, mse, small_model

QUIET = {
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}


class Module(pl.LightningModule):
    def __init__(self, optimizer=partial(torch.optim.AdamW, lr=0.05)):  # noqa: B008
        super().__init__()
        torch.manual_seed(0)
        self.net, self.make_optimizer = small_model(), optimizer

    def training_step(self, batch, batch_idx):
        return mse(self.net, batch)

    def validation_step(self, batch, batch_idx):
        self.log("score", loss := mse(self.net, batch), batch_size=4)
        return loss

    def test_step(self, batch, batch_idx):
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch, batch_idx): ...

    def configure_optimizers(self):
        optimizer = self.make_optimizer(list(self.parameters()))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def loader(count=5):
    """Each rank has its own share, in a fixed order: Lightning reshuffles an epoch on resuming."""
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    return DataLoader(batches(count * ranks)[rank::ranks], None)


def fit(folder, *callbacks, model=None, batches=5, **settings):
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=SAVE_EVERY)
    settings = {
        "max_steps": STEPS,
        "accumulate_grad_batches": 2,
        "log_every_n_steps": 2,
        **settings,
    }
    trainer = pl.Trainer(callbacks=[saver, *callbacks], **QUIET, **settings)
    newest = max(Path(folder).glob("step=?.ckpt"), default=None)
    trainer.fit(model or Module(), loader(batches), loader(2), ckpt_path=newest)
    return trainer
