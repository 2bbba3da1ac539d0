import os
import sys
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch._dynamo.testing import CompileCounter
from torch.utils.data import DataLoader

from corehooks import CallbackError, FunctionCallback, MasterWeightOptimizer
from corehooks.bridges.lightning import LightningBridge, ModelCallback
from corehooks.bridges.lightning._functions import _lightning_hooks
from corehooks.callbacks import EarlyStoppingCallback, EMACallback, GradClipCallback
from corehooks.testing import Recorder
from tests.bridges.conformance import DECAY, SAVE_EVERY, STEPS, Conformance, Watcher
from tests.helpers import assert_same, batches, mse, small_model, torchrun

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

    def test_step(self, batch, batch_idx): ...
    def predict_step(self, batch, batch_idx): ...

    def configure_optimizers(self):
        optimizer = self.make_optimizer(self.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def loader(count=5):
    """Each rank has its own share, in a fixed order: Lightning reshuffles an epoch on resuming."""
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    return DataLoader(batches(count * ranks)[rank::ranks], None)


def fit(folder, *callbacks, model=None, **settings):
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=SAVE_EVERY)
    settings = {
        "max_steps": STEPS,
        "accumulate_grad_batches": 2,
        "log_every_n_steps": 2,
        **settings,
    }
    trainer = pl.Trainer(callbacks=[saver, *callbacks], **QUIET, **settings)
    newest = max(Path(folder).glob("step=?.ckpt"), default=None)
    trainer.fit(model or Module(), loader(), loader(2), ckpt_path=newest)
    return trainer


class TestConformance(Conformance):
    module = "corehooks.bridges.lightning"
    host, page, micro_batches = "Lightning", "lightning.md", [2, 2, 1, 2, 2, 1, 2]

    def launch(self, folder, members):
        trainer = fit(folder, LightningBridge(members))
        assert "save_checkpoint" not in vars(trainer)
        return trainer.lightning_module

    def true_loss(self, model, batch):
        return mse(model.net, batch)

    def saved_weights(self, folder, model):
        saved = [torch.load(path, weights_only=True) for path in folder.glob("*.ckpt")]
        return {each["global_step"]: dict(each["state_dict"]) for each in saved}


def test_a_checkpoint_after_validation_two_bridges_and_validating_alone(tmp_path):
    def bridges():
        return [LightningBridge([Watcher(), EMACallback(decay)]) for decay in (0.5, 0.9)]

    first, second, best = (
        bridges(),
        bridges(),
        ModelCheckpoint(tmp_path, monitor="score", save_on_train_epoch_end=False),
    )
    stopper = LightningBridge([EarlyStoppingCallback("score")])
    pl.Trainer(callbacks=[best, *first, stopper], max_epochs=1, **QUIET).fit(
        Module(), loader(), loader()
    )
    assert_same(
        dict(torch.load(best.best_model_path)["state_dict"]), first[0].callbacks["Watcher"].after[5]
    )
    pl.Trainer(callbacks=[*second], **QUIET).validate(
        Module(), loader(), best.best_model_path, verbose=False
    )
    for ours, theirs in zip(first, second, strict=True):
        assert_same(theirs.callbacks.state_dict(), ours.callbacks.state_dict())
        assert_same(theirs.callbacks["Watcher"].validated, ours.callbacks["Watcher"].validated)


def test_a_scaler_does_not_show_in_the_loss_and_a_skipped_step_is_not_averaged(tmp_path):
    scaler, recorder, ema = (
        torch.amp.GradScaler("cpu", init_scale=2.0**18),
        Recorder(),
        EMACallback(),
    )
    with pytest.warns(UserWarning, match="cannot fire"):
        bridge = LightningBridge([recorder, ema, GradClipCallback(1)])
        fit(tmp_path, bridge, plugins=MixedPrecision("16-mixed", "cpu", scaler))
    before, after = (
        [c["loss"].item() for c in recorder.arguments_of(h)]
        for h in ("on_before_backward", "on_training_step_batch_end")
    )
    assert before == pytest.approx(after)
    skipped = 18 - torch.tensor(scaler.get_scale()).log2().item()
    assert 0 < skipped == STEPS - ema.ema.num_updates


def test_master_weights_are_clipped_and_followed(tmp_path):
    model = Module(partial(MasterWeightOptimizer, optimizer_class=torch.optim.SGD, lr=1))
    ema, before = EMACallback(0.0), model.net[0].weight.detach().bfloat16().float()
    bridge = LightningBridge([ema, GradClipCallback(1e-3)])
    trainer = fit(tmp_path, bridge, model=model, precision="bf16-true", max_steps=1)
    master = trainer.optimizers[0].param_groups[0]["params"][0]
    assert 0 < (master - before).norm() <= 1e-3
    assert_same(ema.ema.model_state_dict()["net.0.weight"], master)


