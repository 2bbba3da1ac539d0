"""Bad arguments get an error that names the index, before anything is written."""

import math

import pytest
import torch

from corehooks import ops

pytestmark = pytest.mark.usefixtures("any_backend")
OPS = [lambda targets, sources: ops.ema_update_(targets, sources, 0.5), ops.master_copy_]


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_SECOND_PAIR = {
    "has shape": lambda first: (torch.zeros(4), torch.ones(1)),
    "has shape \\(2, 2\\)": lambda first: (torch.zeros(2, 2), torch.ones(4)),
    "shares memory with \\w+\\[0\\]": lambda first: (first, torch.ones(4)),
    "shares memory": lambda first: (first[1:3], torch.ones(2)),
    "order of writing": lambda first: (torch.zeros(4), first),
    "overlaps itself": lambda first: (torch.zeros(1).expand(4), torch.ones(4)),
    "overlaps itself,": lambda first: (torch.zeros(4).unfold(0, 2, 1), torch.ones(3, 2)),
    "not a tensor": lambda first: (None, torch.ones(4)),
    "to_dense": lambda first: (torch.zeros(4), torch.ones(4).to_sparse()),
    "freed": lambda first: (torch.zeros(4), freed()),
    "meta": lambda first: (torch.zeros(4), torch.ones(4, device="meta")),
}


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("message", BAD_SECOND_PAIR)
def test_a_bad_pair(op, message):
    first = torch.zeros(4)
    target, source = BAD_SECOND_PAIR[message](first)
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        op([first, target], [torch.ones(4), source])
    assert "[1]" in str(caught.value)
    assert not first.any()


@pytest.mark.parametrize("op", OPS)
def test_lists_of_different_lengths(op):
    with pytest.raises(ValueError, match="index 1 has no partner"):
        op([torch.zeros(2)], [torch.ones(2), torch.ones(2)])
    with pytest.raises(TypeError, match="brackets"):
        op(torch.zeros(2), torch.ones(2))


@pytest.mark.parametrize("op", OPS)
def test_overlap_is_found_after_the_same_layouts_went_well(op):
    first, sources = torch.zeros(4), [torch.ones(4), torch.ones(4)]
    op([first, torch.zeros(4)], sources)
    with pytest.raises(ValueError, match="shares memory"):
        op([first, first], sources)


@pytest.mark.filterwarnings("ignore::corehooks.ops.FallbackWarning")
def test_sharing_that_does_no_harm_is_allowed():
    matrix, source, own = torch.zeros(3, 4), torch.ones(3, 2), torch.full((5,), 3.0)
    ops.ema_update_([matrix[:, :2], matrix[:, 2:], own], [source, source, own], 0.5)
    assert (matrix == 0.5).all()
    assert (own == 3).all()
    with pytest.raises(ValueError, match="shares memory"):
        ops.ema_update_([matrix[:, :2], matrix[:, 1:3]], [source, source], 0.5)


@pytest.mark.parametrize("decay", [-0.1, 1.5, math.nan, "0.9", None, True])
def test_a_bad_decay(decay):
    average = torch.zeros(2)
    with pytest.raises((ValueError, TypeError), match="decay must"):
        ops.ema_update_([average], [torch.ones(2)], decay)
    assert not average.any()


def test_an_integer_average():
    with pytest.raises(TypeError, match=r"averages\[0\] is torch.int64"):
        ops.ema_update_([torch.zeros(2, dtype=torch.int64)], [torch.ones(2)], 0.5)


@pytest.mark.parametrize("op", OPS)
def test_autograd_notices_a_write_between_forward_and_backward(op):
    param = torch.nn.Parameter(torch.ones(4))
    loss = param.square().sum()
    op([param], [torch.zeros(4)])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
