import gc
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from olmo_core.data import DataLoaderBase
from olmo_core.data.utils import get_labels
from olmo_core.distributed import parallel
from olmo_core.distributed.checkpoint import load_model_and_optim_state
from olmo_core.distributed.utils import get_rank, get_world_size
from olmo_core.eval import Evaluator
from olmo_core.nn.transformer import TransformerConfig
from olmo_core.optim import AdamWConfig, LinearWithWarmup, SkipStepAdamWConfig
from olmo_core.train import Duration, TrainerConfig
from olmo_core.train.callbacks import (
    Callback,
    CheckpointerCallback,
    EvaluatorCallback,
    ModelMergeCallback,
)
from olmo_core.train.common import LoadStrategy, StepSkipRange
from olmo_core.train.train_module import TransformerDataParallelConfig, TransformerTrainModuleConfig

from corehooks import FunctionCallback, FusedAdamW, read_weights
from corehooks.bridges.olmo import OlmoBridge
from corehooks.callbacks import BestCheckpointCallback, EMACallback
from corehooks.testing import Recorder
from tests.bridges.conformance import FUSED_ADAMW, SAVE_EVERY, STEPS, Conformance, Watcher, files_in
from tests.helpers import assert_same, cloned, torchrun
from tests.train.programs.job import is_dtensor, whole

LENGTH = 8
TOKENS = torch.randint(32, (5, 3, LENGTH), generator=torch.Generator().manual_seed(0))
# OLMo-core's save at step 0 takes an empty optimizer step, which only torch's AdamW counts.
NO_SAVE_AT_ZERO = {"pre_train_checkpoint": False}


class Loader(DataLoaderBase):
    total_batches = len(TOKENS)

    def state_dict(self):
        return {"batches_processed": self.batches_processed, "epoch": self._epoch}

    def load_state_dict(self, state):
        self.batches_processed, self._epoch = state["batches_processed"], state["epoch"]

    def reshuffle(self, epoch=None, **options):
        self._epoch = epoch

    def _iter_batches(self):
        return ({"input_ids": tokens} for tokens in TOKENS[self.batches_processed :])

    def get_mock_batch(self):
        return {"input_ids": TOKENS[0]}


class Silent(Evaluator):
    def update_metrics(self, batch, ce_loss, logits): ...
    def reset_metrics(self): ...

    def compute_metrics(self):
        return {"score": torch.tensor(0.5)}


def config_of(make):
    def optimizer(groups, **settings):
        return make(groups[0]["params"])

    return type("Config", (AdamWConfig,), {"optimizer": staticmethod(lambda: optimizer)})()


@pytest.fixture(autouse=True)
def quick_collections():
    """OLMo-core collects garbage all the time, which need not go through the imported modules."""
    gc.freeze()
    yield
    gc.unfreeze()


def fit(folder, bridge, *others, saver=None, scheduler=None, optim=None, dp=None, **settings):
    options = {"scheduler": scheduler, "dp_config": dp, "max_grad_norm": settings.pop("clip", None)}
    config = TransformerConfig.llama_like(d_model=16, vocab_size=32, n_layers=1, n_heads=2)
    # Three sequences in micro-batches of two: OLMo-core ends each window with its batch.
    module = TransformerTrainModuleConfig(
        2 * LENGTH, LENGTH, optim or AdamWConfig(lr=0.01), **options
    ).build(config.build(), device=torch.device("cpu"))
    ranks = get_world_size()
    evaluator = Silent(name="held out", batches=[{"input_ids": TOKENS[0]}])
    callbacks = {
        "checkpointer": CheckpointerCallback(
            **{"save_interval": SAVE_EVERY, "max_checkpoints": None, **(saver or {})}
        ),
        "evaluator": EvaluatorCallback([evaluator], eval_interval=3),
        "corehooks": bridge,
        **{str(index): other for index, other in enumerate(others)},
    }
    settings |= {"max_duration": Duration.steps(STEPS), "metrics_collect_interval": 2}
    trainer = TrainerConfig(str(folder), device="cpu", callbacks=callbacks, **settings).build(
        module,
        Loader(
            work_dir=folder,
            global_batch_size=4 * LENGTH * ranks,
            dp_world_size=ranks,
            dp_rank=get_rank(),
        ),
    )
    try:
        trainer.eval_checkpoints() if "checkpoints_to_eval" in settings else trainer.fit()
    finally:  # After an error OLMo-core leaves its save running, which a real job's exit awaits.
        for thread in threading.enumerate():
            if thread.name.startswith("AsyncCheckpointExecutor"):
                thread.join()
    assert not {"model_forward", "save_checkpoint"} & {*vars(module), *vars(trainer)}
    return trainer


