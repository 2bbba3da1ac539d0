"""Annotations run too, so each must take fewer type arguments than it has, on every Python."""

import typing

import pytest

import corehooks
from corehooks.bridges.cosmos import CosmosBridge

NAMES = ["AnyCallback", "Callback", "CallbackGroup", "CosmosHooks", "Trainer"]


@pytest.mark.parametrize("generic", [*(getattr(corehooks, name) for name in NAMES), CosmosBridge])
@pytest.mark.parametrize("count", [1, 2, 3])
def test_the_batch_and_the_optimizer_may_be_left_out(generic, count):
    arguments = (int, str, bytes)[:count]
    assert typing.get_args(generic[arguments])[:count] == arguments
    assert type(None) in typing.get_args(generic[arguments] | None)


@pytest.mark.parametrize("name", ["OnTrainingStepEnd", "OnBeforeZeroGrad", "EMA"])
def test_the_model_alone_will_do(name):
    assert typing.get_args(getattr(corehooks, name)[int])[0] is int
