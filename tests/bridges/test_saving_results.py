"""Unusual saves and loads under Lightning and Hugging Face still give the weights they promise."""

import lightning.pytorch as pl
import pytest
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning

from corehooks import CheckpointError, read_weights
from corehooks.bridges.hf import HFBridge
from corehooks.bridges.lightning import LightningBridge
from corehooks.callbacks import EMACallback
from corehooks.cli import main
from tests.bridges import in_hf, in_lightning
from tests.bridges.test_peft import TOKENS, base
from tests.helpers import assert_same, cloned


class Module(in_lightning.Module):
    """Remembers the weights that it started with, last trained and last scored."""

    def on_train_start(self):
        self.first = cloned(self.state_dict())

    def on_train_batch_end(self, *arguments):
        self.raw = cloned(self.state_dict())

    def on_validation_batch_end(self, *arguments):
        self.scored = cloned(self.state_dict())


def bridge(**options):
    return LightningBridge([EMACallback(0.5, **options)])


def fit(folder, model, *callbacks, epochs=2, validates=True, ckpt_path=None):
    trainer = pl.Trainer(
        callbacks=list(callbacks),
        max_epochs=epochs,
        default_root_dir=folder,
        num_sanity_val_steps=0,
        **in_lightning.QUIET,
    )
    validation = in_lightning.loader(1) if validates else None
    trainer.fit(model, in_lightning.loader(), validation, ckpt_path=ckpt_path)
    return trainer


def stored(path):
    return dict(torch.load(path, weights_only=False)["state_dict"])


def newest(trainer):
    return trainer.checkpoint_callback.best_model_path


def test_a_hook_that_rebuilds_the_state_dict_saves_the_average(tmp_path):
    class Rebuilding(Module):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = self.state_dict()

    path = newest(fit(tmp_path, model := Rebuilding(), bridge()))
    assert_same(stored(path), model.scored)
    assert_same(read_weights(path, raw=True), model.raw)


def test_two_bridges_both_put_their_averages_into_a_checkpoint(tmp_path):
    bridges = bridge(exclude="net.0"), bridge(exclude=["net.[1-9]*"])
    path = newest(fit(tmp_path, model := Module(), *bridges))
    assert_same(stored(path), model.scored)
    assert_same(read_weights(path, raw=True), model.raw)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_views_of_a_weight_are_all_saved_from_the_average(tmp_path, is_interrupted):
    def split(layer, state, prefix, metadata):
        state[f"{prefix}q"], state[f"{prefix}k"] = state.pop(f"{prefix}weight").chunk(2)

    class Interrupt(pl.Callback):
        def on_train_epoch_end(self, trainer, module):
            trainers.append(trainer)
            if is_interrupted:
                raise OSError

    model, trainers = Module(), []
    model.net[0].register_state_dict_post_hook(split)
    if is_interrupted:
        with pytest.raises(OSError):
            fit(tmp_path, model, bridge(), Interrupt())
        trainers[0].save_checkpoint(path := tmp_path / "after.ckpt")
    else:
        path = newest(fit(tmp_path, model, bridge()))
    assert_same(stored(path), model.scored)


def test_a_save_in_a_validation_resumes_exactly_and_leaves_the_average_in_the_model(tmp_path):
    class Saving(Module):
        def on_validation_start(self):
            self.trainer.save_checkpoint(tmp_path / f"{self.global_step}.ckpt")

    fit(tmp_path / "plain", plain := Module(), bridge())
    fit(tmp_path, model := Saving(), bridge())
    assert_same((model.raw, model.scored), (plain.raw, plain.scored))
    assert_same(stored(tmp_path / "10.ckpt"), model.scored)
    assert_same(read_weights(tmp_path / "10.ckpt", raw=True), model.raw)


@pytest.mark.parametrize("callbacks", [list, lambda: [EMACallback(0.5, exclude="net.0")]])
def test_a_save_after_fit_resumes_from_the_raw_weights_with_other_callbacks(tmp_path, callbacks):
    fit(tmp_path, model := Module(), bridge()).save_checkpoint(path := tmp_path / "after.ckpt")
    with pytest.warns(UserWarning, match="saved"):
        fit(tmp_path, resumed := Module(), LightningBridge(callbacks()), epochs=3, ckpt_path=path)
    assert_same(resumed.first, model.raw)


