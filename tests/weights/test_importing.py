"""Starting from an average. tests/bridges/test_other_libraries.py has the other libraries."""

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from corehooks import EMA, PowerDecay, Trainer, WarmupDecay
from corehooks.callbacks import EMACallback
from tests.helpers import assert_same, batches, cloned, mse, perturb, sgd, small_model


@pytest.mark.parametrize(
    "form",
    [
        lambda model: model,
        lambda model: model.state_dict(),
        lambda model: torch.compile(model, backend="eager"),
        lambda model: torch.compile(model, backend="eager").state_dict(),
        lambda model: nn.DataParallel(model).state_dict(),
        lambda model: {"state_dict_ema": model.state_dict(), "epoch": 3},
        lambda model: AveragedModel(nn.DataParallel(model)).state_dict(),
        lambda model: EMA(model),
        lambda model: EMA(model).state_dict(),
    ],
)
def test_the_forms_of_a_source(form):
    source, ema = small_model(), EMA(small_model(torch.bfloat16), [0.5, 0.9])
    first = cloned(ema.model_state_dict(0))
    ema.load_average(form(source), 1, steps=7)
    assert_same(dict(ema.model_state_dict(1)), dict(source.state_dict()))
    assert_same(dict(ema.model_state_dict(0)), first)
    assert ema.steps == 7


def test_every_mismatch_is_listed_and_nothing_is_loaded():
    ema, state = EMA(small_model(), 0.5), small_model().state_dict()
    before = cloned(ema.model_state_dict())
    state |= {"extra": state.pop("2.bias"), "0.bias": torch.zeros(9)}
    listed = r"(?s)source: 2.bias.*model: extra.*0.bias \(given \(9,\), here \(8,\)\)"
    with pytest.raises(ValueError, match=listed):
        ema.load_average(state)
    with pytest.raises(TypeError, match="what the file holds"):
        ema.load_average("average.pt")
    assert_same(dict(ema.model_state_dict()), before)


def test_a_schedule_that_would_forget_the_loaded_average_is_refused():
    ema = EMA(model := small_model(), PowerDecay(0.1))
    with pytest.raises(ValueError, match=r"no step count.*forget.*steps="):
        ema.load_average(small_model())
    assert_same(ema.model_state_dict(), model.state_dict())


def test_start_from_is_the_start_and_a_resume_wins_over_it(tmp_path):
    def run(folder, max_iter, source):
        torch.manual_seed(0)
        averaging = EMACallback(
            WarmupDecay(0.99), start_from=source, start_steps=50, apply_at_end=False
        )
        trainer = Trainer([averaging], max_iter=max_iter, checkpoint_dir=folder)
        trainer.fit(model := small_model(), sgd, batches(), step=mse)
        return model, averaging.ema

    source, other = small_model().double(), small_model()
    model, ema = run(tmp_path, 1, source)
    assert (ema.steps, ema.last_decay) == (51, 52 / 61)
    expected = torch.lerp(model[0].weight, source[0].weight.float(), 52 / 61)
    torch.testing.assert_close(ema.model_state_dict()["0.weight"], expected)
    assert_same(run(tmp_path, 4, other)[1].state_dict(), run(None, 4, source)[1].state_dict())


def test_steps_and_the_last_decay_survive_and_another_decay_gets_a_warning():
    model = small_model()
    ema, same, other = EMA(model, 0.9), EMA(model, 0.9), EMA(model, 0.99)
    assert (ema.steps, ema.last_decay) == (0, None)
    perturb(model)
    ema.update(3)
    same.load_state_dict(ema.state_dict())
    assert (same.steps, same.num_updates, same.last_decay) == (3, 1, 0.9**3)
    with pytest.warns(UserWarning, match="had a decay of 0.729 at step 3"):
        other.load_state_dict(ema.state_dict())


def test_a_long_list_of_decays_gets_a_warning():
    with pytest.warns(UserWarning, match="For a schedule, pass a function"):
        EMA(small_model(), torch.linspace(0.9, 1, 100).tolist())


def test_a_source_that_does_not_fit_is_refused_before_start_iter():
    trainer = Trainer([EMACallback(start_iter=99, start_from=nn.Linear(1, 1))], max_iter=1)
    with pytest.raises(ValueError, match="does not fit this model"):
        trainer.fit(small_model(), sgd, batches(), step=mse)


def test_the_state_of_torch_ema_is_not_taken_for_that_of_diffusers():
    model = small_model()
    shadows = [torch.full_like(parameter, 7.0) for parameter in model.parameters()]
    state = {"decay": 0.99, "num_updates": 30, "shadow_params": shadows, "collected_params": None}
    (ema := EMA(model, 0.99)).load_average(state)
    assert (ema.steps, ema.model_state_dict()["0.weight"].unique().tolist()) == (30, [7])
