import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

from corehooks import CallbackError, CallbackGroup, FunctionCallback, Trainer
from corehooks.core._contract import HOOKS
from tests.helpers import batches, mse, sgd, small_model

SEEN = []


def see(*values):
    SEEN[:] = values


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda: see(), []),
        (lambda m: see(m), ["model"]),
        (lambda a, b: see(a, b), ["run", "model"]),
        (lambda model, scale=2: see(model, scale), ["model", 2]),
        (lambda m, scale=2: see(m, scale), ["model", 2]),
        (lambda m, trainer: see(m, trainer), ["model", "run"]),
        (lambda t, pl_module: see(t, pl_module), ["run", "model"]),
        (lambda PL_Model, Pl_Trainer: see(PL_Model, Pl_Trainer), ["model", "run"]),
        (lambda run: see(run), ["run"]),
        (lambda iteration, net, loss: see(iteration, net, loss), [0, "model", "loss"]),
        (lambda scale=2, module=None, /, *, loss: see(scale, module, loss), [2, "model", "loss"]),
        (lambda *args: see(*args), ["model", "loss", 0]),
        (lambda m, **kwargs: see(m, kwargs), ["model", {"loss": "loss", "iteration": 0}]),
        (partial(lambda m, loss: see(m, loss), loss=5), ["model", 5]),
    ],
)
def test_a_function_gets_what_it_asks_for(function, expected):
    see("not called")
    group = CallbackGroup([FunctionCallback(on_before_backward=function)])
    group.on_before_backward("model", "loss")
    assert ["run" if value is group.run else value for value in SEEN] == expected


async def later(model): ...


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ({"on_trian_start": print}, "Did you mean 'on_train_start'"),
        ({"on_train_start": lambda a, b, c: None}, "requires 'c'.*ask for: model, run, iteration"),
        ({"on_train_start": lambda model, batch: None}, "requires 'batch'"),
        ({"on_train_start": lambda loss: None}, "'loss', which this hook does not have"),
        ({"on_train_start": lambda iteraton: None}, "'iteraton', which this hook does not have"),
        ({"on_train_start": later}, "async"),
        ({"on_train_start": "print"}, "cannot be called"),
        ({"on_optimizer_init_end": lambda model: None}, "before any hook that has the model"),
        ({}, "at least one"),
    ],
)
def test_an_impossible_binding_is_an_error_at_construction(functions, message):
    with pytest.raises(CallbackError, match=message):
        FunctionCallback(**functions)


def test_every_hook_works_and_those_without_the_model_can_have_it(tmp_path):
    fired, model = {}, small_model()
    early = ("on_attach", "on_optimizer_init_start", "on_optimizer_init_end")
    functions = {
        hook: partial(lambda model, *, hook: fired.update({hook: model}), hook=hook)
        for hook in HOOKS
    }
    functions |= {hook: lambda hook=hook: fired.update({hook: model}) for hook in early}
    trainer = Trainer([FunctionCallback(**functions)], max_iter=1, checkpoint_dir=tmp_path)
    trainer.fit(model, sgd, batches(), step=mse, val_loader=batches())
    trainer.run.record_media("note", "text")
    with pytest.raises(ZeroDivisionError):
        Trainer([FunctionCallback(**functions)], max_iter=2, checkpoint_dir=tmp_path).fit(
            model, sgd, batches(), step=lambda *_: 1 / 0
        )
    assert fired == dict.fromkeys(HOOKS, model)


def test_a_type_error_from_inside_is_not_relabelled():
    group = CallbackGroup([FunctionCallback(on_train_start=lambda model: len(5))])
    with pytest.raises(TypeError) as caught:
        group.on_train_start(None)
    assert (type(caught.value), str(caught.value)) == (
        TypeError,
        "object of type 'int' has no len()",
    )


class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


@pytest.mark.parametrize("make", [small_model, lambda: Net(4, 1)])
def test_torch_compile_compiles_the_model_that_trains(make):
    torch.compiler.reset()
    graphs, runs, model = [], [], make()

    def counting(graph, inputs):
        graphs.append(graph)
        return lambda *arguments: runs.append(1) or graph(*arguments)

    before = copy.deepcopy(next(model.parameters()))
    callback = FunctionCallback(on_train_start=partial(torch.compile, backend=counting))
    Trainer([callback], max_iter=3).fit(model, sgd, batches(), step=mse)
    assert (len(graphs), len(runs)) == (1, 3)
    assert not torch.equal(next(model.parameters()), before)
    assert model._compiled_call_impl is None


def test_bare_torch_compile(monkeypatch):
    counter = CompileCounter()
    monkeypatch.setattr(
        "torch._inductor.compile_fx.compile_fx", lambda g, inputs, **_: counter(g, inputs)
    )
    torch.compiler.reset()
    trainer = Trainer([FunctionCallback(on_train_start=torch.compile)], max_iter=2)
    trainer.fit(small_model(), sgd, batches(), step=mse)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    "function", [lambda m: nn.Sequential(m), lambda m: torch.compile(nn.Sequential(m))]
)
def test_only_a_wrapper_around_the_model_is_an_error(function):
    for harmless in (lambda m: m.train(), lambda m: m[0].eval(), copy.deepcopy):
        CallbackGroup([FunctionCallback(on_train_start=harmless)]).on_train_start(small_model())
    with pytest.raises(TypeError, match="would not be trained"):
        CallbackGroup([FunctionCallback(on_train_start=function)]).on_train_start(small_model())
