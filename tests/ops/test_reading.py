"""Which rows the engine gives to a kernel. It is asked twice, as it must remember nothing."""

import sys

import pytest
import torch

from corehooks import ops
from corehooks.ops import FallbackWarning
from corehooks.ops._pass import Pass
from corehooks.ops._reference import AVERAGE


class Tagged(torch.Tensor):
    pass


CHANGES = {
    "dtype": lambda t: t.double(),
    "dtype of one size": lambda t: t.view(torch.int32),
    "strides": lambda t: t.t(),
    "shape": lambda t: t[:2],
    "dimensions": lambda t: t[None],
    "device": lambda t: t.to("meta"),
    "sparse": lambda t: t.to_sparse(),
    "subclass": lambda t: torch._subclasses.FakeTensorMode().from_tensor(t),
    "functional": torch._to_functional_tensor,
    "zeros without memory": lambda t: torch._efficientzerotensor(t.shape),
    "negated": lambda t: t._neg_view(),
    "none": lambda t: None,
    "array": lambda t: t.numpy(),
}


@pytest.mark.parametrize("column", [0, 1])
@pytest.mark.parametrize("change", CHANGES)
def test_a_row_that_no_longer_fits_is_left_to_python(change, column):
    columns = [[torch.zeros(2), torch.zeros(3, 3)] for _ in range(2)]
    assert Pass(AVERAGE, columns).fallback_rows == []
    columns[column][1] = CHANGES[change](columns[column][1])
    assert Pass(AVERAGE, columns).fallback_rows == [1]


def test_parameters_and_subclasses_with_memory_go_to_the_kernels():
    sources = [torch.nn.Parameter(torch.ones(2)), torch.ones(2).as_subclass(Tagged)]
    reading = Pass(AVERAGE, [sources, [torch.zeros(2), torch.zeros(2)]])
    assert (reading.fallback_rows, reading.may_overlap) == ([], False)


def test_reading_leaves_no_reference_behind():
    first, second = torch.nn.Parameter(torch.zeros(2)), torch.nn.Parameter(torch.ones(2))
    counts = sys.getrefcount(first), sys.getrefcount(type(first))
    ops.ema_update_([first], [second], 1)
    assert (sys.getrefcount(first), sys.getrefcount(type(first))) == counts
    torch.utils.swap_tensors(first, second)
    assert first.tolist() == [1, 1]


def test_a_negated_view_of_memory_that_was_just_read():
    average, source = torch.zeros(3), torch.ones(3)
    ops.ema_update_([average], [source], 0)
    with pytest.warns(FallbackWarning, match="lazy views"):
        ops.ema_update_([average], [source._neg_view()], 0)
    assert average.tolist() == [-1] * 3


def test_a_storage_that_is_shrunk_under_a_tensor():
    average, source = torch.zeros(3), torch.ones(9)[6:]
    ops.ema_update_([average], [source], 0)
    source.untyped_storage().resize_(8 * 4)
    with pytest.raises(ValueError, match=r"sources\[0\] has been freed"):
        ops.ema_update_([average], [source], 0)
