"""What a Lightning or Hugging Face run leaves behind: its model, its best file and its export."""

import shutil
from functools import partial
from pathlib import Path

import fsspec
import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import AsyncCheckpointIO, MixedPrecision
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, Trainer

from corehooks import CheckpointError, FunctionCallback, FusedAdamW, read_weights
from corehooks._torch.optimizers import master_pairs
from corehooks.bridges.hf import HFBridge
from corehooks.bridges.lightning import LightningBridge
from corehooks.callbacks import BestCheckpointCallback, EMACallback
from corehooks.cli import main
from tests.bridges.conformance import files_in
from tests.bridges.in_hf import Model, arguments, build
from tests.bridges.in_lightning import QUIET, Module, loader
from tests.helpers import assert_same, cloned, perturb


def lightning(folder, *ours, **settings):
    saver = ModelCheckpoint(folder, save_last=True)
    return pl.Trainer(callbacks=[LightningBridge(ours), saver], max_epochs=3, **QUIET, **settings)


def masters_of(model, optimizer):
    masters = {id(parameter): master for parameter, master in master_pairs(optimizer)}
    return {n: masters[id(p)] for n, p in model.named_parameters(remove_duplicate=False)}


def test_resuming_a_finished_run_ends_with_the_average_too(tmp_path):
    models = Module(), Module()
    for model, path in zip(models, (None, tmp_path / "last.ckpt"), strict=True):
        trainer = lightning(tmp_path, EMACallback(0.9, apply_at_end=True))
        trainer.fit(model, loader(), loader(2), ckpt_path=path)
    assert_same(*(model.state_dict() for model in models))


def test_a_save_after_testing_another_checkpoint_has_that_ones_raw_weights(tmp_path):
    trainer = lightning(tmp_path, EMACallback(0.9, apply_at_end=True), precision="bf16-true")
    trainer.callbacks.append(ModelCheckpoint(tmp_path, "{epoch}", save_top_k=-1))
    trainer.fit(model := Module(partial(FusedAdamW, lr=0.05)), loader(), loader(2))
    trainer.test(model, loader(2), ckpt_path=tmp_path / "epoch=0.ckpt", verbose=False)
    trainer.save_checkpoint(tmp_path / "new.ckpt")
    assert_same(read_weights(tmp_path / "new.ckpt"), read_weights(tmp_path / "epoch=0.ckpt"))


def test_a_pinned_file_is_safe_from_saves_that_write_in_place(tmp_path, monkeypatch):
    # As a move does when the temporary folder is on another disk.
    monkeypatch.setattr(shutil, "move", shutil.copyfile)
    pin = FunctionCallback(
        on_validation_end=lambda run: run.iteration == 5 and run.pin_checkpoint()
    )
    lightning(tmp_path, pin).fit(Module(), loader(), loader(2))
    assert torch.load(*tmp_path.glob("pinned/*/step-5.ckpt"))["global_step"] == 5


def test_lightnings_export_of_a_compiled_part_with_tied_masters(tmp_path):
    model = Module(FusedAdamW)
    model.twin = model.net[0]
    names = list(model.state_dict())
    model.net = torch.compile(model.net, backend="eager")
    trainer = lightning(
        tmp_path, averaging := EMACallback(0.9, apply_at_end=False), precision="bf16-true"
    )
    trainer.fit(model, loader(), loader(2))
    for options, expected in (
        ({"ema": 0}, averaging.ema.model_state_dict()),
        ({"masters": True}, masters_of(model, trainer.optimizers[0])),
    ):
        found = read_weights(tmp_path / "last.ckpt", **options)
        assert_same(found, dict(zip(names, expected.values(), strict=True)))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gpt_neox", {}),
        ("mixtral", {"num_key_value_heads": 2, "num_local_experts": 2}),
    ],
)
def test_hugging_faces_export_of_tensors_that_it_ties_renames_or_splits(tmp_path, kind, options):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = AutoConfig.for_model(kind, num_attention_heads=2, **sizes, **options)
    model, averaging = (
        AutoModelForCausalLM.from_config(config).bfloat16(),
        EMACallback(0.9, apply_at_end=False),
    )
    trainer = Trainer(
        model,
        arguments(tmp_path, max_steps=2, eval_strategy="no", max_grad_norm=0),
        train_dataset=[{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))],
        callbacks=[HFBridge([averaging])],
        optimizer_cls_and_kwargs=(FusedAdamW, {"lr": 0.05}),
    )
    trainer.train()
    for found, expected in (
        (read_weights(tmp_path, 0), averaging.ema.model_state_dict()),
        (read_weights(tmp_path, masters=True), masters_of(model, trainer.optimizer)),
    ):
        assert_same(found, dict(expected))
        AutoModelForCausalLM.from_config(config).load_state_dict(found)


