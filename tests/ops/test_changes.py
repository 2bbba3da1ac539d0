"""Noticing changes, natively and in Python."""

import sys

import pytest
import torch

from corehooks import ops
from corehooks.ops import FallbackWarning, _changes, _native


@pytest.fixture(autouse=True, params=["native", "python"])
def way(request, monkeypatch):
    assert _native.fingerprints()
    if request.param == "python":
        monkeypatch.setattr(_native, "fingerprints", lambda: None)


CHANGES = {
    "dtype": lambda t: t.half(),
    "dtype of one size": lambda t: t.view(torch.int32),
    "strides": lambda t: t.t(),
    "shape": lambda t: t[:2],
    "dimensions": lambda t: t[None],
    "device": lambda t: t.to("meta"),
    "sparse": lambda t: t.to_sparse(),
    "subclass": lambda t: torch._subclasses.FakeTensorMode().from_tensor(t),
    "none": lambda t: None,
    "array": lambda t: t.numpy(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_survey_notices_a_new_layout(change):
    first, second = torch.zeros(2), torch.zeros(3, 3)
    before = _changes.survey([first, second])
    assert _changes.survey([first, CHANGES[change](second)]).layouts != before.layouts


def test_the_two_16_bit_dtypes_differ():
    half = torch.zeros(2).half()
    assert _changes.survey([half]).layouts != _changes.survey([half.view(torch.bfloat16)]).layouts


def test_a_survey_tells_addresses_from_layouts_and_ignores_values():
    memory = torch.zeros(5)
    before, moved = _changes.survey([memory[:4]]), _changes.survey([memory[1:]])
    assert _changes.survey([memory.fill_(1)[:4]])[:2] == before[:2]
    assert moved.layouts == before.layouts
    assert moved.addresses != before.addresses


def test_a_survey_leaves_no_reference_behind():
    first, second = torch.nn.Parameter(torch.zeros(2)), torch.nn.Parameter(torch.ones(2))
    counts = sys.getrefcount(first), sys.getrefcount(type(first))
    _changes.survey([first, second])
    assert (sys.getrefcount(first), sys.getrefcount(type(first))) == counts
    torch.utils.swap_tensors(first, second)
    assert first.tolist() == [1, 1]


def test_a_negated_view_of_memory_that_is_planned_for():
    average, source = torch.zeros(3), torch.ones(3)
    ops.ema_update_([average], [source], 0)
    with pytest.warns(FallbackWarning, match="lazy views"):
        ops.ema_update_([average], [source._neg_view()], 0)
    assert average.tolist() == [-1] * 3


def test_entries():
    first, second = torch.zeros(1), torch.zeros(1)
    known = [{"a": first}, {}]
    rebound = [{"a": second}, {}]
    others = [[{}, {"a": first}], [{"b": first}, {}], [{"a": None}, {}], [{"a": first}, {"b": 0}]]
    assert _changes.entries([{"a": first}, {}]) == _changes.entries(known)
    assert _changes.entries(rebound) != _changes.entries(known)
    assert _changes.entry_types(rebound) == _changes.entry_types(known)
    for read in (_changes.entries, _changes.entry_types):
        assert all(read(other) != read(known) for other in others)