@pytest.mark.parametrize("validates", [False, True])
def test_testing_a_checkpoint_gives_an_immature_average_only_if_it_was_scored(tmp_path, validates):
    model, slow = Module(), LightningBridge([EMACallback(0.999)])
    with pytest.warns(UserWarning, match="starting copy"):
        trainer = fit(tmp_path, model, slow, validates=validates)
    trainer.test(model, in_lightning.loader(1), ckpt_path=newest(trainer), verbose=False)
    assert_same(cloned(model.state_dict()), model.scored if validates else model.raw)


def pruning():
    options = {"amount": 0.3, "use_lottery_ticket_hypothesis": False}
    return ModelPruning("l1_unstructured", parameter_names=["weight"], **options)


def test_a_pruned_model_ends_and_is_saved_with_its_pruned_average(tmp_path):
    path = newest(fit(tmp_path, model := Module(), bridge(), pruning()))
    assert (model.net[0].weight == 0).any()
    assert torch.equal(model.net[0].bias, model.scored["net.0.bias"])
    assert torch.equal(stored(path)["net.0.bias"], model.scored["net.0.bias"])


def test_pruning_that_ends_before_the_average_is_applied_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match=r"reparametrized net\.0\.weight_orig"):
        fit(tmp_path, Module(), pruning(), bridge())


def test_a_weights_only_file_is_not_passed_off_as_the_raw_weights(tmp_path, capsys):
    def saved(**options):
        saver = ModelCheckpoint(tmp_path / str(len(options)), save_weights_only=True)
        return newest(fit(tmp_path, model := Module(), bridge(**options), saver)), model

    path, model = saved()
    assert_same(read_weights(path), model.scored)
    assert main(["export", path, str(tmp_path / "out.pt")]) == 0
    assert "the average that validation scores" in capsys.readouterr().out
    with pytest.raises(CheckpointError, match="weights alone"):
        read_weights(path, raw=True)
    path, model = saved(apply_at_end=False)
    assert_same(read_weights(path, raw=True), model.raw)


def train(folder, model, *theirs, **settings):
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    settings = {"max_steps": 4, "save_steps": 4, "eval_steps": 4, **settings}
    trainer = transformers.Trainer(
        model,
        in_hf.arguments(folder, learning_rate=0.03, **settings),
        train_dataset=data,
        eval_dataset=data[:2],
        callbacks=[HFBridge([EMACallback(0.5)]), *theirs],
    )
    for callback in theirs:
        callback.trainer = trainer
    trainer.train()
    return trainer


def test_save_only_model_is_not_passed_off_as_the_raw_weights(tmp_path):
    train(tmp_path, model := base(), save_only_model=True)
    assert_same(read_weights(tmp_path), cloned(model.state_dict()))
    with pytest.raises(CheckpointError, match="weights alone"):
        read_weights(tmp_path, raw=True)


def test_an_output_folder_with_a_final_model_still_has_the_raw_weights(tmp_path):
    trainer = train(tmp_path, model := base())
    trainer.save_model()
    trainer.save_state()
    assert_same(read_weights(tmp_path), cloned(model.state_dict()))
    assert_same(read_weights(tmp_path, raw=True), read_weights(tmp_path / "checkpoint-4", raw=True))


def test_a_model_that_is_saved_during_an_evaluation_is_the_one_that_was_scored(tmp_path):
    class Save(transformers.TrainerCallback):
        def on_evaluate(self, *arguments, **options):
            self.trainer.save_model(tmp_path / "best")

    train(tmp_path, model := base(), Save())
    loaded = type(model).from_pretrained(tmp_path / "best")
    assert_same(cloned(loaded.state_dict()), cloned(model.state_dict()))


def test_a_model_whose_files_have_other_names_is_read_by_its_own(tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 2}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads))
    train(tmp_path, model)
    assert_same(read_weights(tmp_path), cloned(model.state_dict()))
