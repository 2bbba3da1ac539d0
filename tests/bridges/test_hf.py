import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.profiler import profile, schedule
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer
from transformers.trainer_callback import CallbackHandler

from corehooks import FunctionCallback, FusedAdamW, read_weights
from corehooks.bridges.hf import HFBridge
from corehooks.callbacks import (
    EarlyStoppingCallback,
    EMACallback,
    GradClipCallback,
    ProfilerStepCallback,
)
from corehooks.testing import Recorder
from tests.bridges.conformance import (
    STEPS,
    Conformance,
    Watcher,
    score_in_a_fresh_process,
)
from tests.bridges.in_hf import DATA, Model, arguments, build
from tests.helpers import assert_same, cloned, python, torchrun


def wrapped(trainer):
    return {
        name
        for owner in (trainer, trainer.accelerator)
        for name, v in vars(owner).items()
        if hasattr(v, "__wrapped__")
    }


class TestConformance(Conformance):
    module, saves_the_average = "corehooks.bridges.hf", True
    host, page, micro_batches = "Hugging Face", "hugging-face.md", [2, 2, 1, 2, 2, 1, 2]

    def launch(self, folder, members, optimizer=None):
        trainer = build(folder, HFBridge(members), restore_callback_states_from_checkpoint=True)
        if optimizer is not None:
            trainer.optimizer = optimizer(list(trainer.model.parameters()))
            trainer.args.max_grad_norm, trainer.args.learning_rate = 0, 0.01
        trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
        return trainer.model

    def true_loss(self, model, batch):
        return model(**batch)["loss"]

    def saved_weights(self, folder, model):
        return {int(p.parent.name[11:]): load_file(p) for p in folder.glob("*/model.safetensors")}

    def checkpoint(self, folder, iteration):
        return folder / f"checkpoint-{iteration}"


def test_only_what_is_needed_is_wrapped_and_it_is_undone(tmp_path):
    during, trainer = [], build(tmp_path)
    before = wrapped(trainer)
    look = FunctionCallback(on_train_start=lambda: during.append(wrapped(trainer) - before))
    bridge = HFBridge([EMACallback(), look]).attach(trainer)
    trainer.train()
    assert during == [{"train", "evaluate", "predict", "save_model", "training_step"}]
    assert wrapped(trainer) - before == {"train", "evaluate", "predict", "save_model"}
    bridge.detach()
    assert wrapped(trainer) == before
    trainer.add_callback(HFBridge([EMACallback()]))
    with pytest.raises(RuntimeError, match=r"attach\(trainer\)"):
        trainer.train()


def test_evaluation_uses_the_average_also_after_training_and_on_several_data_sets(tmp_path):
    ema, recorder = EMACallback(0.9, apply_at_end=False), Recorder("on_validation_start")
    bridge = HFBridge([ema, recorder, EarlyStoppingCallback("eval_b_loss")])
    trainer = build(tmp_path, bridge, eval_dataset={"a": DATA[:8], "b": DATA})
    trainer.train()
    raw, result = cloned(trainer.model.state_dict()), trainer.evaluate()
    assert_same(cloned(trainer.model.state_dict()), raw)
    assert [len(call.arguments["dataloader_val"]) for call in recorder.calls] == [1 + 3] * 4
    bridge.detach()
    assert trainer.evaluate()["eval_b_loss"] != result["eval_b_loss"]
    trainer.model.load_state_dict(ema.ema.model_state_dict())
    assert trainer.evaluate()["eval_b_loss"] == result["eval_b_loss"]


def test_the_best_checkpoint_comes_back_with_its_average(tmp_path):
    # The first checkpoint counts as best here, as its loss is the greatest.
    best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }
    trainer = build(tmp_path, HFBridge([ema := EMACallback(0.9)]), **best)
    trainer.train()
    assert (ema.ema.num_updates, trainer.evaluate()["eval_loss"]) == (3, trainer.state.best_metric)


def test_state_is_written_before_older_checkpoints_are_rotated_away(tmp_path, monkeypatch):
    def die(**arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("transformers.trainer.rotate_checkpoints", die)
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path / "a", HFBridge([Watcher()]), save_total_limit=1).train()
    monkeypatch.undo()
    moved = (tmp_path / "a/checkpoint-3").rename(tmp_path / "moved")
    build(tmp_path / "b", HFBridge([watcher := Watcher()])).train(str(moved))
    assert (watcher.loaded, watcher.steps) == (3, STEPS)


def test_a_checkpoint_from_before_the_bridge_gets_a_warning(tmp_path):
    build(tmp_path, max_steps=3).train()
    with pytest.warns(UserWarning, match="'EMACallback' has no saved state"):
        build(tmp_path, HFBridge([ema := EMACallback()])).train(True)
    assert ema.ema.num_updates == STEPS - 3


