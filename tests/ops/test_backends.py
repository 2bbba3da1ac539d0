"""Which backend runs, what is said when none does, and how the ops sit in torch."""

import re
import shutil
from unittest.mock import Mock

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.fx.experimental.proxy_tensor import make_fx

from corehooks import EMA, FusedAdamW, ops
from corehooks.ops import FallbackWarning, _native, _stochastic, _validate
from corehooks.ops._reference import OPS
from tests.helpers import ROOT, allocations, assert_same, no_waiting, python

USE = """
import torch, corehooks.ops as ops
for size in (2, 3):
    average = torch.zeros(size)
    ops.ema_update_([average], [torch.ones(size)], 0.5)
print(ops.backend("cpu"), average.tolist())
"""
BROKEN = [(None, "not built"), (b"junk", "did not load")]


def use_a_copy(folder, without, library=None, content=None):
    """Runs USE on a copy of the package that lacks some files, or has `content` as a library."""
    ignore = shutil.ignore_patterns(*without)
    shutil.copytree(ROOT / "corehooks", folder / "corehooks", ignore=ignore)
    if content:
        (folder / f"corehooks/ops/{library}.abi3.so").write_bytes(content)
    return python("-W", "always", "-c", USE, cwd=folder)


@pytest.mark.parametrize(("content", "reason"), BROKEN)
def test_without_the_library_one_warning_gives_reason_and_cure(tmp_path, content, reason):
    result = use_a_copy(tmp_path, ["*.so"], "_cpu", content)
    assert result.stdout == "reference [0.5, 0.5, 0.5]\n"
    assert result.stderr.count("FallbackWarning") == 1
    assert reason in result.stderr
    assert "C++ compiler" in result.stderr
    assert "python3-dev" in result.stderr


@pytest.mark.parametrize(("content", "reason"), BROKEN)
def test_the_cpu_kernels_run_without_the_cuda_library(tmp_path, content, reason):
    result = use_a_copy(tmp_path, ["_cuda*"], "_cuda", content)
    assert result.stdout == f"{ops.backend('cpu')} [0.5, 0.5, 0.5]\n"
    assert "FallbackWarning" not in result.stderr
    assert reason in python("-m", "corehooks", "info", cwd=tmp_path).stdout


def test_a_clone_that_hides_the_installed_package_says_so(tmp_path):
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    message = use_a_copy(tmp_path, ["*.so", "_build.json"]).stderr
    assert "run from another folder" in message
    assert "build_ext --inplace" in message


@pytest.mark.parametrize(
    ("fault", "fix"), [("wrong", "Report it"), ("no kernel image", "TORCH_CUDA_ARCH_LIST")]
)
def test_a_kernel_that_fails_its_self_check_is_not_used(monkeypatch, fault, fix):
    def broken(launcher, batch, keywords):
        keywords["partials"].zero_()
        if fault != "wrong":
            raise RuntimeError("no kernel image is available for execution on the device")

    monkeypatch.setattr(_native, "_backends", {})
    monkeypatch.setattr(_native.engine(), "launch", broken)
    average = torch.zeros(3)
    with pytest.warns(FallbackWarning, match=f"{fault}.*{fix}") as caught:
        ops.ema_update_([average], [torch.ones(3)], 0.5)
    assert (ops.backend("cpu"), average.tolist()) == ("reference", [0.5] * 3)
    assert "C++ compiler" not in str(caught[0].message)


@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("CUDA error: out of memory")])
def test_a_self_check_that_runs_out_of_memory_is_made_later(monkeypatch, error):
    monkeypatch.setattr(_native, "_backends", {})
    with monkeypatch.context() as patch:
        patch.setattr(_native.engine(), "launch", Mock(side_effect=error))
        assert ops.backend("cpu").startswith("cpu-")
    monkeypatch.setattr(_native.engine(), "launch", launch := Mock(wraps=_native.engine().launch))
    assert ops.backend("cpu").startswith("cpu-")
    assert launch.call_count == len(OPS)


def test_an_error_of_torchs_in_the_self_check_is_raised_and_costs_no_kernel(monkeypatch):
    monkeypatch.setattr(_native, "_backends", {})
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="earlier assert"):
        patch.setattr(torch, "allclose", Mock(side_effect=RuntimeError("an earlier assert")))
        ops.backend("cpu")
    assert ops.backend("cpu").startswith("cpu-")


@pytest.mark.slow
def test_500_new_processes_all_keep_their_kernels():
    program = """
import os, torch
from corehooks import ops
lost = 0
for _ in range(500):
    if not (child := os.fork()):
        torch.set_num_threads(2)
        os._exit(ops.backend("cpu") == "reference")
    lost += os.waitpid(child, 0)[1] != 0
print(lost)
"""
    assert python("-c", program, OMP_NUM_THREADS="2").stdout == "0\n"


