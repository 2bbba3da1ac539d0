import json
import sys

import pytest
import torch
from safetensors.torch import save_file

from corehooks import EMA, FusedAdamW, ops
from corehooks.cli import main
from corehooks.cli._bench import cases, measure, models, recipes
from tests.cli.models import NET, TRAINED


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(NET)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(measure, "_SAMPLE_SECONDS", 0)
    yield
    sys.modules.pop("net", None)


def report_of(*arguments):
    assert main(["bench", *arguments, "--json", "out/figures.json"]) == 0
    with open("out/figures.json") as file:
        return json.load(file)


@pytest.mark.parametrize(
    ("target", "dtype", "sizes"),
    [
        ("net.py:build", "fp32", (20, 16)),
        ("net:build", "bf16", (20, 12)),
        ("net:build", "fp16", (20, 16)),
    ],
)
def test_it_times_each_case_on_a_users_model(capsys, target, dtype, sizes):
    report = report_of(target, "--dtype", dtype)
    output, progress = capsys.readouterr()
    assert (report["trained_parameters"], report["backend"]) == (TRAINED, ops.backend())
    assert "4 frozen ones, and 3 buffers" in output
    ours = {row["case"]: row for row in report["results"] if row["contender"] == "corehooks"}
    assert list(ours) == ["EMA update", "Master copy", "Step", "Step, 16-bit state"]
    assert all(f"| {case} " in output and case in progress for case in ours)
    found = [ours[case]["bytes_per_parameter"] for case in ("Step", "Step, 16-bit state")]
    assert found == pytest.approx(sizes, abs=0.5)


@pytest.mark.parametrize("name", ["with_real_values", "adapter_on_a_huge_base"])
def test_other_ways_to_build(name):
    assert report_of(f"net.py:{name}")["trained_parameters"] == 4


def test_of_a_safetensors_file_only_the_header_is_read(tmp_path):
    state = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5)).state_dict()
    state |= {"training": torch.ones(7).bfloat16(), "packed": torch.ones(9, dtype=torch.int8)}
    save_file(state, file := tmp_path / "model.safetensors", {"format": "pt"})
    file.write_bytes(file.read_bytes()[: -sum(each.nbytes for each in state.values())])
    assert report_of(str(file))["trained_parameters"] == 20 + 10 + 7


def test_the_default_is_gpt2():
    assert cases.count_trained(models.gpt2()) == 124_439_808


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("net.py:huge", "will not fit. Its 536,887,296,000 trained parameters need"),
        ("net.py:bild", "Did you mean 'build'?"),
        ("net:bild", "Did you mean 'build'?"),
        ("nett:build", "there is no module 'nett'"),
        ("gone.py:build", "there is no file"),
        ("net.py", "MODEL must be file.py:function"),
        ("gone.safetensors", "No such file"),
        ("pointer.safetensors", "Git LFS"),
        ("net.py:frozen", "no parameter that is trained"),
        ("net.py:needs_arguments", "missing 1 required"),
        ("net.py:no_model", "must return a torch.nn.Module, not a int"),
        ("net.py:build --dtype int8", "--dtype must be one of"),
        ("net.py:build --device gpu", "--device must be cpu, cuda or cuda:N"),
        ("net.py:build --device cuda:99", "there is no cuda:99"),
        ("net.py:build --json .", "is a folder"),
    ],
)
def test_a_mistake_gets_one_line(tmp_path, capsys, arguments, message):
    (tmp_path / "pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1")
    assert main(["bench", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("EMA", lambda model, decay, **k: EMA(model, 0.9989, **k), "EMA update: the averages"),
        ("FusedAdamW", lambda p, lr, **k: FusedAdamW(p, lr), "Step: the exp_avg"),
        ("FusedAdamW", lambda p, lr, **k: FusedAdamW(p, 0, **k), "Step: the weights"),
    ],
)
def test_a_wrong_result_is_found_and_not_timed(monkeypatch, capsys, name, wrong, message):
    monkeypatch.setattr(recipes, name, wrong)
    assert main(["bench", "net.py:build", "--dtype", "bf16"]) == 1
    output, errors = capsys.readouterr()
    assert message in errors
    assert "Ratio" not in output


@pytest.mark.slow
def test_torch_compile_is_a_contender():
    report = report_of("net.py:with_real_values", "--dtype", "bf16", "--compile")
    assert sum(row["contender"] == "torch.compile" for row in report["results"]) == 4