def test_the_profiler_steps_once_a_step_with_a_range_for_each_micro_batch(tmp_path):
    with profile(schedule=schedule(wait=0, warmup=1, active=2, repeat=1)) as profiler:
        build(tmp_path, HFBridge([ProfilerStepCallback(profiler)])).train()
    assert profiler.step_num == STEPS
    assert [event.name for event in profiler.events()].count("microstep") == 2 + 1


def test_distilgpt2_in_bf16(tmp_path):
    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)(
        "An average of the weights is calmer than they are."
    )
    data = [{"input_ids": tokens.input_ids, "labels": tokens.input_ids}] * 4
    model, ema, recorder = (
        AutoModelForCausalLM.from_pretrained(name),
        EMACallback(0.5, apply_at_end=False),
        Recorder("on_before_backward"),
    )
    inputs = torch.tensor([tokens.input_ids])
    start = model(inputs, labels=inputs).loss.item()
    settings = {
        "max_steps": 3,
        "bf16": True,
        "learning_rate": 1e-4,
        "per_device_train_batch_size": 1,
    }
    args = arguments(tmp_path, save_strategy="no", eval_strategy="no", **settings)
    trainer = Trainer(model, args, train_dataset=data, callbacks=[HFBridge([ema, recorder])])
    trainer.train()
    with ema.ema.swapped():
        trainer.save_model(tmp_path / "averaged")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "averaged")
    assert_same(cloned(loaded.state_dict()), dict(ema.ema.model_state_dict()))
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert not torch.equal(loaded.lm_head.weight, model.lm_head.weight)
    assert loaded(inputs, labels=inputs).loss < start
    # This model divides by the window's tokens itself. Dropout explains the margin.
    assert recorder.calls[0].arguments["loss"].item() == pytest.approx(start, rel=0.2)


def test_predict_agrees_with_evaluate_and_leaves_the_raw_weights(tmp_path):
    trainer = build(tmp_path, HFBridge([EMACallback(0.9)]))
    trainer.train()
    raw = cloned(trainer.model.state_dict())
    assert trainer.predict(DATA).metrics["test_loss"] == trainer.evaluate()["eval_loss"]
    assert_same(cloned(trainer.model.state_dict()), raw)


@pytest.mark.parametrize("apply_at_end", [False, True])
def test_the_best_checkpoint_gives_its_score_in_a_fresh_process(tmp_path, apply_at_end):
    best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "loss",
        "greater_is_better": True,
    }
    trainer = build(tmp_path, HFBridge([EMACallback(0.9, apply_at_end=apply_at_end)]), **best)
    trainer.train()
    out = tmp_path / "final/model.safetensors"
    if apply_at_end:
        trainer.save_model(out.parent)
    else:
        python("-m", "corehooks", "export", trainer.state.best_model_checkpoint, out, "--ema")
    assert score_in_a_fresh_process(out, 5) == pytest.approx(trainer.state.best_metric, rel=1e-6)


def test_a_cast_for_evaluation_does_not_round_the_average(tmp_path):
    trainer = build(tmp_path, HFBridge([ema := EMACallback(0.9)]), bf16_full_eval=True)
    trainer.train()
    average = cloned(ema.ema.model_state_dict())
    trainer.evaluate()
    assert trainer.model.net[0].weight.dtype == torch.bfloat16
    assert_same(dict(ema.ema.model_state_dict()), average)


def test_evaluating_with_a_schedule_free_optimizer_changes_nothing(tmp_path):
    def run(strategy):
        settings = {"optim": "schedule_free_adamw", "lr_scheduler_type": "constant"}
        trainer = build(
            tmp_path, HFBridge([ema := EMACallback(0.5)]), eval_strategy=strategy, **settings
        )
        trainer.train()
        trainer.optimizer.eval()
        return [trainer.model.state_dict(), ema.ema.model_state_dict()]

    torch.testing.assert_close(run("steps"), run("no"))


def test_each_trial_of_a_search_has_its_own_average(tmp_path):
    ema, steps = EMACallback(0.9), []
    bridge = HFBridge([ema, FunctionCallback(on_train_end=lambda: steps.append(ema.ema.steps))])
    data = {"train_dataset": DATA, "eval_dataset": DATA}
    trainer = Trainer(
        args=arguments(tmp_path), model_init=lambda: Model(), callbacks=[bridge], **data
    )
    trainer.hyperparameter_search(
        lambda trial: {"learning_rate": trial.suggest_float("learning_rate", 0.01, 0.1)},
        n_trials=2,
        backend="optuna",
    )
    assert steps == [STEPS] * 2


def test_a_bridge_takes_only_its_own_trainer(tmp_path):
    class Outer(Trainer):
        def make_another(self):
            CallbackHandler([bridge], None, None, None, None).on_init_end(None, None, None)

    bridge, outer = (
        HFBridge([EMACallback()]),
        Outer(Model(), arguments(tmp_path, eval_strategy="no")),
    )
    outer.make_another()
    assert not wrapped(outer) & {"train", "evaluate"}