@pytest.mark.gpu
def test_a_first_use_while_waiting_is_forbidden_keeps_the_kernels(monkeypatch):
    monkeypatch.setattr(_native, "_backends", {})
    average, source = torch.zeros(3, device="cuda"), torch.ones(3, device="cuda")
    with no_waiting():
        ops.ema_update_([average], [source], 0.5)
        assert torch.cuda.get_sync_debug_mode() == 2
    assert (ops.backend("cuda"), average.tolist()) == ("cuda", [0.5] * 3)


def test_a_torch_that_is_too_new_takes_the_stable_way_or_falls_back():
    result = python("-c", f"import torch; torch.__version__ = '2.99.0'\n{USE}")
    has_stable_way = torch.__version__ >= "2.14"
    backend = ops.backend("cpu") if has_stable_way else "reference"
    assert result.stdout == f"{backend} [0.5, 0.5, 0.5]\n"
    assert has_stable_way or "this torch is newer" in result.stderr


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_the_self_check_notices_a_fault_in_any_op(monkeypatch, op):
    engine, read, launch, names = (
        _native.engine(),
        _native.engine().read,
        _native.engine().launch,
        [],
    )

    def faulty(launcher, batch, keywords):
        launch(launcher, batch, keywords)
        name, columns = names[-1]
        if name == op.name:
            (keywords["partials"] if name == "squares" else columns[-1][0])[-1] *= 1.1

    monkeypatch.setattr(_native, "_backends", {})
    monkeypatch.setattr(engine, "read", lambda *given: names.append(given[:2]) or read(*given))
    monkeypatch.setattr(engine, "launch", faulty)
    assert f"results of {op.name} are wrong" in _native.backend_for(torch.device("cpu")).problem


def test_the_self_check_notices_other_random_bits(monkeypatch):
    monkeypatch.setattr(_native, "_backends", {})
    monkeypatch.setattr(_stochastic, "_FOR_COLUMN", (*_stochastic._FOR_COLUMN[:2], 12345))
    assert "results of stochastic_adamw, " in _native.backend_for(torch.device("cpu")).problem


def test_every_op_of_the_engine_has_a_reference():
    sources = "".join(path.read_text() for path in (ROOT / "csrc/ops").iterdir())
    declared = re.findall(r'"(\w+)"', "".join(re.findall(r"kName =[^;]*", sources)))
    assert sorted(set(declared)) == sorted(op.name for op in OPS)


@pytest.mark.parametrize(
    "options", [{}, {"tracing_mode": "fake"}, {"tracing_mode": "symbolic"}, {"pre_dispatch": True}]
)
def test_a_traced_graph_works_on_the_tensors_that_it_is_given(options):
    def step(average, param, master):
        ops.master_copy_([param], [master])
        ops.ema_update_([average], [param], 0.5)

    first, second = ([torch.zeros(3), torch.zeros(3).bfloat16(), torch.ones(3)] for _ in range(2))
    graph = make_fx(step, **options)(*first)
    traced = [tensor.clone() for tensor in first]
    graph(*second)
    assert_same(first, traced)
    assert (second[0].tolist(), second[1].tolist()) == ([0.5] * 3, [1] * 3)


def test_an_ema_that_was_traced_goes_back_to_the_kernels(launches):
    model = torch.nn.Linear(3, 3)
    ema = EMA(model, 0.5)
    graph = make_fx(lambda: ema.update())()
    assert not launches
    assert "aten.where" in graph.code
    ema.update()
    assert len(launches) == 1


@pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() != "AVX512", reason="not run: needs AVX-512"
)
@pytest.mark.parametrize("moments", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("dtype", "masters"),
    [(torch.float32, True), (torch.float16, True), (torch.bfloat16, True), (torch.bfloat16, False)],
)
def test_avx512_steps_to_the_bits_of_avx2(monkeypatch, dtype, masters, moments):
    def train():
        torch.manual_seed(0)
        # Unaligned, with tails of each kind, and large enough for the streaming stores.
        sizes = [1, 15, 16, 47, 8197, (1 << 22) + 19]
        model = torch.nn.ParameterList(torch.randn(size + 1).to(dtype)[1:] for size in sizes)
        formats = {"moment_dtype": moments, "master_weights": masters}
        optimizer = FusedAdamW(model.parameters(), max_grad_norm=1, **formats)
        ema = EMA(model, 0.9, optimizer=optimizer)
        for parameter in model:
            parameter.grad = torch.randn_like(parameter)
        for _ in range(2):
            with ema.fused_update():
                optimizer.step()
        ema.update()
        ema.copy_to()
        return ops.backend("cpu"), [model.state_dict(), optimizer.state_dict(), ema.state_dict()]

    widest, expected = train()
    monkeypatch.setenv("COREHOOKS_BACKEND", "cpu-avx2")
    narrower, found = train()
    assert (widest, narrower) == ("cpu-avx512", "cpu-avx2")
    assert_same(found, expected)


