import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from corehooks import ops
from corehooks.ops import _native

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


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("not run: needs a GPU")


@pytest.fixture(autouse=True)
def _same_start(monkeypatch):
    monkeypatch.delenv("COREHOOKS_BACKEND", raising=False)
    monkeypatch.setattr(_native, "_warned", set())
    monkeypatch.setattr(ops._average, "_plans", [])
    monkeypatch.setattr(ops._copy, "_plans", [])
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
    """Runs a test on each backend. For CUDA, new tensors are on the GPU by default."""
    if request.param == "emulated":
        torch.ops.load_library(EMULATOR)
        sweep = torch.ops.corehooks_emulated.sweep
        monkeypatch.setattr(
            _native.Kernels, "sweep", lambda _, *args, **kwargs: sweep(*args, **kwargs)
        )
    elif request.param in ("cpu-portable", "reference"):
        monkeypatch.setenv("COREHOOKS_BACKEND", request.param)
        assert ops.backend("cpu") == request.param
    elif request.param == "native":
        assert ops.backend("cpu").startswith("cpu-")
    else:
        assert ops.backend("cuda") == "cuda"
        torch.set_default_device("cuda")
    yield request.param
    torch.set_default_device(None)


@pytest.fixture
def launches(monkeypatch):
    """Each native call from here on, as (table, source code, copy code, weights, refresh)."""
    ops.backend("cpu")  # Gets the self-check out of the way.
    calls, sweep = [], _native.Kernels.sweep

    def record(self, *arguments, **keywords):
        calls.append((*arguments, *keywords.values()))
        sweep(self, *arguments, **keywords)

    monkeypatch.setattr(_native.Kernels, "sweep", record)
    return calls
