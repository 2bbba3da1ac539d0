"""That the simulated card bites, and what only it can count."""

import ctypes
import importlib.util
import re
import shutil

import pytest
import torch
from torch import nn

from bench.optimizers import layer_wise
from bench.shapes import LAYOUTS
from corehooks import EMA, FusedAdamW, Trainer, ops
from corehooks.callbacks import EMACallback
from corehooks.cli import main
from corehooks.ops import _native
from corehooks.optim import adamw
from tests.callbacks import test_ema
from tests.cli.models import NET
from tests.helpers import ROOT, batches, mse, sgd, small_model
from tests.simulator import build, card, ptx

pytestmark = pytest.mark.gpu


def test_a_planted_wrong_index_fails(tmp_path, monkeypatch):
    csrc = shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    for name, right, wrong in (
        ("cuda/kernel.h", r"at < length; at \+= kThreads", "at <= length; at += kThreads"),
        ("ops/all.h", r"(?s)Join<AverageKernels,.*?>;", "List<Average<1, float>>;"),  # Quicker.
    ):
        text, count = re.subn(right, wrong, (csrc / name).read_text())
        assert count == 1
        (csrc / name).write_text(text)
    spec = importlib.util.spec_from_file_location(
        "_cuda", build.kernel_folder(csrc) / "_cuda.abi3.so"
    )
    planted = _native.Backend("cuda", importlib.util.module_from_spec(spec).launcher)
    monkeypatch.setattr(_native, "_backends", {("", torch.device("cuda:0")): planted})
    with pytest.raises(RuntimeError, match=r"illegal address .* in block 0, thread 1"):
        ops.ema_update_([torch.zeros(5, device="cuda")], [torch.ones(5, device="cuda")], 0.5)


def test_a_mixed_device_fails():
    first, second, host = (torch.ones(2, device=d) for d in ("cuda:0", "cuda:1", "cpu"))
    for other in (second, second.sum(), host):
        with pytest.raises(RuntimeError, match="same device"):
            first * other
    assert (first * host.sum()).tolist() == [2, 2]


def test_a_kernel_cannot_reach_the_memory_of_the_other_card_or_the_host():
    allocation_at = card.library.simulated_allocation_at
    allocation_at.argtypes, allocation_at.restype = [ctypes.c_uint64], ctypes.c_uint64
    tensors = [torch.ones(2, device=device) + 1 for device in ("cuda:0", "cuda:1", "cpu")]
    assert [allocation_at(each.data_ptr()) for each in tensors] == [tensors[0].data_ptr(), 0, 0]


def test_a_planted_synchronisation_fails_a_test(monkeypatch):
    step = adamw.FusedAdamW.step

    def waiting(self, closure=None):
        step(self, closure)
        self.grad_norm.item()

    monkeypatch.setattr(adamw.FusedAdamW, "step", waiting)
    with pytest.raises(RuntimeError, match="synchronizing CUDA operation"):
        test_ema.test_nothing_waits_for_the_gpu_and_the_bits_are_the_same("ours", {})


def test_a_planted_missing_wait_fails_a_test(monkeypatch):
    monkeypatch.setattr(card.Event, "synchronize", lambda self: None)
    with pytest.raises(AssertionError):
        test_ema.test_nothing_waits_for_the_gpu_and_the_bits_are_the_same("ours", {"device": "cpu"})


def test_a_copy_to_the_host_arrives_when_its_own_stream_is_waited_for():
    target, side = torch.zeros(2, pin_memory=True), torch.cuda.Stream()
    with torch.cuda.stream(side):
        target.copy_(torch.ones(2, device="cuda"), non_blocking=True)
    torch.cuda.current_stream().synchronize()
    assert target.isnan().all()
    torch.cuda.current_stream().wait_stream(side)
    assert target.isnan().all()
    torch.cuda.current_stream().synchronize()
    assert target.tolist() == [1, 1]


