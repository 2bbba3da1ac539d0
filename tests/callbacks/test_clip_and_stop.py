import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.amp import GradScaler

from corehooks import (
    CombinedOptimizer,
    FunctionCallback,
    FusedAdamW,
    MasterWeightOptimizer,
    Trainer,
)
from corehooks.callbacks import EarlyStoppingCallback, EMACallback, GradClipCallback
from corehooks.testing import Recorder
from tests.helpers import (
    assert_same,
    batches,
    mse,
    sgd,
    small_model,
)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("unscaled_before", [False, True])
def test_clipping_unscales_once_and_records_the_norm(dtype, unscaled_before):
    model, recorder = torch.nn.Linear(2, 1, bias=False).to(dtype), Recorder("on_log_metrics")
    model.weight.data.zero_()
    callbacks = [GradClipCallback(1), GradClipCallback(1), recorder][1 - unscaled_before :]
    optimizer = MasterWeightOptimizer(model.parameters(), torch.optim.SGD, lr=1)
    Trainer(callbacks, max_iter=2).fit(
        model,
        optimizer,
        [torch.tensor(values, dtype=dtype) for values in ([math.inf, 0], [3, 4])],
        step=lambda model, x: model(x).float(),
        grad_scaler=GradScaler(model.weight.device.type, init_scale=64),
    )
    assert optimizer.param_groups[0]["params"][0][0].tolist() == pytest.approx(
        [-0.6, -0.8], rel=1e-5
    )
    norm = recorder.calls[0].arguments["metrics"]["optim/grad_norm"]
    assert norm == pytest.approx(3 if unscaled_before else 5)


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("order", [1, 2, 3.5, math.inf])
def test_clipping_agrees_with_torch_for_each_order_and_dtype(order):
    dtypes = (torch.float32, torch.bfloat16, torch.float64)
    model = torch.nn.ParameterList(torch.zeros(size, dtype=d) for d in dtypes for size in (0, 99))
    for parameter in model:
        parameter.grad = torch.randn_like(parameter)
    exact = torch.cat([parameter.grad.double() for parameter in model])
    GradClipCallback(0.5, order).on_before_optimizer_step(model, sgd(model), None, None)
    torch.testing.assert_close(model[1].grad, (exact * 0.5 / exact.norm(order))[:99].float())


def test_small_and_sparse_gradients():
    table = torch.nn.Embedding(3, 1, sparse=True)
    table(torch.tensor([1, 1])).sum().backward()
    for max_norm, expected in ((9, 2), (1, 1)):
        GradClipCallback(max_norm).on_before_optimizer_step(table, sgd(table), None, None)
        assert table.weight.grad.to_dense()[1].item() == pytest.approx(expected)
    with pytest.raises(ValueError, match="above 0"):
        GradClipCallback(0)


def fit(callback, scores, validate=True, **settings):
    scorer = FunctionCallback(
        on_validation_end=lambda run: run.record("my_loss", scores[run.iteration - 1])
    )
    settings |= {"validation_iter": 1} if validate else {}
    trainer = Trainer([callback, scorer], **{"max_iter": len(scores), **settings})
    trainer.fit(
        small_model(), sgd, batches(), step=mse, val_loader=batches(1) if validate else None
    )
    return trainer.run.iteration


@pytest.mark.parametrize(
    ("options", "scores", "stop", "best"),
    [
        ({}, [3, 3, 2, 4, math.nan, 0], 5, 2),
        ({"mode": "max"}, [1, 2, 3, 2, 4], 5, 4),
        ({"min_delta": 0.5}, [3, 2.9, 2.6, 0], 3, 3),
        ({}, [math.nan, math.nan, 1], 2, None),
    ],
)
def test_early_stopping(options, scores, stop, best):
    callback = EarlyStoppingCallback("my_loss", 2, **options)
    assert (fit(callback, scores), callback.best) == (stop, best)


