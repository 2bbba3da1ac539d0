"""Cosmos's own loop, group, checkpointer and callbacks. Only its moves to the GPU are left out."""

import contextlib
import copy
import signal
import sys
import types

import pytest
import torch
from imaginaire.config import CheckpointConfig, Config, JobConfig, TrainerConfig
from imaginaire.lazy_config import PLACEHOLDER, LazyCall as L, LazyDict
from imaginaire.model import ImaginaireModel
from imaginaire.trainer import ImaginaireTrainer
from imaginaire.utils import callback as cosmos, misc
from imaginaire.utils.checkpointer import Checkpointer
from imaginaire.utils.ema import FastEmaModelUpdater, PowerEMATracker

from corehooks import CallbackGroup, CosmosHooks, Trainer, callbacks, missing_hooks, read_weights
from corehooks.bridges.cosmos import CallBackGroup, CosmosBridge, EMAModelCallback, FusedEMAUpdater
from corehooks.testing import Recorder
from tests.bridges.conformance import SAVE_EVERY, STEPS, Conformance, Watcher
from tests.helpers import MastersOnlySGD, assert_same, batches, mse, perturb, sgd, small_model

DATA = [{"x": x, "y": y} for x, y in batches(3)]


class Model(ImaginaireModel):
    def __init__(self, precision=torch.float32, ema=False, optimizer=None):
        super().__init__()
        self.make_optimizer = optimizer or torch.optim.AdamW
        torch.manual_seed(0)
        self.net, self.precision = small_model(precision), precision
        self.pipe = types.SimpleNamespace(ema_scope=lambda **_: contextlib.nullcontext())
        self.config = types.SimpleNamespace(ema=types.SimpleNamespace(enabled=ema))
        if ema:
            self.ema = PowerEMATracker(self)

    def to(self, *arguments, **options):
        return self

    def init_optimizer_scheduler(self, *configs):
        low = self.precision != torch.float32
        optimizer = (MastersOnlySGD if low else self.make_optimizer)(list(self.parameters()))
        return optimizer, torch.optim.lr_scheduler.ConstantLR(optimizer, 1.0)

    def training_step(self, data, iteration):
        return {}, mse(self.net, [data["x"], data["y"]])

    validation_step = training_step


def train(
    folder,
    entries,
    group=cosmos.CallBackGroup,
    model=None,
    checkpointer=None,
    load=None,
    data=DATA,
    optimizer=None,
    scheduler=None,
    **settings,
):
    settings = {
        "max_iter": STEPS,
        "grad_accum_iter": 2,
        "validation_iter": 2,
        "logging_iter": 2,
        **settings,
    }
    config = Config(
        *[None, optimizer, scheduler, None, None],
        job=JobConfig("p", "g", "n"),
        trainer=TrainerConfig(callbacks=entries, distributed_parallelism="fsdp", **settings),
        checkpoint=CheckpointConfig(type=checkpointer, save_iter=SAVE_EVERY, **(load or {})),
    )
    config.freeze()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("IMAGINAIRE_OUTPUT_ROOT", str(folder))
        move = misc.to
        # A copy, as a move between devices is: the checkpointer's thread relies on that.
        patch.setattr(misc, "to", lambda data, device=None, **_: copy.deepcopy(move(data, "cpu")))
        trainer = ImaginaireTrainer.__new__(ImaginaireTrainer)  # Its constructor starts NCCL.
        trainer.config, trainer.training_timer = config, misc.TrainingTimer()
        trainer.callbacks = group(config=config, trainer=trainer)
        trainer.checkpointer = (checkpointer or Checkpointer)(
            config.checkpoint, config.job, trainer.callbacks
        )
        try:
            trainer.train(model := model or Model(), data, data)
        finally:
            signal.alarm(0)
            trainer.checkpointer.finalize()
    assert ("train" in vars(trainer), config.trainer.max_iter) == (False, settings["max_iter"])
    return trainer, model