class TestConformance(Conformance):
    module = "corehooks.bridges.olmo"
    host, page, micro_batches = "OLMo-core", "olmo-core.md", [2] * STEPS

    def launch(self, folder, members, optimizer=None):
        settings = {"optim": config_of(optimizer), "saver": NO_SAVE_AT_ZERO} if optimizer else {}
        return fit(folder, OlmoBridge(members), **settings).train_module.model

    def true_loss(self, model, batch):
        logits, labels = model(batch["input_ids"]), get_labels({"input_ids": batch["input_ids"]})
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    def saved_weights(self, folder, model):
        saved = {}
        for path in folder.glob("step*"):
            load_model_and_optim_state(path / "model_and_optim", model)
            saved[int(path.name[4:])] = cloned(model.state_dict())
        return saved

    def checkpoint(self, folder, iteration):
        return folder / f"step{iteration}"


class Logger(Callback):
    def log_metrics(self, step, metrics):
        self.seen = {**getattr(self, "seen", {}), **metrics}


def test_metrics_pass_both_ways(tmp_path):
    def edit(metrics):
        metrics["added"] = 1.0

    recording = FunctionCallback(on_after_forward=lambda run: run.record("mine", 2.0))
    fit(tmp_path / "a", OlmoBridge([recording]), alone := Logger())
    assert alone.seen["mine"] == 2
    members = [FunctionCallback(on_before_log_metrics=edit), recorder := Recorder("on_log_metrics")]
    fit(tmp_path / "b", OlmoBridge(members), logger := Logger())
    rows = [call.arguments["metrics"] for call in recorder.calls]
    assert {"train/CE loss", "eval/held out/score", "added"} <= {
        name for row in rows for name in row
    }
    assert {"added", "train/loss", "val/loss"} <= set(logger.seen)


def test_priorities_ephemeral_blocking_and_async_saves(tmp_path):
    def block(run, iteration):
        (run.block_ephemeral_checkpoints if iteration < 5 else run.unblock_ephemeral_checkpoints)(
            block
        )

    recorder = Recorder("on_save_checkpoint_success")
    bridge = OlmoBridge([FunctionCallback(on_training_step_end=block, priority=50), recorder])
    trainer = fit(tmp_path, bridge, saver={"ephemeral_save_interval": 1, "save_async": True})
    assert [call.arguments["iteration"] for call in recorder.calls] == [0, 3, 5, 6, 7]
    assert (bridge.priority, next(iter(trainer.callbacks))) == (50, "corehooks")
    assert bridge.callbacks.run.last_checkpoint.endswith("step7")


def test_a_skipped_step_is_not_averaged(tmp_path):
    fit(tmp_path, OlmoBridge([ema := EMACallback()]), steps_to_skip=[StepSkipRange(2, 4)])
    assert ema.ema.num_updates == STEPS - 2


def test_the_model_merger_scores_its_own_average(tmp_path, monkeypatch):
    def score(self):
        scored.append(cloned(watcher.model.state_dict()))
        return {"score": torch.tensor(0.5)}

    monkeypatch.setattr(Silent, "compute_metrics", score)
    scored, watcher = [], Watcher()
    look = FunctionCallback(on_train_start=lambda model: setattr(watcher, "model", model))
    merger = ModelMergeCallback(merge_step=5, merge_last_n_steps=2, enabled=True)
    fit(tmp_path, OlmoBridge([EMACallback(0.9), watcher, look]), merger)
    merged = {
        name: (weight + watcher.after[5][name]) / 2 for name, weight in watcher.after[4].items()
    }
    torch.testing.assert_close(scored[1], merged)
    assert_same(scored[2], watcher.validated[6])


def test_each_checkpoint_is_scored_with_its_own_average_or_else_its_own_weights(tmp_path):
    fit(tmp_path, OlmoBridge([EMACallback(0.9)]))
    fit(tmp_path / "plain", Logger())
    seen, paths = (
        [],
        [
            str(tmp_path / name)
            for name in ("step3", "plain/step6", "step6", "step7/model_and_optim")
        ],
    )
    look = FunctionCallback(
        on_validation_step_start=lambda model: seen.append(cloned(model.state_dict()))
    )
    with pytest.warns(UserWarning, match="no (saved state|average)"):
        fit(tmp_path / "scores", OlmoBridge([EMACallback(0.9), look]), checkpoints_to_eval=paths)
    expected = [read_weights(*each) for each in ((paths[0], 0), (paths[1],), (paths[2], 0))]
    # The folder model_and_optim lacks the callbacks' state, and so has only the raw weights.
    assert_same(seen, [*expected, read_weights(tmp_path, raw=True)])


def test_the_count_of_tokens_is_not_copied_to_the_models_device(tmp_path, monkeypatch):
    moved, to = [], torch.Tensor.to

    def note(tensor, *arguments, **options):
        moved.append(sys._getframe(1).f_globals["__name__"])
        return to(tensor, *arguments, **options)

    monkeypatch.setattr(torch.Tensor, "to", note)
    recorder = Recorder("on_before_backward")
    fit(tmp_path, OlmoBridge([recorder]))
    assert recorder.calls and moved and OlmoBridge.__module__ not in moved


