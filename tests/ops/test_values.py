"""What the ops compute, on every backend."""

import math

import pytest
import torch
from hypothesis import given, strategies as st

from corehooks import ops
from corehooks.ops._pass import Pass
from corehooks.ops._reference import AVERAGE, COPY, COUNT, REFRESH, SQUARES
from tests.helpers import assert_same, bits, falls_back

pytestmark = pytest.mark.usefixtures("any_backend")
LOW = [torch.bfloat16, torch.float16]
DTYPES = [torch.float32, *LOW]
EPSILON = 2.0**-24
GUARD = 77.0

lengths = st.one_of(st.integers(0, 70), st.sampled_from([2047, 2048, 8191, 8192, 8193, 70_001]))
offsets = st.sampled_from([0, 0, 1, 3, 4, 8])
rows = st.lists(st.tuples(lengths, offsets, offsets, st.sampled_from(DTYPES)), max_size=6)


def fenced(length, offset, dtype):
    """A random view, and a check that its neighbours are untouched."""
    memory = torch.full((offset + length + 9,), GUARD, dtype=dtype)
    view = memory[offset : offset + length].copy_(torch.randn(length))
    return view, lambda: (torch.cat([memory[:offset], memory[offset + length :]]) == GUARD).all()


@given(rows, st.floats(0, 1))
def test_update_matches_float64_and_spares_neighbours(rows, decay):
    averages = [fenced(length, offset, torch.float32) for length, offset, _, _ in rows]
    sources = [fenced(length, offset, dtype)[0] for length, _, offset, dtype in rows]
    before = [average.double() for average, _ in averages]
    ops.ema_update_([average for average, _ in averages], sources, decay)
    for (average, untouched), old, source in zip(averages, before, sources, strict=True):
        exact = old + (1 - decay) * (source.double() - old)
        # The weight and three operations round once each.
        assert ((average - exact).abs() <= 4 * EPSILON * (old.abs() + source.double().abs())).all()
        assert untouched()


@given(rows)
def test_copy_matches_torch_and_spares_neighbours(rows):
    params = [fenced(length, offset, dtype) for length, offset, _, dtype in rows]
    masters = [fenced(length, offset, torch.float32)[0] for length, _, offset, _ in rows]
    ops.master_copy_([param for param, _ in params], masters)
    for (param, untouched), master in zip(params, masters, strict=True):
        assert_same(param, master.to(param.dtype))
        assert untouched()


@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 5, 9])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("job", ["average", "copy"])
def test_every_kernel_gives_the_bits_of_the_reference(job, dtype, count):
    # Allocated to the byte, so that the sanitizer sees any access beyond.
    sizes = [8192 + 11, 5, 64]
    sources = [torch.randn(n).to(dtype if job == "average" else torch.float32) for n in sizes]
    copies = [[torch.zeros(n, dtype=dtype) for n in sizes]] * (job == "copy")
    averages = [[torch.randn(n) for n in sizes] for _ in range(count or job == "average")]
    weights = [0.9 / (k + 1) for k in range(len(averages))]
    expected = [[tensor.clone() for tensor in column] for column in averages]
    for row, source in enumerate(sources):
        for column, weight in zip(expected, weights, strict=True):
            AVERAGE.reference([source, column[row]], [weight])
    op = COPY if copies else AVERAGE
    Pass(op, [sources, *copies, *averages], same_bits=True).run(weights=weights)
    assert_same(averages, expected)
    assert_same(copies, [[source.to(dtype) for source in sources]] * (job == "copy"))


@pytest.mark.parametrize("dtype", LOW)
def test_every_16_bit_value_is_widened_exactly(dtype):
    source = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    copy, average = torch.zeros(2**16), torch.zeros(2**16)
    ops.master_copy_([copy], [source])
    ops.ema_update_([average], [source], 0)
    assert torch.equal(copy.isnan(), source.isnan())
    assert not average[source.isnan()].any()
    for result in (copy, average):
        assert_same(result[~source.isnan()], source[~source.isnan()].float())


