"""Runs the lines of docs/other-libraries.md and docs/hosts/accelerate.md as they stand."""

import re

import ema_pytorch
import pytest
import torch
from diffusers import UNet2DModel
from diffusers.training_utils import EMAModel
from hydra.utils import instantiate
from lightning.pytorch.callbacks import EMAWeightAveraging
from schedulefree import AdamWScheduleFree
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.optim import swa_utils

import corehooks
from bench.peers import timm_class
from corehooks import FunctionCallback, Trainer, build_callbacks
from corehooks.bridges.lightning import LightningBridge
from corehooks.callbacks import EMACallback, SamplingCallback
from tests.bridges import in_lightning
from tests.helpers import ROOT, assert_same, batches, cloned, mse, sgd, small_model, torchrun

PAGE = (ROOT / "docs/other-libraries.md").read_text()
ROWS = re.findall(r"(?m)^\| ([\w-]+) \| `(.*)` \| `(.*)` \|$", PAGE)
NAMES = {name: getattr(corehooks, name) for name in corehooks.__all__} | vars(swa_utils)
NAMES |= {"EMAModel": EMAModel, "ModelEmaV3": timm_class(), "EMA": ema_pytorch.EMA}
NAMES |= {"EMACallback": EMACallback, "EMAWeightAveraging": EMAWeightAveraging}
HALF = 125


def update(library, theirs, model, step):
    if library == "diffusers":
        theirs.step(model.parameters())
    elif library == "timm":
        theirs.update(model, step if theirs.use_warmup else None)
    else:
        theirs.update_parameters(model) if library == "torch" else theirs.update()


def average_of(library, theirs, model):
    if library == "diffusers":
        return dict(zip(dict(model.named_parameters()), theirs.shadow_params, strict=True))
    state = (theirs.ema_model if library == "ema-pytorch" else theirs.module).state_dict()
    return {name: tensor for name, tensor in state.items() if tensor.is_floating_point()}


@pytest.mark.parametrize("form", [lambda theirs: theirs, lambda theirs: theirs.state_dict()])
@pytest.mark.parametrize(("library", "had", "line"), [r for r in ROWS if r[0] != "Lightning"])
def test_half_a_run_goes_on_in_ours(library, had, line, form):
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))
    theirs, steps = eval(had, {**NAMES, "model": model}), iter(range(1, 999))

    def train(*callbacks):
        following = FunctionCallback(
            on_training_step_end=lambda: update(library, theirs, model, next(steps))
        )
        Trainer([*callbacks, following], max_iter=HALF).fit(model, sgd, batches(), step=mse)

    train()
    train(ours := eval(line, {**NAMES, "theirs": form(theirs), "step": HALF}))
    expected, found = average_of(library, theirs, model), ours.ema.model_state_dict()
    torch.testing.assert_close(
        {name: found[name] for name in expected}, expected, rtol=0, atol=1e-6
    )
    assert not torch.allclose(found["0.weight"], ours.state_dict()["raw"]["0.weight"], atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*(no saved state|the following callbacks)")
def test_half_a_run_of_lightnings_goes_on_in_ours(tmp_path):
    assert len(ROWS) == 8
    ((_, had, line),) = (row for row in ROWS if row[0] == "Lightning")
    fit, settings = in_lightning.fit, {"accumulate_grad_batches": 1, "batches": 3}
    expected = fit(tmp_path / "a", eval(had, NAMES), max_steps=6, **settings).lightning_module
    fit(tmp_path / "b", eval(had, NAMES), max_steps=3, **settings)
    theirs = corehooks.read_weights(tmp_path / "b/step=3.ckpt", 0)
    assert not torch.equal(
        theirs["net.0.bias"], corehooks.read_weights(tmp_path / "b/step=3.ckpt")["net.0.bias"]
    )
    for name, max_steps in (("b", 6), ("fresh", 6)):
        ours = fit(
            tmp_path / name, LightningBridge([eval(line, NAMES)]), max_steps=max_steps, **settings
        )
        found = ours.lightning_module.state_dict()
        torch.testing.assert_close(found, expected.state_dict(), rtol=0, atol=1e-6)


def test_a_unet_under_accelerate_on_two_ranks(tmp_path):
    page, ends = (ROOT / "docs/hosts/accelerate.md").read_text(), []
    unet, *scripts = re.findall(r"(?s)```python\n(.*?)```", page)
    (tmp_path / "unet.py").write_text(unet)
    for script in scripts:
        (tmp_path / "train.py").write_text(script)
        for _ in ("unbroken", "from step 3"):
            torchrun(2, "train.py", cwd=tmp_path, ACCELERATE_USE_CPU="1")
            ends.append(cloned(UNet2DModel.from_pretrained(tmp_path / "averaged").state_dict()))
    assert_same(ends, [ends[0]] * 4)
    assert len(list((tmp_path / "state").glob("random_states_*"))) == 2
    assert torch.load(tmp_path / "state/custom_checkpoint_0.pkl")["steps"] == 3
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    for tag in ("samples/raw", "samples/ema"):
        assert {image.step for image in board.Images(tag)} == {3, 6}


def test_a_schedule_free_optimizer_under_our_trainer(tmp_path):
    def run(folder=None, max_iter=8, **validation):
        torch.manual_seed(0)
        model, averaging = small_model(), EMACallback(0.5)
        optimizer = AdamWScheduleFree(model.parameters(), 0.05)
        every = {"validation_iter": 2} if validation else {}
        trainer = Trainer([averaging], max_iter=max_iter, checkpoint_dir=folder, **every)
        trainer.fit(model, optimizer, batches(), step=mse, **validation)
        assert not optimizer.param_groups[0]["train_mode"]
        return [dict(model.state_dict()), dict(averaging.ema.model_state_dict())]

    torch.testing.assert_close(run(val_loader=batches(1)), unbroken := run())
    run(tmp_path, 4)
    assert_same(run(tmp_path), unbroken)


def test_what_hydra_instantiates():
    ema = {"_target_": "corehooks.callbacks.EMACallback", "_convert_": "all", "decay": [0.5, 0.9]}
    for build in (instantiate, build_callbacks):
        trainer = Trainer(build({"ema": ema, "progress": None}), max_iter=1)
        trainer.fit(small_model(), sgd, batches(), step=mse)
        assert [each.ema.steps for each in trainer.callbacks] == [1]


def test_a_schedule_free_optimizer_is_sampled_as_it_is_validated():
    def train(*callbacks):
        model = small_model()
        model.load_state_dict(start)
        Trainer(callbacks, max_iter=4, validation_iter=2).fit(
            model, AdamWScheduleFree(model.parameters()), batches(), step=mse, val_loader=batches(1)
        )
        return model.state_dict()

    start, sampled, scored = small_model().state_dict(), [], []
    watch = FunctionCallback(
        on_validation_step_start=lambda model: scored.append(cloned(model.state_dict())),
        on_log_media=lambda: None,
    )
    sampling = SamplingCallback(lambda model: sampled.append(cloned(model.state_dict())) or "", 2)
    torch.testing.assert_close(train(watch, sampling), train())
    torch.testing.assert_close(sampled, scored)