def test_the_logged_rate_is_that_of_the_step(tmp_path):
    recorder = Recorder("on_log_metrics")
    fit(tmp_path, OlmoBridge([recorder]), scheduler=LinearWithWarmup(warmup=4))
    rows = [call.arguments["metrics"] for call in recorder.calls]
    ours, theirs = (
        {row["iteration"]: row[name] for row in rows if name in row}
        for name in ("optim/lr", "optim/LR (group 0)")
    )
    assert len(ours) > 2
    assert ours == pytest.approx({step: theirs[step] for step in ours})


@pytest.mark.parametrize(("every", "left"), [(3, {0, 3, 6, 7}), (100, {0, 6, 7})])
def test_a_new_best_leaves_no_checkpoint_behind(tmp_path, every, left):
    score = FunctionCallback(on_validation_start=lambda run: run.record("mine", -run.iteration))
    best = BestCheckpointCallback("mine", mode="min")
    fit(tmp_path, OlmoBridge([score, best]), saver={"save_interval": every, "save_async": False})
    assert {int(path.name[4:]) for path in tmp_path.glob("step*")} == left
    assert list(map(str, tmp_path.glob("pinned/*/step-*"))) == [best.path]


def test_a_run_that_overwrites_another_leaves_its_best_alone(tmp_path):
    def train(rate):
        settings = {"save_overwrite": True, "load_strategy": LoadStrategy.never}
        bridge = OlmoBridge([best := BestCheckpointCallback()])
        fit(tmp_path, bridge, optim=AdamWConfig(lr=rate), saver={"save_async": False}, **settings)
        return best.path

    before = files_in(pinned := train(0.01))
    assert files_in(train(0.001)) != before == files_in(pinned)


@pytest.mark.parametrize("skipped", [0, 2])
def test_a_step_that_we_skip_leaves_its_real_norm_in_the_trainers_window(tmp_path, skipped):
    skipping = FunctionCallback(
        on_check_step=lambda step, iteration: step.skip(iteration == skipped)
    )
    optim = SkipStepAdamWConfig(rolling_interval_length=8)
    trainer = fit(tmp_path, OlmoBridge([skipping]), optim=optim, clip=1.0)
    norms = trainer.train_module.optim._grad_norms
    assert len(norms) == STEPS
    assert min(norms) > 0


def test_skip_spikes_behind_its_clip_is_refused(tmp_path):
    optim = config_of(partial(FusedAdamW, skip_spikes=6))
    with pytest.raises(ValueError, match=r"OLMo-core clips.*skip_spikes"):
        fit(tmp_path, OlmoBridge(), optim=optim, clip=1.0)


def test_a_step_that_its_own_optimizer_skips_is_not_averaged(tmp_path):
    def spike(optimizer, iteration):
        optimizer.latest_loss = torch.tensor(1e6 if iteration == 4 else 1.0 + iteration % 2)

    def keep_first_weights(model):
        watcher.after[0] = cloned(model.state_dict())

    watcher, ema = Watcher(), EMACallback()
    spiking = FunctionCallback(on_train_start=keep_first_weights, on_before_optimizer_step=spike)
    members = [spiking, watcher, ema]
    fit(tmp_path, OlmoBridge(members), optim=SkipStepAdamWConfig(rolling_interval_length=4))
    moved = [
        not all(map(torch.equal, watcher.after[t].values(), watcher.after[t - 1].values()))
        for t in range(1, STEPS + 1)
    ]
    assert not moved[4]
    assert ema.ema.num_updates == sum(moved) > 3


def test_two_fsdp2_ranks(tmp_path):
    assert torchrun(2, __file__, tmp_path).stdout.count("passed") == 2


def on_two_ranks(folder):
    def train(name, optim, *members, **settings):
        bridge = OlmoBridge([ema := EMACallback(0.5), *members])
        dp = TransformerDataParallelConfig("fsdp")
        parallel._WORLD_MESH = None  # OLMo-core expects one run in a process.
        saver = {"save_async": False, **NO_SAVE_AT_ZERO}
        trainer = fit(folder / name, bridge, optim=optim, dp=dp, saver=saver, **settings)
        weights = dict(trainer.train_module.model.state_dict())
        assert all(map(is_dtensor, weights.values()))
        return whole([weights, dict(ema.ema.model_state_dict())])

    ours = config_of(partial(FUSED_ADAMW, max_grad_norm=1e9))
    unbroken = train("a", ours)
    assert_same(train("b", ours, load_path=str(folder / "a/step3")), unbroken)
    assert_same(read_weights(folder / "b", 0), unbroken[1])
    theirs = train("c", AdamWConfig(lr=0.01))
    switched = train("d", ours, load_path=str(folder / "c/step3"))
    torch.testing.assert_close([unbroken, switched], [theirs, theirs], rtol=1e-5, atol=1e-5)
    print("passed")


if __name__ == "__main__":
    gc.freeze()
    torch.distributed.init_process_group("gloo")
    on_two_ranks(Path(sys.argv[1]))
