"""What only shows with tensors on a card: devices that get mixed, and needless waits."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.amp import GradScaler
from torch.optim.lr_scheduler import StepLR

from corehooks import FunctionCallback, FusedAdamW, MasterWeightOptimizer, Trainer, callbacks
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
    with averaging.scoring(model):
        assert [each.device.type for each in backups] == ["cpu"] * 4