def test_patience_survives_a_resume_and_so_does_the_stop(tmp_path):
    ends = [
        fit(
            EarlyStoppingCallback("my_loss", 3),
            [1, 2, 2, 2, 0, 0],
            max_iter=n,
            checkpoint_dir=tmp_path,
        )
        for n in (3, 6, 6)
    ]
    assert ends == [3, 4, 4]


@pytest.mark.parametrize("validate", [True, False])
def test_a_metric_that_never_appears(validate):
    with pytest.raises(ValueError, match=r"'train_loss'.*Did you mean 'train/loss'.*optim/lr"):
        fit(EarlyStoppingCallback("train_loss"), [1, 2], validate)
    assert fit(EarlyStoppingCallback("train/loss"), [1, 2], validate) == 2


def test_a_second_fit_is_judged_by_itself():
    callback = EarlyStoppingCallback("my_loss", 2)
    assert [fit(callback, scores) for scores in ([1, 2, 3, 0], [9, 8, 7, 6])] == [3, 4]


def test_a_sparse_gradient_is_clipped_through_its_master():
    table = torch.nn.Embedding.from_pretrained(torch.zeros(3, 1).bfloat16(), False, sparse=True)
    optimizer = MasterWeightOptimizer(table.parameters(), torch.optim.SGD, lr=1)
    trainer = Trainer([GradClipCallback(1)], max_iter=1)
    trainer.fit(table, optimizer, [torch.tensor([1, 1])], step=lambda m, x: 100 * m(x).sum())
    assert table.weight.flatten().tolist() == [0, -1, 0]


class TakesTheScaler(torch.optim.SGD):
    """As Cosmos's and apex's FusedAdam, which need a GPU: it unscales whatever came before."""

    _step_supports_amp_scaling = True

    def step(self, closure=None, grad_scaler=None):
        grad_scaler._check_inf_per_device(self)
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= grad_scaler.get_scale()
        super().step()


@pytest.mark.filterwarnings("ignore:GradScaler is going to stop passing itself")
def test_an_optimizer_that_unscales_by_itself_gets_the_clipped_gradient():
    model, recorder = nn.Linear(1, 1, bias=False), Recorder("on_log_metrics")
    nn.init.zeros_(model.weight)
    Trainer([GradClipCallback(0.5), recorder], max_iter=1).fit(
        model,
        TakesTheScaler(model.parameters(), lr=1),
        [torch.full((1, 1), 3.0)],
        step=lambda model, batch: model(batch).sum(),
        grad_scaler=GradScaler("cpu"),
    )
    assert model.weight.item() == pytest.approx(-0.5)
    assert recorder.calls[0].arguments["metrics"]["optim/grad_norm"] == pytest.approx(3)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize(
    ("make", "clips"),
    [
        (partial(FusedAdamW, max_grad_norm=1), False),
        (partial(FusedAdamW, max_grad_norm=math.inf), False),
        (lambda params: CombinedOptimizer([torch.optim.AdamW(params)], max_grad_norm=1), False),
        (FusedAdamW, True),
        (torch.optim.AdamW, True),
        (partial(torch.optim.AdamW, fused=True), True),
    ],
)
def test_a_step_whose_norm_is_not_finite_is_as_if_it_had_not_been(make, clips, bad):
    def run(data):
        torch.manual_seed(0)
        model, averaging = small_model(), EMACallback(0.5, apply_at_end=False)
        optimizer, stack = make(model.parameters()), [averaging, GradClipCallback(1)][: 1 + clips]
        Trainer(stack, max_iter=len(data)).fit(model, optimizer, data, step=mse)
        return [model.state_dict(), optimizer.state_dict()["state"], averaging.state_dict()]

    good, poisoned = batches(3), [torch.ones(4, 4), torch.full((4, 1), bad)]
    assert_same(run([poisoned, *good[:2], poisoned, good[2]]), run(good))


def test_skip_spikes_behind_the_clip_is_refused():
    with pytest.raises(ValueError, match=r"skip_spikes would never see.*max_grad_norm="):
        Trainer([GradClipCallback(1)], max_iter=1).fit(
            small_model(), partial(FusedAdamW, skip_spikes=6), batches(), step=mse
        )
