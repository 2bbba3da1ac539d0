import json
import re
import sys

import pytest
import torch

from corehooks import EMA, FusedAdamW, ops
from corehooks._step.skipping import AsyncFlag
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


def test_each_time_has_its_spread(capsys):
    rows = report_of("net.py:build")["results"]
    line = re.search(r"\| Master copy .*", capsys.readouterr().out)[0]
    assert re.findall(r"([\d.]+) \((\d+%)\)", line) == [
        (f"{row['seconds'] * 1e3:.3f}", f"{row['spread']:.0%}")
        for row in rows
        if row["case"] == "Master copy"
    ]


def test_a_model_that_is_too_large_is_timed_on_a_share(monkeypatch, capsys):
    whole = cases.bytes_needed(models.gpt2(), False, measure.CPU)
    monkeypatch.setattr(measure, "free_bytes", lambda device: whole // 5)
    report = report_of()
    timed, names = report["timed_parameters"], report["timed_tensors"]
    assert report["trained_parameters"] == 124_439_808 > 10 * timed
    assert timed == sum(models.gpt2()[name].numel() for name in names)
    output = capsys.readouterr().out
    assert f"the times are of {timed / 124_439_808:.2%} of it" in output
    assert f"{timed:,} trained parameters in {len(names)} tensors" in output


@pytest.mark.parametrize("stride", [2, 6, 12, 24])
def test_a_share_has_the_models_mix_of_tensors_from_all_its_depth(stride):
    layout = models.gpt2(layers=96)  # Each has 12 tensors.
    del layout["wte.weight"]
    share = dict(models.shares(layout))[stride]
    assert cases.count_trained(share) * stride == pytest.approx(cases.count_trained(layout), 0.01)
    quarters = [int(name.split(".")[1]) // 24 for name in share if name.startswith("h.")]
    assert [quarters.count(each) for each in range(4)] == pytest.approx([288 / stride] * 4, abs=3)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [cases.step, cases.step_with_16_bit_state])
def test_a_card_has_a_later_step_to_run_while_the_host_waits_for_a_flag(monkeypatch, case):
    sent, later_steps = [], []
    send, read = AsyncFlag.__init__, AsyncFlag.is_set

    def sending(flag, tensor):
        sent.append(flag)
        send(flag, tensor)

    def reading(flag):
        later_steps.append(len(sent) - 1 - sent.index(flag))
        return read(flag)

    def race(runs, rounds, device):
        monkeypatch.setattr(AsyncFlag, "is_set", reading)
        for _ in range(6):
            runs[cases.OURS]()
        return dict.fromkeys(runs, measure.Timing(1.0, 0.0))

    monkeypatch.setattr(AsyncFlag, "__init__", sending)
    monkeypatch.setattr(cases, "race", race)
    layout = {"weight": models.parameter([100], torch.bfloat16)}
    cases.measure(case(layout, False), torch.device("cuda", 0), rounds=2)
    assert later_steps == [1] * 6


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
        ("net.py:build net.py:frozen", "MODEL must be file.py:function"),
        ("net.py:frozen", "no parameter that is trained"),
        ("net.py:needs_arguments", "missing 1 required"),
        ("net.py:no_model", "must return a torch.nn.Module, not a int"),
        ("net.py:build --dtype int8", "--dtype must be one of"),
        ("net.py:build --device gpu", "--device must be cpu, cuda or cuda:N"),
        ("net.py:build --device cuda:99", "there is no cuda:99"),
        ("net.py:build --json .", "is a folder"),
    ],
)
def test_a_mistake_gets_one_line(capsys, arguments, message):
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