class TestConformance(Conformance):
    module = "corehooks.bridges.cosmos"
    host, page, micro_batches = "Cosmos", "cosmos.md", [2] * STEPS

    def launch(self, folder, members, optimizer=None):
        entries = {"ours": {"_target_": lambda: CosmosBridge(members)}}
        return train(folder, entries, model=Model(optimizer=optimizer))[1]

    def true_loss(self, model, batch):
        return model.training_step(batch, 0)[1]

    def saved_weights(self, folder, model):
        saved = [torch.load(path) for path in folder.rglob("iter_*.pt")]
        return {each["iteration"]: dict(each["model"]) for each in saved}

    def checkpoint(self, folder, iteration):
        return next(folder.rglob(f"iter_{iteration:09d}.pt"))


class Forgetful(Checkpointer):
    """Hands callbacks an empty dict on loading, as Cosmos's distributed checkpointer does."""

    def __init__(self, config, job, group):
        members = {name: getattr(group, name) for name in missing_hooks(None)}
        members["on_load_checkpoint"] = lambda model, state_dict: group.on_load_checkpoint(
            model, {}
        )
        super().__init__(config, job, types.SimpleNamespace(**members))


@pytest.mark.parametrize("checkpointer", [None, Forgetful])
@pytest.mark.parametrize("group", [cosmos.CallBackGroup, CallBackGroup])
def test_a_lazy_config_and_state_under_each_group_and_checkpointer(tmp_path, group, checkpointer):
    def run(name, max_iter):
        members = {"ema": L(callbacks.EMACallback)(decay=[0.5, 0.9]), "watcher": L(Watcher)()}
        entries = LazyDict({"ours": L(CosmosBridge)(callbacks=members)})
        trainer, _ = train(tmp_path / name, entries, group, None, checkpointer, max_iter=max_iter)
        return trainer.callbacks._callbacks[0].callbacks.state_dict()

    run("b", 3)
    assert_same(run("b", STEPS), run("a", STEPS))


@pytest.mark.parametrize("checkpointer", [None, Forgetful])
def test_a_resume_into_a_new_job_and_an_export(tmp_path, checkpointer):
    def run(name, **options):
        ema = callbacks.EMACallback(0.9)
        entries = {"ours": {"_target_": lambda: CosmosBridge([ema])}}
        train(tmp_path / name, entries, checkpointer=checkpointer, **options)
        return ema

    unbroken = run("a")
    third, last = (next(tmp_path.rglob(f"iter_00000000{n}.pt")) for n in (3, STEPS))
    resumed = run("b", load={"load_path": str(third), "load_training_state": True})
    assert_same(resumed.state_dict(), unbroken.state_dict())
    assert_same(read_weights(last, 0), dict(unbroken.ema.model_state_dict()))


def test_its_own_average_and_ours_are_named_as_a_conflict(tmp_path):
    entries = {"ours": {"_target_": lambda: CosmosBridge([callbacks.EMACallback()])}}
    with pytest.raises(ValueError, match="Cosmos's own EMA"):
        train(tmp_path, entries, model=Model(ema=True))


def test_a_save_on_pre_emption_reports_success(tmp_path):
    class PreEmpted(cosmos.Callback):
        def on_training_step_end(self, model, *arguments, iteration=0):
            optimizer, scheduler = model.init_optimizer_scheduler()
            scaler = torch.amp.GradScaler(enabled=False)
            self.trainer.checkpointer.save(model, optimizer, scheduler, scaler, iteration=iteration)
            self.trainer.checkpointer.finalize()
            sys.exit()

    recorder = Recorder("on_save_checkpoint_success", "on_app_end")
    entries = {
        "ours": {"_target_": lambda: CosmosBridge([recorder])},
        "end": {"_target_": PreEmpted},
    }
    with pytest.raises(SystemExit):
        train(tmp_path, entries)
    assert recorder.hooks == ["on_save_checkpoint_success", "on_app_end"]


class Custom(cosmos.Callback):
    def on_train_start(self, model, iteration=0):
        self.seen = self.config.trainer.max_iter, self.trainer

    def on_fork_event(self, value):
        self.value = value


