import pytest
import torch

from corehooks import Trainer
from corehooks.callbacks import EMACallback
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
        (["run/step-00000001", "out.pt"], "damaged: rank-0.pt is missing"),
        (["run", "run/step-00000002/rank-0.pt"], "is a part of run"),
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
    (tmp_path / "run/step-00000001/rank-0.pt").unlink()
    (tmp_path / "out.pt").write_text("older")
    assert main(["export", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "out.pt").read_text() == "older"
