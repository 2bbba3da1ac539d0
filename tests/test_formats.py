"""What a release stored must open in every later one. Never regenerate tests/formats: add to it."""

import copy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from corehooks import FusedAdamW, MasterWeightOptimizer, Trainer, reconstruct_ema
from corehooks.bridges.cosmos import CosmosBridge
from corehooks.callbacks import (
    BestCheckpointCallback,
    EarlyStoppingCallback,
    EMACallback,
    EMASnapshotCallback,
)
from corehooks.testing import Recorder
from tests import pickled, pickled_2, pickled_3, pickled_4
from tests.helpers import assert_same, batches, mse, python, small_model

STORED = Path(__file__).parent / "formats/1"


def train(folder):
    model = small_model(torch.bfloat16)
    model[2].bias.requires_grad_(False)
    optimizer = MasterWeightOptimizer(model.parameters(), torch.optim.AdamW)
    callbacks = [EMACallback(0.9, 3, apply_at_end=False), EarlyStoppingCallback("train/loss", 9)]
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


def bridge_of(folder, own_folder):
    """All bridges store the same two forms, and this one runs without its host."""
    bridge = CosmosBridge({"ema": EMACallback(0.9), "recorder": Recorder("on_load_checkpoint")})
    if own_folder:
        job, checkpoint = SimpleNamespace(path_local=folder), SimpleNamespace(type="distributed")
        bridge.config = SimpleNamespace(job=job, checkpoint=checkpoint)
    return bridge


@pytest.mark.parametrize("own_folder", [False, True])
def test_format_1_of_a_bridges_state(own_folder):
    folder, model = STORED / "bridge", small_model()
    expected = torch.load(folder / "expected.pt", weights_only=True)
    embedded = {} if own_folder else torch.load(folder / "embedded.pt", weights_only=True)
    bridge = bridge_of(folder, own_folder)
    bridge.on_load_checkpoint(model, embedded)
    bridge.on_load_checkpoint_end(model, 3)
    bridge.on_train_start(model, 3)
    ema = bridge.callbacks["ema"].ema
    (loaded,) = bridge.callbacks["recorder"].arguments_of("on_load_checkpoint")
    assert ema.num_updates == 3
    assert_same(dict(ema.model_state_dict()), expected["averaged"])
    assert_same(loaded["state_dict"], expected["extras"])
    bridge.on_app_end()


def test_objects_that_the_first_release_pickled_train_on():
    folder = STORED.with_name("1-pickles")
    result = pickled.go_on(torch.load(folder / "objects.pt", weights_only=False))
    expected = torch.load(folder / "expected.pt", weights_only=True)
    torch.testing.assert_close(result.pop("trained"), expected.pop("trained"))
    assert_same(result, expected)


