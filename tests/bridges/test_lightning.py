import sys
from functools import partial
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from schedulefree import AdamWScheduleFree
from torch._dynamo.testing import CompileCounter
from torch.utils.data import DataLoader

from corehooks import (
    EMA,
    CallbackError,
    CheckpointError,
    FunctionCallback,
    FusedAdamW,
    MasterWeightOptimizer,
    read_weights,
)
from corehooks.bridges.lightning import LightningBridge, ModelCallback
from corehooks.bridges.lightning._functions import _lightning_hooks
from corehooks.callbacks import (
    BestCheckpointCallback,
    EarlyStoppingCallback,
    EMACallback,
    GradClipCallback,
)
from corehooks.testing import Recorder
from tests.bridges.conformance import (
    DECAY,
    SAVE_EVERY,
    STEPS,
    Conformance,
    Watcher,
    score_in_a_fresh_process,
)
from tests.bridges.in_lightning import QUIET, Module, fit, loader
from tests.helpers import assert_same, batches, mse, python, torchrun


class TestConformance(Conformance):
    module, saves_the_average = "corehooks.bridges.lightning", True
    host, page, micro_batches = "Lightning", "lightning.md", [2, 2, 1, 2, 2, 1, 2]

    def launch(self, folder, members, optimizer=None):
        trainer = fit(folder, LightningBridge(members), model=optimizer and Module(optimizer))
        assert "save_checkpoint" not in vars(trainer)
        return trainer.lightning_module

    def true_loss(self, model, batch):
        return mse(model.net, batch)

    def saved_weights(self, folder, model):
        saved = [torch.load(path, weights_only=True) for path in folder.glob("*.ckpt")]
        return {each["global_step"]: dict(each["state_dict"]) for each in saved}

    def checkpoint(self, folder, iteration):
        return folder / f"step={iteration}.ckpt"


def test_a_checkpoint_after_validation_two_bridges_and_validating_alone(tmp_path):
    def bridges():
        return [LightningBridge([Watcher(), EMACallback(decay)]) for decay in (0.5, 0.9)]

    first, second, best = (
        bridges(),
        bridges(),
        ModelCheckpoint(tmp_path, monitor="score", save_on_train_epoch_end=False),
    )
    stopper = LightningBridge([EarlyStoppingCallback("score", mode="min")])
    pl.Trainer(callbacks=[best, *first, stopper], max_epochs=1, **QUIET).fit(
        Module(), loader(), loader()
    )
    raw = first[0].callbacks["Watcher"].after[5]
    assert_same(read_weights(best.best_model_path, raw=True), raw)
    pl.Trainer(callbacks=[*second], **QUIET).validate(
        Module(), loader(), best.best_model_path, verbose=False
    )
    for ours, theirs in zip(first, second, strict=True):
        assert_same(*(each.callbacks["EMACallback"].ema.state_dict() for each in (theirs, ours)))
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


@pytest.mark.parametrize("apply_at_end", [False, True])
def test_the_best_checkpoint_gives_its_score_in_a_fresh_process(tmp_path, apply_at_end):
    best = ModelCheckpoint(tmp_path, monitor="score")
    bridge = LightningBridge([EMACallback(0.9, apply_at_end=apply_at_end)])
    trainer = pl.Trainer(callbacks=[best, bridge], max_epochs=3, **QUIET)
    trainer.fit(model := Module(), loader(), loader(2))
    last, expected = trainer.callback_metrics["score"].item(), best.best_model_score.item()
    assert last != expected
    if apply_at_end:
        scores = [
            trainer.test(model, loader(2), path, False)[0]["score"] for path in (None, "best")
        ]
        assert scores == [last, expected]
    else:
        out = tmp_path / "out.safetensors"
        python("-m", "corehooks", "export", best.best_model_path, out, "--ema")
        assert score_in_a_fresh_process(out, 2) == pytest.approx(expected, rel=1e-6)


def test_a_checkpoint_saved_after_apply_at_end_resumes_from_the_raw_weights(tmp_path):
    def run(name, max_steps):
        bridge = LightningBridge([EMACallback(0.9, apply_at_end=True)])
        return fit(tmp_path / name, bridge, max_steps=max_steps)

    run("b", 3).save_checkpoint(path := tmp_path / "c/step=3.ckpt")
    assert_same(read_weights(path), read_weights(tmp_path / "b/step=3.ckpt"))
    assert_same(*(dict(run(name, STEPS).lightning_module.state_dict()) for name in "ca"))