def test_fused_adamw_resumes_exactly_and_its_masters_export(tmp_path, launches):
    def run(resume):
        optimizer = FusedAdamW, {"lr": 0.05, "max_grad_norm": 0.5}
        settings = {"model": Model().bfloat16(), "optimizer": optimizer, "max_grad_norm": 0}
        trainer = build(
            tmp_path, HFBridge([ema := EMACallback(0.9, apply_at_end=False)]), **settings
        )
        trainer.train(resume)
        return [dict(trainer.model.state_dict()), trainer.optimizer.state_dict(), ema.state_dict()]

    unbroken = run(None)
    # Under a bridge no update is fused. Each has a parameter, its master and the average in a row.
    assert [(op, len(rows[0])) for op, rows in launches].count(("refresh", 3)) == STEPS
    assert_same(run(str(tmp_path / "checkpoint-3")), unbroken)
    masters = read_weights(tmp_path, masters=True)
    assert_same(masters["net.0.weight"], unbroken[1]["state"][0]["master_weight"])


def as_the_manual_says(args, **more):
    betas = args.adam_beta1, args.adam_beta2
    return FusedAdamW, {"lr": args.learning_rate, "betas": betas, "eps": args.adam_epsilon, **more}


@pytest.mark.filterwarnings("error:.*FusedAdamW")
def test_fused_adamw_trains_as_the_arguments_say(tmp_path):
    settings = {"weight_decay": 0.5, "adam_beta2": 0.9, "adam_epsilon": 1e-3, "warmup_steps": 2}
    theirs = build(tmp_path, max_grad_norm=0.5, **settings)
    optimizer = as_the_manual_says(theirs.args, max_grad_norm=0.5)
    ours = build(tmp_path, HFBridge(), optimizer=optimizer, max_grad_norm=0, **settings)
    theirs.train(), ours.train()
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"learning_rate=0\.05 \(it has 0\.001\)\. "),
        ({"lr": 0.05, "eps": 1e-6}, r"' adam_beta2=0\.95 \(it has 0\.999\)\. "),
        ({"lr": 0.05, "weight_decay": 0.1}, r"replaces FusedAdamW's weight_decay=0\.1 by 0\."),
        ({"lr": 0.05, "skip_spikes": 6}, r"TrainingArguments\(max_grad_norm=0\)"),
    ],
)
def test_an_optimizer_that_disagrees_with_the_arguments_is_refused(tmp_path, options, message):
    settings = {"adam_beta2": 0.95} if "eps" in options else {}
    with pytest.raises(ValueError, match=message):
        build(tmp_path, HFBridge(), optimizer=(FusedAdamW, options), **settings).train()


@pytest.mark.parametrize("clipper", ["optimizer", "callback"])
def test_the_trainers_clip_gives_way_to_ours_unless_it_was_set_otherwise(tmp_path, clipper):
    def train(**settings):
        options = {"lr": 0.05, "eps": 1.0, "max_grad_norm": 100 if clipper == "optimizer" else None}
        bridge = HFBridge([GradClipCallback(100) if clipper == "callback" else None])
        (model := Model()).net[2].weight.data *= 20  # For norms above 1.
        trainer = build(tmp_path, bridge, model=model, optimizer=(FusedAdamW, options), **settings)
        trainer.train()
        assert trainer.args.max_grad_norm == settings.get("max_grad_norm", 1)
        assert trainer.state.log_history[0]["grad_norm"] > 2
        return dict(model.state_dict())

    assert_same(train(), expected := train(max_grad_norm=0))
    assert_same(train(max_grad_norm=100), expected)
    with pytest.raises(ValueError, match=r"to 0\.5 before .* to 100"):
        train(max_grad_norm=0.5)


def test_a_weight_decay_that_a_built_optimizer_drops_is_refused(tmp_path):
    trainer = build(tmp_path, HFBridge(), max_steps=1, weight_decay=0.5)
    trainer.optimizer = FusedAdamW(trainer.model.parameters(), lr=0.05)
    with pytest.raises(ValueError, match=r"weight_decay=0\.5 \(it has 0\.01\)"):
        trainer.train()


def test_two_ranks(tmp_path):
    assert torchrun(2, __file__, tmp_path).stdout.count("passed") == 2


def test_early_stopping_in_a_run_without_evaluation_is_refused(tmp_path):
    trainer = build(tmp_path, HFBridge([EarlyStoppingCallback()]), eval_strategy="no")
    with pytest.raises(ValueError, match="this run never validates"):
        trainer.train()


if __name__ == "__main__":
    averages = [EMACallback(), EMACallback()]
    for resume, average in zip(
        (None, str(Path(sys.argv[1], "checkpoint-3"))), averages, strict=True
    ):
        build(sys.argv[1], HFBridge([average]), ddp_backend="gloo").train(resume)
        torch.distributed.barrier()
    assert_same(*(average.state_dict() for average in averages))
    print("passed")
