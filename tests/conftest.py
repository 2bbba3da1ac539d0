import importlib.util
import os
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from corehooks import ops
from corehooks.ops import _native, _pass

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")

# Set by tests/cuda, which runs the op tests again on the CUDA source compiled for the host.
EMULATOR = os.environ.get("COREHOOKS_TEST_EMULATOR")
BACKENDS = ["native", "cpu-portable", "reference", pytest.param("cuda", marks=pytest.mark.gpu)]
if torch.backends.cpu.get_cpu_capability() == "AVX512":  # Elsewhere "native" covers it.
    BACKENDS.append("cpu-avx2")
WITHOUT_KERNELS = ["foreach", "foreach with no compiler"]
if EMULATOR:
    spec = importlib.util.spec_from_file_location("corehooks.ops._cpu", EMULATOR)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    torch.ops.load_library(EMULATOR)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("not run: needs a GPU")


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    monkeypatch.delenv("COREHOOKS_BACKEND", raising=False)
    monkeypatch.setattr(_native, "_warned", set())
    torch.manual_seed(0)


@pytest.fixture
def offline_wandb(tmp_path, monkeypatch):
    import wandb

    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}
    settings |= {"X_DISABLE_STATS": "true", "X_DISABLE_META": "true", "CONSOLE": "off"}
    for name in ("DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        settings[name] = str(tmp_path)
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    yield wandb
    wandb.teardown()


@pytest.fixture(params=["emulated"] if EMULATOR else BACKENDS)
def backend(request, monkeypatch):
    """Runs a test on each backend whose averages have the bits of the reference."""
    yield from use_backend(request.param, monkeypatch)


@pytest.fixture(params=["emulated"] if EMULATOR else [*BACKENDS, *WITHOUT_KERNELS])
def any_backend(request, monkeypatch):
    yield from use_backend(request.param, monkeypatch)


@pytest.fixture(params=[*WITHOUT_KERNELS, pytest.param("foreach on cuda", marks=pytest.mark.gpu)])
def without_kernels(request, monkeypatch):
    yield from use_backend(request.param, monkeypatch)


def use_backend(name, monkeypatch):
    """For CUDA, new tensors are on the GPU by default."""
    if name == "foreach with no compiler":
        monkeypatch.setattr(_native, "library", lambda kind: "it was not built.")
    elif name == "foreach on cuda":
        torch.set_default_device("cuda")
    name = name.split()[0]
    if name in ("cpu-avx2", "cpu-portable", "reference", "foreach"):
        monkeypatch.setenv("COREHOOKS_BACKEND", name)
        assert ops.backend("cpu") == name.replace("foreach", "reference")
    elif name == "cuda":
        assert ops.backend("cuda") == "cuda"
        torch.set_default_device("cuda")
    else:
        assert ops.backend("cpu").startswith("cpu-")
    yield name
    torch.set_default_device(None)


@pytest.fixture
def launches(monkeypatch):
    """Each launch of a kernel from here on, as its op's name and its rows of tensors."""
    ops.backend("cpu")  # Gets the self-check out of the way.
    calls, original = [], _pass.Pass.run_kernels

    def record(self, *arguments, **keywords):
        for _, batch, _ in self._batches:
            calls.append((self._op.name, list(map(self._row, self._engine.rows(batch)))))
        return original(self, *arguments, **keywords)

    monkeypatch.setattr(_pass.Pass, "run_kernels", record)
    return calls