def test_a_checkpoint_without_an_average_is_scored_with_its_own_weights(tmp_path):
    light = ModelCheckpoint(tmp_path, "light", save_weights_only=True, every_n_train_steps=4)
    trainer = fit(tmp_path, light, LightningBridge([EMACallback(0.9)]))
    found = trainer.validate(trainer.lightning_module, loader(), light.best_model_path, False)
    assert found == pl.Trainer(**QUIET).validate(Module(), loader(), light.best_model_path, False)


def test_a_second_averager_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"WeightAveraging and EMACallback"):
        fit(tmp_path, WeightAveraging(), LightningBridge([EMACallback()]))


def test_damage_to_our_state_in_its_file_is_found(tmp_path):
    fit(tmp_path, LightningBridge([EMACallback()]), max_steps=3)
    saved = torch.load(path := tmp_path / "step=3.ckpt")
    saved["corehooks"]["0"]["callbacks"]["callbacks"]["EMACallback"]["ema"]["steps"] ^= 8
    torch.save(saved, path)
    for read in (
        lambda: read_weights(path),
        lambda: fit(tmp_path, LightningBridge([EMACallback()])),
    ):
        with pytest.raises(CheckpointError, match="damaged"):
            read()


def test_fused_adamw_resumes_exactly_and_its_masters_export(tmp_path, launches):
    def run(name, max_steps):
        model, ema = (
            Module(partial(FusedAdamW, lr=0.05, max_grad_norm=0.5)),
            EMACallback(0.9, apply_at_end=False),
        )
        settings = {"model": model, "precision": "bf16-true", "max_steps": max_steps}
        trainer = fit(tmp_path / name, LightningBridge([ema]), **settings)
        return [dict(model.state_dict()), trainer.optimizers[0].state_dict(), ema.state_dict()]

    unbroken = run("a", 6)
    # Under a bridge no update is fused. Each has a parameter, its master and the average in a row.
    assert [(op, len(rows[0])) for op, rows in launches].count(("refresh", 3)) == 6
    run("b", 3)
    assert_same(run("b", 6), unbroken)
    masters = read_weights(tmp_path / "b/step=6.ckpt", masters=True)
    assert_same(masters["net.0.weight"], unbroken[1]["state"][0]["master_weight"])


def test_validating_with_a_schedule_free_optimizer_changes_nothing(tmp_path):
    class Free(Module):
        def on_train_batch_start(self, *arguments):
            self.trainer.optimizers[0].train()

        def on_validation_start(self):
            self.trainer.optimizers[0].eval()

    def run(name, **settings):
        model, ema = Free(partial(AdamWScheduleFree, lr=0.05)), EMACallback(0.5)
        trainer = fit(tmp_path / name, LightningBridge([ema]), model=model, **settings)
        trainer.optimizers[0].train()
        return [model.state_dict(), ema.ema.model_state_dict()]

    torch.testing.assert_close(run("a"), run("b", limit_val_batches=0))


@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_the_parent_has_the_average_after_its_ranks_have_ended(tmp_path, strategy):
    assert "passed" in python(__file__, tmp_path, strategy, GLOO_SOCKET_IFNAME="lo").stdout


def in_processes_of_its_own(folder, strategy):
    ema = EMACallback(0.5)
    trainer = fit(
        folder, LightningBridge([ema]), strategy=strategy, devices=2, max_steps=6, batches=4
    )
    assert_same(dict(ema.ema.model_state_dict()), read_weights(folder / "step=6.ckpt", 0))
    scored = trainer.validate(trainer.lightning_module, loader(2), verbose=False)
    assert (scored[0]["score"], ema.ema.steps) == (mse(ema.ema.module().net, batches(2)[0]), 6)
    print("passed")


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


class GAN(pl.LightningModule):
    """Takes three steps of the critic for each of the generator, and averages both by hand."""

    def __init__(self, kind, turns):
        super().__init__()
        torch.manual_seed(0)
        self.generator, self.critic = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
        self.automatic_optimization, self.kind, self.turns = False, kind, turns
        self.by_hand = {name: p.detach().double() for name, p in self.named_parameters()}

    def configure_optimizers(self):
        return [self.kind(net.parameters(), lr=0.1) for net in (self.critic, self.generator)]

    def training_step(self, batch, index):
        for turn in self.turns[index % len(self.turns)]:
            optimizer, name = self.optimizers()[turn], ("critic", "generator")[turn]
            with self.toggled_optimizer(optimizer):
                optimizer.zero_grad()
                self.manual_backward(self.critic(self.generator(batch)).tanh().mean())
                optimizer.step()
            for key, parameter in self.get_submodule(name).named_parameters(name):
                self.by_hand[key].lerp_(parameter.detach().double(), 0.25)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, FusedAdamW])