def test_gpt2s_tied_head_is_exported_and_stays_tied(tmp_path):
    config = AutoConfig.for_model("gpt2", vocab_size=32, n_embd=16, n_layer=1, n_head=2)
    model, averaging = (
        AutoModelForCausalLM.from_config(config),
        EMACallback(0.9, apply_at_end=False),
    )
    data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]
    args = arguments(tmp_path, max_steps=2, eval_strategy="no")
    Trainer(model, args, train_dataset=data, callbacks=[HFBridge([averaging])]).train()
    assert_same(read_weights(tmp_path), dict(model.state_dict()))
    config.save_pretrained(out := tmp_path / "averaged")
    assert main(["export", str(tmp_path), str(out / "model.safetensors"), "--ema"]) == 0
    loaded = AutoModelForCausalLM.from_pretrained(out)
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_same(dict(loaded.state_dict()), dict(averaging.ema.model_state_dict()))


def test_a_second_run_in_the_folder_leaves_the_first_ones_best_alone(tmp_path):
    found, best = [], BestCheckpointCallback()
    for rate in (0.05, 0.001):
        lightning(tmp_path, best).fit(Module(partial(FusedAdamW, lr=rate)), loader(), loader(2))
        found.append((best.path, read_weights(best.path)))
    for path, weights in found:
        assert_same(read_weights(path), weights)


def test_a_second_run_of_hugging_face_leaves_the_first_ones_best_alone(tmp_path):
    def train(rate):
        build(tmp_path, HFBridge([best := BestCheckpointCallback()]), learning_rate=rate).train()
        return best.path

    before = files_in(pinned := train(0.05))
    assert files_in(train(0.001)) != before == files_in(pinned)


@pytest.mark.parametrize(
    ("settings", "step"),
    [
        ({"save_strategy": "best", "metric_for_best_model": "loss"}, 6),
        ({"eval_on_start": True}, 0),
    ],
)
def test_the_best_is_saved_where_hugging_face_would_drop_the_request(tmp_path, settings, step):
    def score(run, iteration):
        run.record("mine", iteration != step)

    best = BestCheckpointCallback("mine", mode="min")
    bridge = HFBridge([FunctionCallback(on_validation_start=score), best])
    trainer = build(tmp_path, bridge, greater_is_better=True, **settings)  # So, step 3.
    trainer.train()
    assert best.iteration == step
    assert read_weights(best.path)


def test_start_from_is_scored_before_training_and_starts_each_trial(tmp_path):
    perturb(source := Model())
    averaging = EMACallback(1.0, start_from=source)
    trainer = build(tmp_path, HFBridge([averaging]), max_steps=1)
    assert trainer.evaluate()["eval_loss"] == build(tmp_path, model=source).evaluate()["eval_loss"]
    trainer.model_init = lambda: Model()
    for _ in range(2):
        trainer.train()
        assert_same(dict(averaging.ema.model_state_dict()), dict(source.state_dict()))


@pytest.mark.parametrize("only_weights", [False, True])
def test_lightning_tests_the_best_checkpoint_at_its_score(tmp_path, only_weights):
    saver = ModelCheckpoint(tmp_path, monitor="score", save_weights_only=only_weights)
    trainer = pl.Trainer(
        callbacks=[LightningBridge([EMACallback(0.9)]), saver], max_epochs=2, **QUIET
    )
    trainer.fit(Module(), loader(), loader(2))
    (result,) = trainer.test(dataloaders=loader(2), ckpt_path="best", verbose=False)
    assert result["score"] == pytest.approx(saver.best_model_score.item())


def fail_after_step_5(iteration):
    if iteration == 5:
        raise ZeroDivisionError


def test_lightning_tests_the_average_of_a_fit_that_failed(tmp_path):
    failing, model = FunctionCallback(on_training_step_end=fail_after_step_5), Module()
    trainer = lightning(tmp_path, EMACallback(0.5), failing)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(model, loader(), loader(2))
    raw = cloned(model.state_dict())
    tested, validated = (each(model, loader(2)) for each in (trainer.test, trainer.validate))
    assert tested == validated
    assert_same(cloned(model.state_dict()), raw)


@pytest.mark.parametrize("applies", [None, False])
def test_hugging_face_saves_the_average_of_a_run_that_failed(tmp_path, applies):
    averaging = EMACallback(0.5, apply_at_end=applies)
    failing = FunctionCallback(on_training_step_end=fail_after_step_5)
    trainer = build(tmp_path, HFBridge([averaging, failing]))
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    trainer.save_model(tmp_path / "final")
    expected = averaging.ema.model_state_dict() if applies is None else trainer.model.state_dict()
    assert_same(load_file(tmp_path / "final/model.safetensors"), dict(expected))


def test_hugging_faces_best_model_has_its_score_if_only_models_are_saved(tmp_path):
    settings = {"save_only_model": True, "load_best_model_at_end": True, "max_steps": 6}
    trainer = build(tmp_path, HFBridge([EMACallback(0.9)]), **settings)
    trainer.train()
    assert build(tmp_path, model=trainer.model).evaluate()["eval_loss"] == trainer.state.best_metric