def test_an_optimizer_that_the_first_release_pickled_with_its_scheduler_trains_on():
    objects = torch.load(STORED.with_name("1-optimizer") / "scheduler.pt", weights_only=False)
    assert (objects[2].num_updates, objects[3].get_last_lr()) == (4, [pickled_3.RATE / 2])
    twins = pickled_3.make_with_a_scheduler()
    for twin, stored in zip(twins, objects, strict=True):
        twin.load_state_dict(copy.deepcopy(stored.state_dict()))
    assert_same(*(pickled_3.go_on_with_a_scheduler(*each) for each in (objects, twins)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["1-optimizer/scheduler.pt", "2-pickles/group.pt"])
def test_a_pickle_opens_in_a_process_that_has_not_imported_us(name):
    program = "import sys, torch; print(*map(type, torch.load(sys.argv[1], weights_only=False)))"
    assert "corehooks." in python("-c", program, STORED.parent / name).stdout


def train_with_a_teacher(folder, max_iter):
    model, averaging = small_model(torch.bfloat16), EMACallback(0.9, apply_at_end=False)
    model.insert(1, torch.nn.BatchNorm1d(8).bfloat16())
    optimizer, best = FusedAdamW(model.parameters(), max_grad_norm=1), BestCheckpointCallback()

    def step(model, batch):
        return mse(model, [batch[0], averaging.ema.module(own_buffers=True).train()(-batch[0])])

    data = batches(dtype=torch.bfloat16)
    trainer = Trainer([averaging, best], max_iter=max_iter, checkpoint_dir=folder)
    trainer.fit(model, optimizer, data, step=step, val_loader=data, val_step=mse)
    states = [model.state_dict(), optimizer.state_dict(), averaging.state_dict()]
    return [*map(dict, states), best.best, sorted(trainer.run.kept)]


@pytest.mark.parametrize("name", ["plain", "packed"])
def test_format_2_of_checkpoints_with_fused_adamw_a_teacher_and_a_pin(tmp_path, name):
    folder = shutil.copytree(STORED.with_name("2") / name, tmp_path / "run")
    expected = torch.load(STORED.with_name("2") / "expected.pt", weights_only=True)
    torch.manual_seed(99)
    assert_same(train_with_a_teacher(folder, 4), expected)


def test_format_3_of_checkpoints(tmp_path):
    folder = shutil.copytree(STORED.with_name("3"), tmp_path / "run")
    expected = torch.load(folder / "expected.pt", weights_only=True)
    torch.manual_seed(99)
    assert_same(train_with_a_teacher(folder, 4), expected)


def optimizer_in_16_bits():
    model = small_model(torch.bfloat16)
    options = {"moment_dtype": torch.bfloat16, "master_weights": False, "skip_spikes": 6}
    return model, FusedAdamW(model.parameters(), **options)


def test_format_2_of_fused_adamws_state():
    """Its next step is stored too, as a resume must get the same random bits."""
    stored = torch.load(STORED.with_name("3-optimizer") / "adamw.pt", weights_only=True)
    model, optimizer = optimizer_in_16_bits()
    model.load_state_dict(stored["model"])
    optimizer.load_state_dict(stored["optimizer"])
    assert_same(optimizer.state_dict(), stored["optimizer"])
    for parameter, gradient in zip(model.parameters(), stored["gradients"], strict=True):
        parameter.grad = gradient
    optimizer.step()
    assert_same(dict(model.state_dict()), stored["model_after_a_step"])


@pytest.mark.parametrize(
    ("release", "name"),
    [*((2, n) for n in pickled_2.CASES), *((r, n) for r in (3, 4) for n in pickled_3.CASES)],
)
@pytest.mark.parametrize("pickled_again", [False, True])
def test_objects_that_later_releases_pickled_train_on(
    tmp_path, monkeypatch, release, name, pickled_again
):
    monkeypatch.chdir(tmp_path)
    folder = STORED.with_name(f"{release}-pickles")
    objects = torch.load(folder / f"{name}.pt", weights_only=False)
    if pickled_again:
        torch.save(objects, "again.pt")
        objects = torch.load("again.pt", weights_only=False)
    expected = torch.load(folder / f"{name}.expected.pt", weights_only=True)
    assert_close(pickled_3.CASES[name][1](*objects), expected)


@pytest.mark.parametrize("name", pickled_3.OPTIMIZERS)
def test_format_3_with_each_optimizer_trains_on(tmp_path, name):
    folder = shutil.copytree(STORED.with_name("3-optimizers") / name, tmp_path / "run")
    torch.manual_seed(99)
    assert_close(pickled_3.train(name, folder, 5), torch.load(folder / "expected.pt"))


def test_a_checkpoint_without_its_frozen_parameters_trains_on(tmp_path):
    folder = shutil.copytree(STORED.with_name("4-frozen"), tmp_path / "run")
    assert_close(pickled_4.tune(folder, 5), torch.load(folder / "expected.pt"))
    assert sorted(path.name for path in folder.glob("step-*")) == ["step-00000003", "step-00000005"]


def assert_close(actual, expected):
    """Nested state with text in it. AdamW's last bit depends on the maths library."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        actual, expected = [actual[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)
    elif isinstance(expected, str):
        assert actual == expected
    else:
        torch.testing.assert_close(actual, expected)


def bridge_with_a_best_checkpoint():
    bridge = CosmosBridge({"best": BestCheckpointCallback()})
    bridge.config = SimpleNamespace(job=SimpleNamespace(path_local="."))
    return bridge


def test_version_1_of_best_json(tmp_path, monkeypatch):
    """Step 2 was saved before it was validated, so only the record knows that it is the best."""
    monkeypatch.chdir(shutil.copytree(STORED.with_name("2-best"), tmp_path / "run"))
    path, model = "checkpoints/iter_000000002.pt", small_model()
    bridge = bridge_with_a_best_checkpoint()
    bridge.on_load_checkpoint(model, torch.load(path, weights_only=True))
    bridge.on_load_checkpoint_end(model, 2, path)
    bridge.on_train_start(model, 2)
    best = bridge.callbacks["best"]
    assert (best.best, best.iteration, bridge.callbacks.run.kept) == (0.25, 2, {2})
    assert Path(best.path).samefile(path)
    bridge.on_app_end()