def test_model_callback_serves_every_hook_of_lightning(tmp_path):
    fired, hooks = {}, _lightning_hooks()
    functions = {
        hook: partial(lambda t, m, *, hook: fired.update({hook: (t, m)}), hook=hook)
        for hook in hooks
    }
    model, stages = Module(), []
    callbacks = [
        ModelCallback(**functions),
        ModelCallback(setup=lambda stage: stages.append(stage)),
    ]
    trainer = fit(tmp_path, *callbacks, model=model)
    trainer.test(model, loader(), tmp_path / "step=3.ckpt", verbose=False)
    trainer.predict(model, loader())
    with pytest.raises(RuntimeError, match="linear"):
        trainer.validate(model, DataLoader([1]))
    assert len(hooks) >= 37
    assert fired == dict.fromkeys(hooks, (trainer, model))
    assert stages == ["fit", "test", "predict", "validate"]
    with pytest.raises(CallbackError, match="Did you mean 'on_fit_start'"):
        ModelCallback(on_fit_strat=print)


@pytest.mark.parametrize(
    "wrap", [ModelCallback, lambda **f: LightningBridge([FunctionCallback(**f)])]
)
def test_torch_compile_as_a_function(tmp_path, wrap):
    torch.compiler.reset()
    counter = CompileCounter()
    trainer = fit(
        tmp_path, wrap(on_train_start=partial(torch.compile, backend=counter)), max_steps=2
    )
    assert counter.frame_count == 1
    assert "training_step" not in vars(trainer.lightning_module)


def test_two_ddp_ranks(tmp_path):
    assert torchrun(2, __file__, tmp_path).stdout.count("passed") == 2


def test_testing_a_checkpoints_average_cannot_overwrite_it(tmp_path):
    fit(tmp_path, LightningBridge([trained := EMACallback(0.9)]), max_steps=SAVE_EVERY)
    trainer = pl.Trainer(callbacks=[LightningBridge([loaded := EMACallback(0.9)])], **QUIET)
    model, path = Module(), tmp_path / f"step={SAVE_EVERY}.ckpt"
    trainer.validate(model, loader(), ckpt_path=path)
    with loaded.ema.swapped():
        trainer.test(model, loader())
        with pytest.raises(RuntimeError, match="no ckpt_path"):
            trainer.test(model, loader(), ckpt_path=path)
    trainer.test(model, loader(), ckpt_path=path)
    assert_same(loaded.ema.model_state_dict(), trained.ema.model_state_dict())


def test_the_modules_own_training_loss_is_not_mixed_with_ours(tmp_path):
    class Logging(Module):
        def training_step(self, batch, batch_idx):
            self.log("train/loss", -1.0)
            return super().training_step(batch, batch_idx)

    recorder = Recorder("on_log_metrics")
    fit(tmp_path, LightningBridge([recorder]), model=Logging(), log_every_n_steps=1)
    rows = [call["metrics"] for call in recorder.arguments_of("on_log_metrics")]
    losses = [row["train/loss"] for row in rows if "train/loss" in row]
    assert len(losses) == STEPS
    assert min(losses) > 0


def on_two_ranks(folder):
    def run(name, stop=None):
        members = [Watcher(), EMACallback(DECAY), Recorder("on_log_metrics")]
        ask = FunctionCallback(
            on_training_step_end=lambda run: (
                run.rank and run.iteration == stop and run.request_stop()
            )
        )
        trainer = fit(
            folder / name,
            LightningBridge([*members, ask]),
            use_distributed_sampler=False,
            strategy="ddp",
            devices=2,
        )
        return trainer.global_step, *members

    _, watcher, unbroken, recorder = run("a")
    assert run("b", stop=3)[0] == 3
    assert_same(run("b")[2].state_dict(), unbroken.state_dict())
    replay = 0
    for t in range(1, STEPS + 1):
        replay = DECAY(t) * replay + (1 - DECAY(t)) * watcher.after[t]["net.0.weight"].double()
    torch.testing.assert_close(unbroken.ema.model_state_dict()["net.0.weight"], replay.float())
    losses = [None, None]
    torch.distributed.all_gather_object(
        losses, recorder.calls[0].arguments["metrics"]["train/loss"]
    )
    assert losses[0] == losses[1]
    torch.distributed.barrier()
    print("passed")


if __name__ == "__main__":
    on_two_ranks(Path(sys.argv[1]))