@pytest.mark.parametrize(
    "turns", [[[0], [0], [0, 1]], [[0, 0, 0, 1]], [[1, 0, 0, 0]]], ids=["batches", "last", "first"]
)
def test_each_network_of_a_gan_has_the_average_of_its_own_steps(kind, turns):
    model, steps = GAN(kind, turns), 4
    averages = {"generator": EMACallback(0.75, exclude="critic")}
    averages["critic"] = EMACallback(0.75, exclude="generator")
    trainer = pl.Trainer(
        callbacks=[LightningBridge(averages)], max_epochs=1, enable_checkpointing=False, **QUIET
    )
    trainer.fit(model, DataLoader(torch.randn(steps * len(turns), 2)))
    assert [each.ema.num_updates for each in averages.values()] == [steps, 3 * steps]
    for name, expected in model.by_hand.items():
        found = averages[name.partition(".")[0]].ema.model_state_dict()[name]
        torch.testing.assert_close(found, expected.float())


def test_one_average_over_a_gans_networks_is_refused_before_the_first_step():
    callbacks = [LightningBridge([EMACallback()])]
    trainer = pl.Trainer(callbacks=callbacks, max_epochs=1, enable_checkpointing=False, **QUIET)
    with pytest.raises(ValueError, match=r"may take turns.*exclude=.*CombinedOptimizer"):
        trainer.fit(GAN(FusedAdamW, [[1], [1], [0]]), DataLoader(torch.randn(9, 2)))
    assert trainer.global_step == 0


def test_optimizers_that_take_turns_on_the_same_weights_share_an_average():
    class TwoPhases(GAN):
        def configure_optimizers(self):
            return [kind(self.parameters(), lr=0.1) for kind in (FusedAdamW, torch.optim.SGD)]

    callbacks = [LightningBridge([averaging := EMACallback()])]
    trainer = pl.Trainer(callbacks=callbacks, max_epochs=1, enable_checkpointing=False, **QUIET)
    trainer.fit(TwoPhases(None, [[0], [1]]), DataLoader(torch.randn(6, 2)))
    assert averaging.ema.num_updates == 6


def test_lbfgs_counts_once_however_often_it_evaluates_the_loss(tmp_path):
    averaging, model = EMACallback(), Module(partial(torch.optim.LBFGS, lr=0.01, max_iter=3))
    fit(tmp_path, LightningBridge([averaging]), model=model, accumulate_grad_batches=1)
    assert averaging.ema.num_updates == STEPS


def test_a_best_checkpoint_in_a_run_without_validation_is_refused(tmp_path):
    with pytest.raises(ValueError, match="this run never validates"):
        fit(tmp_path, LightningBridge([BestCheckpointCallback()]), limit_val_batches=0)


def test_load_average_names_the_call_that_reads_a_checkpoints_average(tmp_path):
    averaging, ema = EMACallback(0.5), EMA(Module())
    fit(tmp_path, LightningBridge([averaging]), max_steps=SAVE_EVERY)
    (path,) = tmp_path.glob("*.ckpt")
    checkpoint = torch.load(path, weights_only=True)
    with pytest.raises(ValueError, match=r"corehooks.read_weights\(path, 0\)"):
        ema.load_average(checkpoint)
    ema.load_average(read_weights(path, 0), steps=SAVE_EVERY)
    assert_same(dict(ema.model_state_dict()), dict(averaging.ema.model_state_dict()))

    del checkpoint["corehooks"]  # As NeMo's -EMA.ckpt, whose weights are the average.
    with pytest.raises(ValueError, match=r"-EMA.ckpt, pass checkpoint\['state_dict'\]"):
        ema.load_average(checkpoint)
    ema.load_average(checkpoint["state_dict"], steps=SAVE_EVERY)
    assert_same(dict(ema.model_state_dict()), dict(checkpoint["state_dict"]))


if __name__ == "__main__":
    (in_processes_of_its_own if sys.argv[2:] else on_two_ranks)(Path(sys.argv[1]), *sys.argv[2:])
