"""The modes of a model's parts, and the sum over its micro-batches."""

import pytest
import torch
from torch import nn

from corehooks import FunctionCallback, FusedAdamW, Trainer
from tests.helpers import assert_same, batches, mse, small_model


class Pretrained(nn.Sequential):
    def save_pretrained(self, folder): ...


def test_a_pretrained_base_trains_and_other_parts_stay_as_the_user_set_them():
    def block(kind=nn.Sequential):
        return kind(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4))

    base, teacher, own = block(Pretrained).eval(), block().eval(), block()
    encoder = block(Pretrained).requires_grad_(False).eval()
    base[0].weight.requires_grad_(False)
    own[2].eval()
    model = nn.Sequential(encoder, teacher, base, own, nn.Linear(4, 1))
    Trainer(max_iter=1).fit(model, FusedAdamW, batches(), step=mse)
    modes = [[layer.training for layer in part] for part in (encoder, teacher, base, own)]
    assert modes == [[False] * 3, [False] * 3, [True, True, False], [True, True, False]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", [FusedAdamW, torch.optim.SGD])
def test_micro_batches_add_up_in_fp32_and_are_rounded_once(dtype, kind):
    model, seen = nn.Linear(16, 1, bias=False).to(dtype), []
    data = torch.randint(1, 200, (512, 16)).to(dtype)
    look = FunctionCallback(on_before_optimizer_step=lambda: seen.append(model.weight.grad.clone()))
    trainer = Trainer([look], max_iter=2, grad_accum_iter=512)
    trainer.fit(model, kind, data, step=lambda model, x: model(x).float().sum())
    assert_same(seen, [data.double().mean(0, keepdim=True).to(dtype)] * 2)
    assert model.weight.grad_dtype == dtype


def test_an_error_within_a_step_leaves_the_gradients_their_dtype():
    def step(model, batch):
        calls.append(1 / (2 - len(calls)))
        return mse(model, batch)

    model, calls = small_model(torch.bfloat16), []
    with pytest.raises(ZeroDivisionError):
        Trainer(max_iter=1, grad_accum_iter=4).fit(
            model, FusedAdamW, batches(dtype=torch.bfloat16), step=step
        )
    assert {(p.grad.dtype, p.grad_dtype) for p in model.parameters()} == {(torch.bfloat16,) * 2}


@pytest.mark.parametrize(
    ("loader", "message"), [(iter(batches()), "an iterator"), ({"a": batches()}, "a dict")]
)
def test_a_val_loader_that_cannot_serve_is_refused(loader, message):
    with pytest.raises(TypeError, match=message):
        Trainer(max_iter=4, validation_iter=2).fit(
            small_model(), FusedAdamW, batches(), step=mse, val_loader=loader
        )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("norm", [nn.LazyBatchNorm1d, lambda: torch.jit.script(nn.BatchNorm1d(4))])
def test_lazy_and_scripted_norms_get_over_a_bad_batch_too(norm):
    model, data = nn.Sequential(norm(), nn.Linear(4, 1)), batches()
    data[2] = data[2][0] * torch.nan, data[2][1]
    optimizer = FusedAdamW(model[1].parameters(), max_grad_norm=1)
    Trainer(max_iter=4).fit(model, optimizer, data, step=mse)
    assert model[0].running_mean.isfinite().all()