def test_an_unknown_backend_is_an_error(monkeypatch):
    monkeypatch.setenv("COREHOOKS_BACKEND", "refrence")
    with pytest.raises(ValueError, match="COREHOOKS_BACKEND must be one of 'reference'"):
        ops.backend("cpu")


def test_a_list_is_grouped_by_dtype_and_device(launches):
    dtypes = [torch.bfloat16, torch.float32, torch.float16] * 3
    sources = [torch.full((5,), 3.0, dtype=dtype) for dtype in dtypes]
    averages = [torch.ones(5) for _ in sources]
    meta = [torch.ones(5, device="meta") for _ in range(3)]
    with pytest.warns(FallbackWarning, match="no kernel for meta"):
        ops.ema_update_([*meta[:2], *averages], [meta[2], torch.ones(5), *sources], 0.5)
    assert [len(rows) for _, rows in launches] == [3, 3, 3]
    assert all((average == 2).all() for average in averages)


def test_sources_from_another_device_share_one_staging_buffer(monkeypatch, launches):
    sources = [torch.randn(2, 3, 4, 5).bfloat16(), torch.randn(1000).bfloat16()[::2]]
    averages = [torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.zeros(500)]
    # As if the sources were on a GPU. The marked test below has the real thing.
    ours = set(map(id, sources))
    monkeypatch.setattr(_validate, "spans_devices", lambda cells: id(cells[0]) in ours)
    for _ in range(2):
        ops.ema_update_(averages, sources, 1)
    with allocations() as sizes:
        ops.ema_update_(averages, sources, 0.5)
    assert_same(averages, [source.float() / 2 for source in sources])
    assert sizes == []
    assert len({rows[0][0].data_ptr() for _, rows in launches[-2:]}) == 1


def test_the_ops_pass_opcheck(backend):
    targets, sources = [torch.zeros(5), torch.zeros(2, 3)], [torch.ones(5), torch.ones(2, 3)]
    results = torch.library.opcheck(torch.ops.corehooks.ema_update_, (targets, sources, 0.5))
    halves = [target.bfloat16() for target in targets]
    copies = torch.library.opcheck(torch.ops.corehooks.master_copy_, (halves, sources))
    assert {*results.values(), *copies.values()} == {"SUCCESS"}


def test_the_ops_compile_into_one_graph():
    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(average, param, master):
        ops.master_copy_([param], [master + 1])
        ops.ema_update_([average], [param], 0.5)
        return average * 2

    param = torch.nn.Parameter(torch.zeros(3, dtype=torch.bfloat16))
    assert step(torch.zeros(3), param, torch.ones(3)).tolist() == param.tolist() == [2] * 3


@pytest.mark.parametrize("inside", [False, True])
def test_an_update_beside_a_compiled_model_causes_no_recompilation(inside):
    torch._dynamo.reset()
    model, counter = torch.nn.Linear(3, 3), CompileCounter()
    ema = EMA(model)

    @torch.compile(backend=counter)
    def step(x):
        y = model(x).sum()
        if inside:
            ema.update()
        return y

    with torch._dynamo.config.patch(error_on_recompile=True):
        for _ in range(4):
            step(torch.ones(3))
            ema.update()
            with ema.swapped():
                pass
    assert (counter.frame_count, ema.num_updates) == (1, 8 if inside else 4)


@pytest.mark.gpu
def test_work_goes_to_the_current_stream():
    average, source = torch.zeros(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda")
    ops.ema_update_([average], [source], 0.5)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        source.fill_(2)
        ops.ema_update_([average], [source], 0.5)
    torch.cuda.synchronize()
    assert (average == 1).all()


@pytest.mark.gpu
def test_every_device_in_one_list_and_within_a_pair():
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    pairs = [(ours, theirs) for ours in devices for theirs in devices]
    averages = [torch.zeros(99, device=ours) for ours, _ in pairs]
    ops.ema_update_(averages, [torch.ones(99, device=theirs) for _, theirs in pairs], 0.5)
    assert all((average == 0.5).all() for average in averages)
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_the_ops_never_synchronise_and_can_be_captured():
    averages = [torch.zeros(300, device="cuda") for _ in range(400)]
    sources = [torch.ones(300, device="cuda") for _ in averages]
    ops.backend("cuda")
    with no_waiting():
        ops.ema_update_(averages, sources, 0.5)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ops.ema_update_(averages, sources, 0.5)
    graph.replay()
    graph.replay()
    assert_same(averages, [source * 0.875 for source in sources])


@pytest.mark.gpu
def test_over_two_billion_elements():
    master = torch.zeros(2**31 + 9, device="cuda")
    master[-9:] = 1
    param = torch.full_like(master, 5, dtype=torch.bfloat16)
    ops.master_copy_([param], [master])
    assert (param.max().item(), param[-10:].tolist()) == (1, [0] + [1] * 9)
