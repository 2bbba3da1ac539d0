import json
from contextlib import suppress
from types import SimpleNamespace

import nvtx
import pytest
import torch
from torch.profiler import profile, schedule

from corehooks import CallbackGroup, FunctionCallback, Trainer
from corehooks.callbacks import NVTXCallback, ProfilerStepCallback, nvtx as nvtx_module
from tests.helpers import batches, mse, sgd, small_model

PHASES = ["dataloading", "forward", "backward"]


def fit(*callbacks, max_iter=1, loader=None, step=mse):
    trainer = Trainer(callbacks, max_iter=max_iter, grad_accum_iter=2)
    trainer.fit(small_model(), sgd, loader or batches(), step=step)


@pytest.fixture
def ranges(monkeypatch):
    """What goes to the real NVTX functions: a name for a push, None for a pop."""
    events, (push, pop) = [], nvtx_module._push_and_pop()
    assert push in (nvtx.push_range, torch.cuda.nvtx.range_push)
    spies = (lambda name: events.append(name) or push(name), lambda: events.append(None) or pop())
    monkeypatch.setattr(nvtx_module, "_push_and_pop", lambda: spies)
    return events


def test_nvtx_ranges(ranges):
    fit(NVTXCallback())
    assert ranges[::2] == [*PHASES, *PHASES, "optimizer_step"]
    assert ranges[1::2] == [None] * 7


@pytest.mark.parametrize("synchronize", [False, True])
def test_synchronize_waits_just_before_each_end_of_a_range(ranges, monkeypatch, synchronize):
    cuda = SimpleNamespace(is_initialized=lambda: True, synchronize=lambda: ranges.append("wait"))
    monkeypatch.setattr(nvtx_module, "torch", SimpleNamespace(cuda=cuda))
    with CallbackGroup([NVTXCallback(synchronize)]) as group:
        group.on_before_forward()
        group.on_after_forward()
    assert ranges == (["wait", "forward", "wait", None] if synchronize else ["forward", None])


@pytest.mark.parametrize(
    "fault",
    [
        {"step": lambda *_: 1 / 0},
        {"loader": (1 / 0 for _ in "x")},
        {"step": lambda *_: torch.ones(())},
    ],
)
def test_nvtx_ranges_are_closed_after_an_error(ranges, fault):
    with pytest.raises((ZeroDivisionError, RuntimeError)):
        fit(NVTXCallback(), **fault)
    assert ranges[1::2] == [None] * len(ranges[::2]) != []


def test_nvtx_ranges_balance_when_hooks_are_skipped_or_there_is_no_nvtx(ranges, monkeypatch):
    with CallbackGroup([NVTXCallback()]) as group:
        group.on_after_forward()
        group.on_before_dataloading()
        group.on_before_forward()
    assert ranges == ["dataloading", None, "forward", None]
    monkeypatch.undo()
    monkeypatch.setattr(nvtx_module, "find_spec", lambda name: None)
    push, pop = nvtx_module._push_and_pop.__wrapped__()
    push("forward")
    pop()


@pytest.mark.parametrize(("fail_at", "microsteps"), [(None, 4), (3, 3)])
def test_a_real_trace(tmp_path, fail_at, microsteps):
    path = str(tmp_path / "trace.json")
    plan = schedule(wait=1, warmup=1, active=2, repeat=1)
    failing = FunctionCallback(on_after_forward=lambda iteration: 1 / (iteration != fail_at))
    profiler = profile(schedule=plan, on_trace_ready=lambda done: done.export_chrome_trace(path))
    with profiler, suppress(ZeroDivisionError):
        fit(callback := ProfilerStepCallback(profiler), failing, max_iter=5)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    micro, steps = (
        [e for e in events if e.get("name", "").startswith(n)] for n in ("micros", "ProfilerS")
    )
    assert (profiler.step_num, len(steps), len(micro)) == (fail_at or 5, 2, microsteps)
    for event in micro:
        assert any(s["ts"] <= event["ts"] <= s["ts"] + s["dur"] - event["dur"] for s in steps)
    assert not callback._range._exit_callbacks


def test_a_run_too_short_for_the_schedule_or_a_profiler_never_started():
    waiting = profile(schedule=schedule(wait=1, warmup=1, active=1))
    with waiting, pytest.warns(UserWarning, match="after 2 steps, before the profiler recorded"):
        fit(ProfilerStepCallback(waiting), max_iter=2)
    with pytest.warns(UserWarning, match="Start it before"):
        fit(ProfilerStepCallback(profile()))
