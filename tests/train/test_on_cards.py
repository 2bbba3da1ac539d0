"""What only shows with tensors on a card: devices that get mixed, and needless waits."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim.lr_scheduler import StepLR
from torch.utils._python_dispatch import TorchDispatchMode

from corehooks import (
    FunctionCallback,
    FusedAdamW,
    MasterWeightOptimizer,
    Trainer,
    callbacks,
    read_weights,
)
from corehooks.testing import Recorder
from tests.helpers import batches, mse, no_waiting, small_model

pytestmark = pytest.mark.gpu
OPTIMIZERS = {
    "fused": partial(FusedAdamW, max_grad_norm=0.1, skip_nonfinite=True),
    "masters": partial(MasterWeightOptimizer, optimizer_class=torch.optim.AdamW, fused=True),
    "torch": partial(torch.optim.AdamW, fused=True),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("order", [1, -1])
def test_a_model_that_is_split_over_the_cards_trains_as_it_does_on_one(kind, order):
    def train(first, last):
        torch.manual_seed(0)
        model, recorder = small_model(), Recorder("on_log_metrics")
        model[0].to(first), model[2].to(last)

        def step(model, batch):
            return (model[2](model[:2](batch[0]).to(last)) - batch[1].to(last)).square().mean()

        averaging = callbacks.EMACallback(0.5)
        stack = [averaging, callbacks.NormMonitorCallback(), recorder]
        stack += [] if kind == "fused" else [callbacks.GradClipCallback(0.1)]
        Trainer(stack, max_iter=3, logging_iter=3).fit(
            model, OPTIMIZERS[kind], batches(), step=step, grad_scaler=GradScaler(init_scale=4)
        )
        metrics = recorder.calls[0].arguments["metrics"]
        norms = {name: value for name, value in metrics.items() if "norm" in name}
        return [{n: t.cpu() for n, t in averaging.ema.model_state_dict().items()}, norms]

    cards = ["cuda:0", f"cuda:{torch.cuda.device_count() - 1}"][::order]
    torch.testing.assert_close(train(*cards), train("cuda:0", "cuda:0"), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_rate_on_the_card_is_still_there_after_a_resume(tmp_path, kind):
    def forbid_waiting(iteration):
        torch.cuda.set_sync_debug_mode("error")

    def allow_waiting(iteration):
        torch.cuda.set_sync_debug_mode("default")

    for steps in (2, 4):
        model = nn.Sequential(small_model()).cuda()
        optimizer = OPTIMIZERS[kind](model.parameters(), lr=torch.tensor(0.1, device="cuda"))
        watch = FunctionCallback(
            on_before_optimizer_step=forbid_waiting, on_before_zero_grad=allow_waiting
        )
        try:
            Trainer([watch], max_iter=steps, checkpoint_dir=tmp_path).fit(
                model, optimizer, batches(), step=mse, scheduler=StepLR(optimizer, 1, 0.5)
            )
        finally:
            allow_waiting(0)
    assert optimizer.param_groups[0]["lr"].is_cuda
    assert optimizer.param_groups[0]["lr"].item() == pytest.approx(0.1 / 16)


def test_state_from_the_cpu_leaves_a_rate_on_the_card():
    state = FusedAdamW(small_model().parameters(), torch.tensor(0.5)).state_dict()
    model = small_model().cuda()
    optimizer = FusedAdamW(model.parameters(), torch.tensor(0.1, device="cuda"))
    optimizer.load_state_dict(state)
    model(torch.ones(4, device="cuda")).sum().backward()
    with no_waiting():
        optimizer.step()
    assert optimizer.param_groups[0]["lr"].tolist() == 0.5
    assert optimizer.param_groups[0]["lr"].is_cuda


def test_a_flag_from_the_card_has_arrived_when_a_fused_adam_on_the_cpu_reads_it():
    model = nn.Linear(4, 1, bias=False)
    before = model.weight.detach().clone()
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, fused=True)
    skipping = FunctionCallback(on_check_step=lambda step: step.skip(step.loss > -1))
    Trainer([skipping], max_iter=1).fit(
        model, optimizer, [torch.ones(4)], step=lambda m, x: (m.weight.cuda() @ x.cuda()).square()
    )
    assert torch.equal(model.weight, before)


def test_validation_keeps_the_raw_weights_off_the_card(monkeypatch):
    backups, empty_like = [], torch.empty_like

    def spy(*arguments, **options):
        backups.append(empty_like(*arguments, **options))
        return backups[-1]

    model, averaging = small_model().cuda(), callbacks.EMACallback(0.5)
    Trainer([averaging], max_iter=1).fit(model, FusedAdamW, batches(), step=mse)
    monkeypatch.setattr(torch, "empty_like", spy)
    with averaging.average().swapped(model, 0):
        assert [each.device.type for each in backups] == ["cpu"] * 4


class Calls(TorchDispatchMode):
    def __init__(self):
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function, args, result := function(*args, **kwargs or {})))
        return result

    def bytes_to_the_host(self):
        return sum(
            args[0].nbytes
            for function, args, result in self.calls
            if function is torch.ops.aten._to_copy.default and args[0].is_cuda and result.is_cpu
        )


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1.0), (torch.float16, 3e4)])
def test_a_clip_of_16_bit_gradients_keeps_to_one_fused_op(dtype, size):
    model = small_model(dtype).cuda()
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, size)
    optimizer = FusedAdamW(model.parameters())
    with Calls() as watch:
        callbacks.GradClipCallback(0.01).on_before_optimizer_step(model, optimizer, None, None)
    (lists,) = [args for function, args, _ in watch.calls if "foreach" in str(function)]
    # CUDA's _foreach_mul_ launches for each tensor unless the dtypes agree.
    assert len(lists[0]) == 4 and (dtype == torch.float16 or lists[1].dtype == dtype)
    norm = torch.cat([parameter.grad.float().flatten() for parameter in model.parameters()]).norm()
    assert norm.item() == pytest.approx(0.01, rel=torch.finfo(dtype).eps)


@pytest.mark.filterwarnings("ignore:.*only what was trained")
@pytest.mark.parametrize("change", [None, "one bit", "the order", "two signs"])
def test_changes_of_frozen_weights_are_found_on_the_card(tmp_path, change):
    model, watch = nn.Sequential(nn.Linear(4, 5000), nn.Linear(5000, 1)).cuda(), Calls()
    weight = model[0].requires_grad_(False).weight.data

    def meddle():
        if change == "one bit":
            weight.view(torch.int32)[-1, -1] ^= 1
        elif change == "the order":
            weight[0] = weight[0].flip(0)
        elif change == "two signs":
            weight[0, ::2] *= -1

    watching = FunctionCallback(
        on_training_step_end=meddle,
        on_save_checkpoint_start=lambda: watch.__enter__() and None,
        on_save_checkpoint_end=lambda: watch.__exit__(None, None, None),
    )
    Trainer([watching], max_iter=1, checkpoint_dir=tmp_path, save_frozen=False).fit(
        model, torch.optim.SGD, batches(), step=mse
    )
    assert ("0.weight" in read_weights(tmp_path)) == bool(change)
    assert (watch.bytes_to_the_host() >= weight.nbytes) == bool(change)