@pytest.mark.parametrize("dtype", LOW)
@pytest.mark.parametrize("offset", [0, 1])
def test_casts_round_as_torch_does_at_every_tie_and_edge(dtype, offset):
    grid = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).float()
    half_step = 1 << (15 if dtype == torch.bfloat16 else 12)
    near = [(grid.view(torch.int32) + half_step + n).view(torch.float32) for n in (-1, 0, 1)]
    edges = [math.nan, math.inf, -math.inf, 65519.9, 65520, 1e-45, 2.0**-25, 3.4e38, -0.0]
    master = torch.cat([grid, *near, torch.tensor(edges)])[offset:]
    param, expected = torch.zeros_like(master, dtype=dtype), master.to(dtype)
    ops.master_copy_([param], [master])
    # torch's own NaN has other bits on each processor.
    assert torch.equal(param.isnan(), expected.isnan())
    assert_same(param[~expected.isnan()], expected[~expected.isnan()])


@pytest.mark.parametrize("dtype", LOW)
def test_refresh_replaces_only_masters_that_no_longer_round_to_their_parameter(dtype):
    master = torch.randn(8192 + 21)
    param = master.to(dtype)
    changed = torch.tensor([0, 9, 4000, 8192 + 20])
    param[changed] += 1
    expected = master.index_copy(0, changed, param[changed].float())
    Pass(REFRESH, [[param], [master]]).run()
    assert_same(master, expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("size", [1 << 19, 1 << 22], ids=["threaded", "too large for the cache"])
def test_a_large_copy(dtype, offset, size):
    master = torch.randn(size + 5)
    (param, untouched), average = fenced(len(master), offset, dtype), torch.zeros_like(master)
    Pass(COPY, [[master], [param], [average]]).run(weights=[0.5])
    assert_same([param, average], [master.to(dtype), master / 2])
    assert untouched()


def test_more_tensors_than_one_launch_holds():
    sources = [torch.full((index % 7,), float(index)) for index in range(700)]
    averages = [torch.zeros_like(source) for source in sources]
    ops.ema_update_(averages, sources, 0.5)
    assert_same(averages, [source / 2 for source in sources])


def test_empty_lists_and_empty_tensors():
    ops.ema_update_([], [], 0.5)
    ops.master_copy_([], [])
    averages = [torch.empty(0), torch.zeros(3), torch.empty(0, 5), torch.zeros(())]
    ops.ema_update_(averages, [torch.ones_like(average) for average in averages], 0.5)
    assert (averages[1].tolist(), averages[3].item()) == ([0.5] * 3, 0.5)


@pytest.mark.parametrize("length", [3, 64])
def test_exact_cases(length):
    def update(average, source, decay):
        averages = [torch.full((length,), average)]
        ops.ema_update_(averages, [torch.full((length,), source)], decay)
        return averages[0]

    def full(value):
        return torch.full((length,), value)

    assert_same(update(math.nan, 2.0, 0), full(2.0))
    assert_same(update(1e30, 1e-3, 0), full(1e-3))
    assert_same(update(2.0, math.nan, 1), full(2.0))
    for constant in (-0.0, 0.0, 0.1, 1e-45, math.inf, -math.inf):
        assert_same(update(constant, constant, 0.9), full(constant))
    assert_same(update(math.inf, 3.0, 0.9), full(3.0))
    assert_same(update(3.0, -math.inf, 0.9), full(-math.inf))
    assert update(math.nan, 1.0, 0.9).isnan().all()
    for decay in (0, 0.3, 0.9):
        assert_same(update(1.0, math.nan, decay), full(1.0))


def test_the_weight_is_formed_in_double():
    average = torch.zeros(16)
    ops.ema_update_([average], [torch.ones(16)], 0.999999)
    assert average[0].item() == pytest.approx(1e-6, rel=1e-7, abs=0)


LAYOUTS = {
    "contiguous": lambda: torch.randn(2, 3, 4, 5),
    "channels_last": lambda: torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    "transposed": lambda: torch.randn(5, 3, 4, 2).transpose(0, 3),
    "strided": lambda: torch.randn(2, 3, 4, 10)[..., ::2],
}


@pytest.mark.parametrize("theirs", LAYOUTS)
@pytest.mark.parametrize("ours", LAYOUTS)
@pytest.mark.parametrize("op", ["update", "copy"])
def test_layouts_are_right_and_fused_where_they_agree(any_backend, op, ours, theirs):
    target, source = LAYOUTS[ours](), LAYOUTS[theirs]()
    expected = target - 0.25 * (target - source) if op == "update" else source
    # Any other fallback is an error in these tests.
    with falls_back("reference" if ours == theirs != "strided" else any_backend, "strides"):
        if op == "update":
            ops.ema_update_([target], [source], 0.75)
        else:
            ops.master_copy_([target], [source])
    assert_same(target, expected)


def test_a_large_strided_tensor_is_taken_in_pieces(any_backend):
    average, source = torch.zeros(3, 2, 400_002)[..., ::2], torch.randn(3, 2, 200_001)
    with falls_back(any_backend, "strides"):
        ops.ema_update_([average], [source], 0.5)
    assert_same(average, source / 2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.bfloat16])
