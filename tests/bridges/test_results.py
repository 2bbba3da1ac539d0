"""Each way to get the weights out of a run reproduces the score that the run logged."""

from dataclasses import dataclass
from functools import partial

import lightning.pytorch as pl
import peft
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from safetensors.torch import load_file

from corehooks import FunctionCallback, Trainer, read_weights
from corehooks.bridges.hf import HFBridge
from corehooks.bridges.lightning import LightningBridge
from corehooks.callbacks import BestCheckpointCallback, EMACallback
from corehooks.cli import main
from tests.bridges import in_hf, in_lightning
from tests.bridges.test_peft import TOKENS, base, lora
from tests.helpers import assert_same, batches, cloned, mse, small_model

STEPS, EVERY = 12, 3
VALIDATION = batches(1)


@dataclass
class Finished:
    model: torch.nn.Module
    scores: dict  # By step, as they were logged.
    checkpoints: dict  # By step.
    best: object
    load: object  # The trainer's own loader, from a checkpoint to a model.
    new: object
    score: object


def rate_of(step):
    """It grows too high, so that the best checkpoint is not the last."""
    return 1.0 if step < STEPS // 2 else 12.0


def adam_and_schedule(parameters):
    optimizer = torch.optim.Adam(parameters, 0.03)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, rate_of)


def under_trainer(folder, averaging):
    def note(metrics, iteration):
        if "val/loss" in metrics:
            scores[iteration] = metrics["val/loss"]

    def load(checkpoint):
        scorer = Trainer([EMACallback(0.5)], max_iter=1)
        scorer.validate(model := small_model(), VALIDATION, step=mse, checkpoint=checkpoint)
        return model

    torch.manual_seed(0)
    model, scores, best = small_model(), {}, BestCheckpointCallback()
    optimizer, schedule = adam_and_schedule(model.parameters())
    trainer = Trainer(
        [averaging, best, FunctionCallback(on_log_metrics=note)],
        max_iter=STEPS,
        validation_iter=EVERY,
        save_iter=EVERY,
        checkpoint_dir=folder,
    )
    trainer.fit(model, optimizer, batches(), step=mse, scheduler=schedule, val_loader=VALIDATION)
    saved = {int(path.name[5:]): path for path in folder.glob("step-*")}
    return Finished(
        model, scores, saved, best.path, load, small_model, lambda m: mse(m, VALIDATION[0])
    )


class Module(in_lightning.Module):
    def configure_optimizers(self):
        optimizer, schedule = adam_and_schedule(self.parameters())
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def under_lightning(folder, averaging):
    class Note(pl.Callback):
        def on_validation_end(self, trainer, module):
            scores[trainer.global_step] = trainer.callback_metrics["score"].item()

    model, scores = Module(), {}
    saver = ModelCheckpoint(folder, "{step}", monitor="score", save_top_k=-1)
    pl.Trainer(
        callbacks=[LightningBridge([averaging]), saver, Note()],
        max_steps=STEPS,
        val_check_interval=EVERY,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        **in_lightning.QUIET,
    ).fit(model, in_lightning.loader(STEPS), in_lightning.loader(1))
    saved = {int(path.stem[5:]): path for path in folder.glob("step=*")}
    load, best = Module.load_from_checkpoint, saver.best_model_path
    return Finished(model, scores, saved, best, load, Module, lambda m: mse(m.net, VALIDATION[0]))


def under_hugging_face(folder, averaging, new=base, load=None):
    model, data = new(), [{"input_ids": row, "labels": row} for row in TOKENS]
    settings = {"max_steps": STEPS, "metric_for_best_model": "loss", "learning_rate": 0.03}
    trainer = transformers.Trainer(
        model,
        in_hf.arguments(folder, eval_steps=EVERY, save_steps=EVERY, **settings),
        train_dataset=data[4:],  # It overfits, so that the best checkpoint is not the last.
        eval_dataset=data[:4],
        callbacks=[HFBridge([averaging])],
    )
    trainer.train()
    history = trainer.state.log_history
    scores = {each["step"]: each["eval_loss"] for each in history if "eval_loss" in each}
    saved = {int(path.name[11:]): path for path in folder.glob("checkpoint-*")}
    return Finished(
        model,
        scores,
        saved,
        trainer.state.best_model_checkpoint,
        load or transformers.LlamaForCausalLM.from_pretrained,
        new,
        lambda m: m.eval()(input_ids=TOKENS[:4], labels=TOKENS[:4]).loss,
    )


with_an_adapter = partial(
    under_hugging_face,
    new=lambda: peft.get_peft_model(base(), lora()),
    load=lambda checkpoint: peft.PeftModel.from_pretrained(base(), checkpoint),
)
TRAINERS = {
    "Trainer": under_trainer,
    "Lightning": under_lightning,
    "Hugging Face": under_hugging_face,
    "Hugging Face with an adapter": with_an_adapter,
}


def with_weights(run, weights):
    model = run.new()
    if isinstance(model, peft.PeftModel):
        peft.set_peft_model_state_dict(model, weights)
    else:
        model.load_state_dict(weights)
    return model


def exported(run, checkpoint, out):
    assert main(["export", str(checkpoint), str(out)]) == 0
    return with_weights(run, load_file(out))


@pytest.mark.parametrize("name", TRAINERS)
def test_each_way_out_reproduces_the_logged_score(tmp_path, capsys, name):
    run = TRAINERS[name](tmp_path / "averaged", EMACallback(0.5))
    raw = TRAINERS[name](tmp_path / "raw", EMACallback(0.5, apply_at_end=False))
    last, best = run.scores[STEPS], min(run.scores.values())
    assert best < last
    assert raw.scores == run.scores
    assert run.score(run.model).item() == pytest.approx(last, rel=1e-6)
    for checkpoint, logged in ((run.checkpoints[STEPS], last), (run.best, best)):
        for model in (
            run.load(checkpoint),
            with_weights(run, read_weights(checkpoint)),
            exported(run, checkpoint, tmp_path / "out.safetensors"),
        ):
            assert run.score(model).item() == pytest.approx(logged, rel=1e-6)
        assert "the average that validation scores" in capsys.readouterr().out

    of_raw = raw.score(raw.model).item()
    assert of_raw != pytest.approx(last, rel=1e-6)
    for weights in (
        read_weights(run.checkpoints[STEPS], raw=True),
        read_weights(raw.checkpoints[STEPS]),
    ):
        assert run.score(with_weights(run, weights)).item() == pytest.approx(of_raw, rel=1e-6)


def test_a_rate_finder_in_the_middle_of_a_run_does_not_roll_the_model_back(tmp_path):
    class Later(LearningRateFinder):
        def on_fit_start(self, trainer, module): ...

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    def note(model):
        seen.append(cloned(averaging.ema.model_state_dict()))

    model, averaging, seen = in_lightning.Module(), EMACallback(0.5), []
    model.lr = 0.05
    bridge = LightningBridge([averaging, FunctionCallback(on_training_step_end=note)])
    finder = Later(num_training_steps=5, update_attr=False)
    pl.Trainer(
        callbacks=[bridge, finder], max_epochs=3, default_root_dir=tmp_path, **in_lightning.QUIET
    ).fit(model, in_lightning.loader())
    assert_same(cloned(model.state_dict()), seen[-1])
    assert averaging.ema.steps > 5