def test_our_group_runs_cosmos_callbacks_unchanged(tmp_path):
    def entries(low_precision, ema):
        old = {"config": PLACEHOLDER, "trainer": PLACEHOLDER}
        return LazyDict(
            {
                "ema": L(ema)(),
                "low": L(low_precision)(update_iter=1, **old),
                "custom": L(Custom)(),
                "half": {"a": 1},
            }
        )

    theirs = entries(cosmos.LowPrecisionCallback, cosmos.EMAModelCallback)
    _, expected = train(tmp_path / "a", theirs, model=Model(torch.bfloat16, ema=True))
    mixed = entries(cosmos.LowPrecisionCallback, EMAModelCallback)
    ours = entries(callbacks.LowPrecisionCallback, EMAModelCallback)
    for name, config in (("b", theirs), ("c", mixed), ("d", ours)):
        with pytest.warns(Warning) as caught:
            trainer, model = train(
                tmp_path / name, config, CallBackGroup, Model(torch.bfloat16, ema=True)
            )
        messages = " ".join(str(each.message) for each in caught)
        assert "on_fork_event" in messages
        assert "'half' has no _target_" in messages
        assert ("needs no config= or trainer=" in messages) == (config is ours)
        assert_same(dict(model.state_dict()), dict(expected.state_dict()))
        trainer.callbacks.on_fork_event(5)
        assert (trainer.callbacks["custom"].seen, trainer.callbacks["custom"].value) == (
            (STEPS, trainer),
            5,
        )
    # Ours has updated before the checkpoint, where Cosmos's own is one step behind.
    ends = [
        torch.load(next((tmp_path / name).rglob("iter_000000003.pt")))["model"] for name in "ad"
    ]
    _, at_three = train(tmp_path / "e", theirs, model=Model(torch.bfloat16, ema=True), max_iter=3)
    assert_same(dict(ends[1]), dict(at_three.state_dict()))
    assert not torch.equal(ends[0]["ema.net-0-weight"], ends[1]["ema.net-0-weight"])


def test_cosmos_callbacks_run_in_our_trainer_and_the_bridge_has_all_of_their_hooks():
    assert missing_hooks(cosmos.Callback()) == missing_hooks(CosmosBridge([Watcher()])) == []
    assert len([name for name in dir(cosmos.Callback) if name.startswith("on_")]) == 28
    assert all(name in vars(CosmosBridge) for name in missing_hooks(None))
    CallbackGroup(
        [cosmos.IterationLoggerCallback(), cosmos.ProgressBarCallback()], require=CosmosHooks
    )
    model = Model(torch.bfloat16, ema=True)
    members = [cosmos.LowPrecisionCallback(None, None, 1), cosmos.EMAModelCallback()]
    Trainer(members, max_iter=2).fit(
        model, sgd, DATA, step=lambda m, data: m.training_step(data, 0)
    )
    assert model.ema.beta == pytest.approx((2 / 3) ** (model.ema.exp + 1))


@pytest.mark.parametrize("enabled", [False, True])
def test_a_model_whose_ema_contradicts_its_config(enabled):
    model = Model(ema=not enabled)
    model.config.ema.enabled = enabled
    with pytest.raises(ValueError, match=f"enabled is {enabled}"):
        EMAModelCallback().on_train_start(model)


def test_the_updater_matches_that_of_cosmos_and_runs_the_kernel(launches):
    source, ours, updater = small_model(torch.bfloat16), small_model(), FusedEMAUpdater()
    theirs = copy.deepcopy(ours)
    for each, target in ((updater, ours), (FastEmaModelUpdater(), theirs)):
        each.update_average(source, target, 0.9)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert len(launches) == 1
    before = copy.deepcopy(source.state_dict())
    updater.cache(source.parameters(), is_cpu=True)
    updater.copy_to(ours, source)
    assert_same(source[0].weight, ours[0].weight.bfloat16())
    perturb(source)
    updater.restore(source.parameters())
    assert_same(source.state_dict(), before)
    with pytest.raises(TypeError, match="float32"):
        updater.update_average(ours, source)
    with pytest.raises(ValueError, match=r"2\.bias, 2\.weight"):
        updater.update_average(source, ours[:1])
