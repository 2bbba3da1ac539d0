"""The run-time check behind decorators, and of members that only look like hooks."""

import asyncio
import functools
from dataclasses import dataclass
from typing import Any, Literal, Optional

import pytest
import torch

from corehooks import Callback, CallbackError, CallbackGroup


class Base:
    def on_app_end(self): ...


def keeps_the_value(function, seen):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        value = function(*args, **kwargs)
        seen.append(value)

    return wrapper


def drains(function, seen):
    def wrapper(*args, **kwargs):
        for value in function(*args, **kwargs):
            seen.insert(0, value)

    return wrapper


def awaits(function, seen):
    def wrapper(*args, **kwargs):
        coroutine = function(*args, **kwargs)
        seen.append(asyncio.run(coroutine))

    return wrapper


def drops(function):
    def wrapper(*args, **kwargs):
        function(*args, **kwargs)

    return wrapper


def valued(self) -> int:
    return 1


def generator(self):
    yield 1


async def coroutine(self):
    return 1


@pytest.mark.parametrize(
    ("decorator", "hook"), [(keeps_the_value, valued), (drains, generator), (awaits, coroutine)]
)
def test_a_result_is_refused_unless_its_decorator_uses_it(decorator, hook):
    used = type("Used", (), {"on_app_end": decorator(hook, seen := [])})
    CallbackGroup([used()]).on_app_end()
    assert seen == [1]
    with pytest.raises(CallbackError, match=r"dropped|never run"):
        CallbackGroup([type("Dropped", (), {"on_app_end": drops(hook)})()])


def helper(self): ...


@pytest.mark.parametrize(
    "user",
    [
        functools.cache(lambda self: self.post_step()),
        functools.cached_property(lambda self: self.post_step),
        staticmethod(lambda other: other.post_step()),
        lambda self: getattr(self, "post_step")(),  # noqa: B009
        helper,
        (helper,),
    ],
)
def test_a_method_that_its_class_uses_is_a_helper(user):
    assert len(CallbackGroup([type("C", (Base,), {"post_step": helper, "user": user})()])) == 1
    with pytest.raises(CallbackError, match="on_training_step_end"):
        CallbackGroup([type("C", (Base,), {"post_step": helper})()])


def test_a_stored_function_with_another_trainers_name_needs_our_hook_beside_it():
    callback = Base()
    callback.on_train_begin = callback.on_save = print
    with pytest.raises(CallbackError, match=r"on_train_begin .* 'on_train_start'"):
        CallbackGroup([callback])
    callback.on_train_start = callback.on_train_begin
    assert CallbackGroup([callback]).has_listeners("on_train_start")


def test_a_builder_may_store_a_handler():
    @dataclass
    class Config:
        on_failure: Any = print

        def build(self, run):
            return Base()

    assert list(map(type, CallbackGroup([Config()]))) == [Base]


def test_a_static_hook_must_not_return_a_loss():
    class Static:
        @staticmethod
        def on_before_backward(model, loss, iteration=0) -> torch.Tensor:
            return loss * 2

    with pytest.raises(CallbackError, match="dropped"):
        CallbackGroup([Static()])


@pytest.mark.parametrize("annotation", [Literal[None], Optional[Any]])  # noqa: UP045
def test_other_ways_to_write_that_nothing_is_returned(annotation):
    class Quiet:
        def on_app_end(self) -> annotation: ...

    assert CallbackGroup([Quiet()]).has_listeners("on_app_end")


def test_a_hook_that_is_borrowed_from_another_callback_reaches_its_mixin():
    class Mixin:
        def on_app_end(self):
            self.has_ended = True

    lender, borrower = type("Lender", (Callback, Mixin), {})(), Base()
    borrower.on_app_end = lender.on_app_end
    CallbackGroup([borrower]).on_app_end()
    assert lender.has_ended