def test_lightnings_best_checkpoint_in_a_store_outlasts_its_rotation(tmp_path):
    def run(epochs, **options):
        def score(run, iteration):
            run.record("my_loss", {5: 3, 10: 1}.get(iteration, 2))

        best = BestCheckpointCallback("my_loss")
        bridge = LightningBridge([FunctionCallback(on_validation_start=score), best])
        trainer = pl.Trainer(callbacks=[bridge, ModelCheckpoint(url)], max_epochs=epochs, **QUIET)
        trainer.fit(Module(), loader(), loader(2), **options)
        return best, trainer.checkpoint_callback.best_model_path

    url, store = f"memory://{tmp_path.name}", fsspec.filesystem("memory")
    best, _ = run(4, ckpt_path=run(3)[1])
    assert [Path(each).name for each in store.glob(f"{url}/pinned/*/*.ckpt")] == ["step-10.ckpt"]
    assert torch.load(store.open(best.path))["global_step"] == 10
    store.rm(url, recursive=True)
    assert best.path is None


def test_a_best_checkpoint_is_refused_where_lightning_saves_in_the_background(tmp_path):
    trainer = lightning(tmp_path, BestCheckpointCallback(), plugins=[AsyncCheckpointIO()])
    with pytest.raises(ValueError, match=r"could not keep a checkpoint\. AsyncCheckpointIO"):
        trainer.fit(Module(), loader(), loader(2))


def test_skip_spikes_behind_lightnings_clip_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"skip_spikes.*gradient_clip_val"):
        lightning(tmp_path, gradient_clip_val=1).fit(
            Module(partial(FusedAdamW, skip_spikes=6)), loader()
        )


def test_the_error_for_a_damaged_state_hides_the_password(tmp_path):
    url = f"memory://me:s3cr3t@{tmp_path.name}/run.ckpt"
    (trainer := lightning(tmp_path, EMACallback())).fit(model := Module(), loader(), loader(2))
    saved = torch.load(tmp_path / "last.ckpt")
    saved["corehooks"]["0"]["checksum"] += 1
    with fsspec.open(url, "wb") as file:
        torch.save(saved, file)
    with pytest.raises(CheckpointError, match=r"memory://\*\*\*@"):
        trainer.test(model, loader(2), ckpt_path=url)


@pytest.mark.parametrize("stage", ["test", "validate"])
def test_a_checkpoint_in_a_new_module_scores_its_average_and_spares_the_first(tmp_path, stage):
    saver = ModelCheckpoint(tmp_path, monitor="score", mode="max")  # An early one.
    bridge = LightningBridge([EMACallback(0.9)])
    trainer = pl.Trainer(callbacks=[bridge, saver], max_epochs=3, **QUIET)
    trainer.fit(first := Module(), loader(), loader(2))
    before = cloned(first.state_dict())
    (scores,) = getattr(trainer, stage)(Module(), loader(2), saver.best_model_path, verbose=False)
    assert scores["score"] == saver.best_model_score
    assert_same(dict(first.state_dict()), before)


def test_a_best_checkpoint_is_refused_if_no_epoch_is_validated(tmp_path):
    trainer = lightning(tmp_path, BestCheckpointCallback(), check_val_every_n_epoch=4)
    with pytest.raises(ValueError, match="never validates"):
        trainer.fit(Module(), loader(), loader(2))


def test_an_export_of_hugging_faces_folder_passes_over_nan(tmp_path):
    def poison(model, iteration):
        if iteration == 3:
            model.net[0].weight.data.fill_(torch.nan)

    bridge = HFBridge([FunctionCallback(on_training_step_end=poison)])
    build(tmp_path, bridge, max_steps=6, save_steps=2).train()
    with pytest.warns(UserWarning, match="checkpoint-6 holds NaN"):
        assert_same(read_weights(tmp_path), read_weights(tmp_path / "checkpoint-2"))
    shutil.rmtree(tmp_path / "checkpoint-2")
    with pytest.raises(CheckpointError, match="no finite checkpoint"):
        read_weights(tmp_path)


@pytest.mark.parametrize("by_scaler", [False, True])
def test_a_skipped_batch_leaves_batch_norm_usable_under_lightning(tmp_path, by_scaler):
    model = Module() if by_scaler else Module(partial(FusedAdamW, max_grad_norm=1))
    scaling = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 1.0))
    trainer, data = (
        lightning(tmp_path, EMACallback(0.9), plugins=[scaling] * by_scaler),
        [*loader()],
    )
    model.net.insert(1, torch.nn.BatchNorm1d(8))
    data[1] = data[1][0] * torch.nan, data[1][1]
    trainer.fit(model, torch.utils.data.DataLoader(data, None))
    assert model.net.eval()(data[0][0]).isfinite().all()
