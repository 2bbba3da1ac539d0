"""Which weights an average starts from."""

import pytest
import torch
from torch import nn

from corehooks import CallbackGroup, FunctionCallback, FusedAdamW, Trainer
from corehooks.callbacks import EMACallback
from tests.helpers import assert_same

HOOKS = ["on_training_step_start", "on_before_optimizer_step"]


@pytest.mark.parametrize("fired", [[], HOOKS[:1], HOOKS[1:], HOOKS])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, FusedAdamW])
@pytest.mark.parametrize("priority", [-1000, 1000])
def test_it_starts_from_the_weights_that_the_first_step_begins_with(fired, kind, priority):
    model, averaging = nn.Linear(1, 1, bias=False), EMACallback(0.75)
    loading = FunctionCallback(on_train_start=lambda model: model.weight.data.fill_(8))
    loading.priority = priority
    optimizer = kind(model.parameters(), lr=4, eps=0, weight_decay=0)
    with CallbackGroup([averaging, loading]) as group:
        group.on_train_start(model)
        if "on_training_step_start" in fired:
            group.on_training_step_start(model, None)
        model.weight.sum().backward()
        if "on_before_optimizer_step" in fired:
            group.on_before_optimizer_step(model, optimizer, None, None)
        optimizer.step()
        group.on_before_zero_grad(model, optimizer, None)
    assert model.weight.item() == pytest.approx(4)
    assert averaging.ema.model_state_dict()["weight"].item() == pytest.approx(7)


def test_no_hook_of_ours_stays_on_torchs_optimizers():
    from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks

    before = len(hooks)
    with CallbackGroup([EMACallback()]) as group:
        group.on_train_start(nn.Linear(1, 1))
        assert len(hooks) == before + 1
    assert len(hooks) == before


def test_a_layer_that_is_unfrozen_at_a_resume_starts_from_its_master(tmp_path):
    def fit(folder, steps):
        torch.manual_seed(0)
        model, averaging = nn.Linear(8, 8).bfloat16(), EMACallback(0.99, start_iter=3)

        def freeze(iteration):
            model.weight.requires_grad_(not 2 <= iteration < 5)

        stack = [averaging, FunctionCallback(on_training_step_start=freeze)]
        Trainer(stack, max_iter=steps, checkpoint_dir=folder).fit(
            model, FusedAdamW, torch.randn(8, 8).bfloat16(), step=lambda model, x: model(x).sum()
        )
        return averaging.ema.model_state_dict()["weight"]

    fit(tmp_path, 5)
    assert_same(fit(tmp_path, 8), fit(None, 8))