@pytest.mark.parametrize("line", ["bar.sync 0;", "mul.f32 %f1, %f1, %f1;", "mov.u32 %r1, %tid.y;"])
def test_an_unknown_instruction_is_an_error(line):
    source = f".entry k()\n{{\n.reg .f32 %f<2>;\n.reg .b32 %r<2>;\n{line}\n}}\n"
    with pytest.raises(ptx.UnknownPTXError, match="Teach"):
        ptx.kernels_in(source)


def test_an_unknown_call_is_an_error():
    with pytest.raises(NotImplementedError, match=r"no torch\.cuda\.memory_summary"):
        torch.cuda.memory_summary()


def test_running_out_of_memory_at_first_use_costs_no_kernel(monkeypatch):
    monkeypatch.setattr(_native, "_backends", {})
    average, source = torch.zeros(3, device="cuda"), torch.ones(3, device="cuda")
    with card.free_memory(0):
        ops.ema_update_([average], [source], 0.5)
    assert (ops.backend("cuda"), average.tolist()) == ("cuda", [0.5] * 3)


def test_one_side_stream_serves_every_update():
    before = card.streams_made()
    averaging = EMACallback(device="cpu", side_stream=True)
    Trainer([averaging], max_iter=9).fit(small_model().cuda(), sgd, batches(), step=mse)
    assert (averaging.ema.num_updates, card.streams_made() - before <= 1) == (9, True)


@pytest.mark.parametrize("shapes", ["GPT-2", "ResNet-50", "LoRA"])
def test_pinned_staging_is_hardly_larger_than_the_weights(shapes):
    sizes = [tensor.numel() // 16 for tensor in LAYOUTS[shapes].values() if tensor.requires_grad]
    model = nn.ParameterList(torch.zeros(size, device="cuda") for size in sizes)
    ema, before = EMA(model, device="cpu"), card.pinned_bytes()
    ema.update()
    assert 1 <= (card.pinned_bytes() - before) / (4 * sum(sizes)) < 1.1


def test_a_steady_step_waits_for_nothing():
    model = small_model(torch.bfloat16).cuda()
    optimizer = FusedAdamW(model.parameters(), max_grad_norm=1, skip_nonfinite=True)
    ema = EMA(model, optimizer=optimizer)
    model(torch.ones(4, dtype=torch.bfloat16, device="cuda")).backward()
    for _ in range(3):
        before = card.synchronizations()
        with ema.fused_update():
            optimizer.step()
    assert card.synchronizations() == before


def test_a_group_for_each_tensor_takes_no_more_launches_than_one_group():
    count = ctypes.CDLL(_native.library("cuda").__file__).simulated_launches

    def launches(grouped):
        parameters = [nn.Parameter(torch.ones(4, device="cuda")) for _ in range(600)]
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        optimizer = FusedAdamW(grouped(parameters), max_grad_norm=1)
        optimizer.step()
        before = count()
        optimizer.step()
        return count() - before

    assert launches(layer_wise) == launches(list) == 17


def test_a_short_demo_trains_through_the_kernels(capsys):
    assert main(["demo", "--steps", "30"]) == 0
    printed = capsys.readouterr().out
    losses = [float(number) for number in re.findall(r"weights: +(\S+)", printed)]
    assert len(losses) == 2 and max(losses) < 3.5  # It starts at 5.5.
    assert "Backend: cuda" in printed


def test_the_benchmark_checks_and_times_a_users_model(tmp_path, capsys):
    (file := tmp_path / "net.py").write_text(NET)
    assert main(["bench", f"{file}:build", "--device", "cuda", "--dtype", "bf16"]) == 0
    assert "agrees with plain torch. Backend: cuda\n" in capsys.readouterr().out


def test_the_worker_of_an_average_on_the_cpu_stays_off_other_cards(monkeypatch):
    current, synchronize = [], card.Event.synchronize

    def record(event):
        current.append(torch.cuda.current_device())
        synchronize(event)

    monkeypatch.setattr(card.Event, "synchronize", record)
    ema = EMA(small_model().to("cuda:1"), device="cpu")
    ema.update()
    assert (ema.state_dict()["num_updates"], current) == (1, [1])
