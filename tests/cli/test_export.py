import itertools
import sys
from argparse import Namespace

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from corehooks import FunctionCallback, FusedAdamW, Trainer, read_weights, reconstruct_ema
from corehooks.callbacks import EMACallback, EMASnapshotCallback
from corehooks.cli import main
from tests.helpers import assert_same, batches, mse, sgd, small_model
from tests.train.programs import job


def test_raw_and_averaged_weights_load_strictly(tmp_path):
    state, out = job.train(tmp_path, masters=True, save_iter=5), tmp_path / "new/out.pt"
    for options, expected in (([], state["model"]), (["--ema"], state["exports"][0])):
        assert main(["export", str(tmp_path / "step-00000012"), str(out), *options]) == 0
        assert_same(torch.load(out, weights_only=True), expected)
        job.Net().load_state_dict(torch.load(out))
    assert main(["export", str(tmp_path), str(out), "--ema", "2"]) == 2


def test_an_average_that_the_model_stores_in_another_form_is_refused(tmp_path, capsys):
    model = small_model()
    model.register_state_dict_post_hook(
        lambda module, state, *_: state.update(b=state.pop("0.bias"))
    )
    Trainer([EMACallback()], max_iter=1, checkpoint_dir=tmp_path).fit(
        model, sgd, batches(), step=mse
    )
    assert main(["export", str(tmp_path), str(tmp_path / "out.pt"), "--ema"]) == 2
    assert "stores 0.bias in another form" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", "out.pt"], "no checkpoint in nowhere"),
        (["run", "out.bin"], "ends in .pt or .safetensors"),
        (["run", "out.pt", "--ema"], "has no average"),
        (["run", "out.pt", "--masters"], "no master weights"),
        (["run", "out.pt", "--dtype", "int4"], "must be one of float32"),
        (["out.pt", "other.pt"], "is no checkpoint"),
        (["run/step-00000001", "out.pt"], "damaged: rank-0.pt is missing"),
        (["run", "RANK_FILE"], "is a part of run"),
        (["run", "out.pt/deeper.pt"], "cannot write"),
    ],
)
def test_a_mistake_gets_one_message_and_costs_no_file(
    tmp_path, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(tmp_path)
    Trainer(max_iter=2, checkpoint_dir="run", save_iter=1).fit(
        small_model(), sgd, batches(), step=mse
    )
    damaged, whole = sorted(tmp_path.glob("run/*/*/rank-0.pt"))
    damaged.unlink()
    arguments = [word.replace("RANK_FILE", str(whole)) for word in arguments]
    (tmp_path / "out.pt").write_text("older")
    assert main(["export", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "out.pt").read_text() == "older"


WRAPPERS = (torch.nn.DataParallel, checkpoint_wrapper, torch.compile)


@pytest.mark.parametrize("wrappers", list(itertools.permutations(WRAPPERS, 2)))
def test_exports_and_snapshots_of_wrapped_submodules_load_into_the_plain_model(tmp_path, wrappers):
    inner = small_model()
    inner[0].bias.requires_grad_(False)
    model = torch.nn.ModuleDict({"module": wrappers[0](wrappers[1](inner))})
    # The snapshots' averages come first here, but are not what --ema means.
    callbacks = [EMASnapshotCallback(tmp_path / "snapshots", 2), averaging := EMACallback(0.9)]
    for max_iter in (4, 8):
        trainer = Trainer(callbacks, max_iter=max_iter, checkpoint_dir=tmp_path / "run")
        trainer.fit(model, sgd, batches(), step=lambda _, batch: mse(inner, batch))

    def plain_state():
        return dict(torch.nn.ModuleDict({"module": inner}).state_dict())

    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out.pt"), "--ema"]) == 0
    with averaging.ema.swapped():
        assert_same(torch.load(tmp_path / "out.pt"), plain_state())
    with callbacks[0].ema.swapped(1):
        torch.testing.assert_close(reconstruct_ema(tmp_path / "snapshots", 0.1), plain_state())


@pytest.mark.parametrize("package", ["safetensors", "numpy"])
def test_a_package_that_safetensors_files_need_is_named(monkeypatch, capsys, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert main(["export", "run", "out.safetensors"]) == 2
    assert package in capsys.readouterr().err.partition("pip install")[2]


@pytest.mark.parametrize(
    "words",
    [
        "run out.pt --ema",
        "run --ema 0 out.pt",
        "--ema=0 run --dtype fp32 out.pt",
    ],
)
def test_options_may_stand_anywhere(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    trainer = Trainer([averaging := EMACallback(0.5)], max_iter=2, checkpoint_dir="run")
    trainer.fit(small_model(), sgd, batches(), step=mse)
    assert main(["export", *words.split()]) == 0
    assert_same(torch.load("out.pt"), dict(averaging.ema.model_state_dict()))


@pytest.mark.parametrize("masters", [True, "fused"])
def test_masters_and_another_dtype(tmp_path, masters):
    state, out = job.train(tmp_path, masters=masters), tmp_path / "out.pt"
    assert main(["export", str(tmp_path), str(out), "--masters"]) == 0
    exported = torch.load(out)
    assert_same(exported["body.0.weight"], state["optimizer"][1]["master_weight"])
    assert exported["second.weight"].data_ptr() == exported["first.weight"].data_ptr()
    assert_same(read_weights(tmp_path, masters=True, dtype="BF16"), state["model"])


def test_the_averages_that_other_trainers_leave_in_their_files(tmp_path):
    raw, average = ({"net.weight": torch.full([2], value)} for value in (1.0, 2.0))
    value, model = average["net.weight"], tmp_path / "checkpoints/model"
    wrapped = {"n_averaged": torch.tensor(3), "module.net.weight": value}
    files = {
        "torchvision.pth": {"model": raw, "model_ema": wrapped},
        "timm.pth.tar": {"state_dict": raw, "state_dict_ema": average, "args": Namespace(lr=1)},
        "nemo.ckpt": {"state_dict": raw},
        "nemo-EMA.ckpt": {"state_dict": average},
        "iter_000000001.pt": {"model": raw | {"ema.net-weight": value}},
        "checkpoints/model/iter_000000001.pt": raw | {"net_ema.weight": value},
    }
    model.mkdir(parents=True)
    for name, content in files.items():
        torch.save(content, tmp_path / name)
    for name in (*files, "checkpoints"):
        assert_same(read_weights(tmp_path / name, 0)["net.weight"], value)
    assert_same(read_weights(tmp_path / "nemo.ckpt"), raw)


def test_masters_of_what_an_applied_average_excludes(tmp_path):
    model, data = small_model(torch.bfloat16), batches(dtype=torch.bfloat16)
    optimizer = FusedAdamW(model.parameters())
    averaging = EMACallback(0.5, exclude="0.bias", apply_at_end=True)
    masters = {}

    def note_masters():
        for name, parameter in model.named_parameters():
            masters[name] = optimizer.state[parameter]["master_weight"].clone()

    stack = [averaging, FunctionCallback(on_training_step_end=note_masters)]
    Trainer(stack, max_iter=3).fit(model, optimizer, data, step=mse)
    stack = [averaging, FunctionCallback(on_train_start=lambda run: run.request_checkpoint())]
    Trainer(stack, max_iter=0, checkpoint_dir=tmp_path).fit(model, optimizer, data, step=mse)
    assert_same(read_weights(tmp_path, masters=True), masters)