def test_other_dtypes_run_on_the_reference(any_backend, dtype):
    averages, sources = [torch.zeros(9), torch.zeros(9, dtype=dtype)], [torch.ones(9)]
    sources.append(torch.randn(9, dtype=dtype))
    with falls_back(any_backend, "no kernel takes"):
        ops.ema_update_(averages, sources, 0.5)
    assert_same(averages, [source / 2 for source in sources])


def test_a_later_call_follows_new_addresses_shapes_and_dtypes():
    memory, average = torch.ones(32), torch.zeros(32)
    ops.ema_update_([average], [memory], 0)
    ops.ema_update_([average], [memory * 2], 0)
    ops.ema_update_([average[:8]], [memory[:8]], 0)
    assert average.tolist() == [1] * 8 + [2] * 24
    halves = torch.ones(32, dtype=torch.float16)
    ops.ema_update_([average], [halves], 0)
    ops.ema_update_([average], [halves.view(torch.bfloat16)], 0)
    assert torch.equal(bits(average), bits(halves.view(torch.bfloat16).float()))


@given(rows)
def test_a_sum_of_squares_matches_float64_however_it_is_aligned(rows):
    tensors = [fenced(length, offset, dtype)[0] for length, offset, _, dtype in rows]
    parts, aligned = (
        Pass(SQUARES, [each]).run(factor=1.0) for each in (tensors, [t.clone() for t in tensors])
    )
    exact = sum(tensor.double().square().sum().item() for tensor in tensors)
    assert sum(part.double().sum().item() for part in parts) == pytest.approx(exact, rel=1e-6)
    assert_same(parts, aligned)


def test_a_sum_over_more_tensors_than_one_launch_holds():
    parts = Pass(SQUARES, [[torch.full((index % 7,), 2.0) for index in range(700)]]).run(factor=1.0)
    assert sum(part.sum().item() for part in parts) == 4 * 2100


@pytest.mark.parametrize("flag", [0.0, 1.0, 2.0])
def test_a_flag_on_the_device_skips_any_op(flag):
    sources = [torch.ones(size) for size in (5, 3000, 300_000)]
    copies, averages, counts = ([torch.zeros_like(each) for each in sources] for _ in range(3))
    Pass(COPY, [sources, copies, averages]).run(torch.tensor(flag), weights=[0.5])
    Pass(COUNT, [counts]).run(torch.tensor([flag]))
    for column, moved in ((copies, 1), (averages, 0.5), (counts, 1)):
        assert torch.cat(column).unique().tolist() == [0 if flag else moved]


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, torch.half, torch.float, torch.double, torch.int16, torch.int32, torch.int64],
)
def test_a_copy_within_one_dtype_keeps_every_bit(dtype):
    every_half = torch.arange(-(2**15), 2**15).short().repeat(2)[:-12]
    sources = [every_half.view(dtype), every_half[:8].view(dtype)[0]]
    targets = list(map(torch.zeros_like, sources))
    copy = Pass(COPY, [sources, targets])
    copy.run()
    assert ops.backend(targets[0].device) == "reference" or not copy.fallback_rows
    for source, target in zip(sources, targets, strict=True):
        assert torch.equal(
            target.reshape(-1).view(torch.int16), source.reshape(-1).view(torch.int16)
        )
