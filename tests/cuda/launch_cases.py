"""Work splitting and launching, on sizes alone. test_emulation.py runs these."""

import pytest
import torch
from hypothesis import given, strategies as st

pytestmark = pytest.mark.usefixtures("backend")
CHUNK = 2048


def count(sizes, fail=False):
    return torch.ops.corehooks_emulated.count(sizes, fail)


@given(
    st.lists(st.sampled_from([0, 1, CHUNK, CHUNK + 1, 2**31 - 1, 2**31 + 1, 2**36 + 5]), min_size=1)
)
def test_chunks_tile_tensors_of_any_size(sizes):
    first = 0
    for row, size in enumerate(sizes):
        chunks = -(-size // CHUNK)
        for index in {0, chunks // 2, chunks - 1} if chunks else ():
            span = torch.ops.corehooks_emulated.span(sizes, first + index)
            assert span == [row, index * CHUNK, min(size, (index + 1) * CHUNK)]
        first += chunks
    assert count(sizes)[1] == first


def test_a_model_takes_a_few_launches():
    assert count([768] * 144) == [1, 144]
    assert count([256] * 1000) == [7, 1000]
    assert count([0, 0]) == [0, 0]


def test_a_grid_beyond_the_limit_is_refused():
    with pytest.raises(RuntimeError, match="grid too large"):
        count([2**42])


def test_a_failed_launch_raises_and_leaves_no_error_behind():
    with pytest.raises(RuntimeError, match="no kernel image"):
        count([5], fail=True)
    assert count([5]) == [1, 1]
