"""Averages on the CPU, with a worker that is slow. The weights only pretend to be elsewhere."""

import copy
import threading
import time

import pytest
import torch
from torch import nn

from corehooks import EMA, FusedAdamW
from corehooks.ema import _offload
from tests.helpers import assert_same, cloned, perturb


@pytest.fixture
def emas(monkeypatch):
    """A model, an EMA beside it, and one that a worker updates."""
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).bfloat16()
    optimizer = FusedAdamW(model.parameters(), lr=0.1, skip_nonfinite=True)
    near = EMA(model, [0.5, 0.9], optimizer=optimizer)
    ours = {t.data_ptr() for index in (0, 1) for t in near.model_state_dict(index).values()}
    finish = _offload.Offload._finish
    monkeypatch.setattr(_offload, "is_remote", lambda _, average: average.data_ptr() not in ours)
    monkeypatch.setattr(_offload.Offload, "_finish", lambda *a: (time.sleep(0.03), finish(*a))[1])
    return model, optimizer, near, EMA(model, [0.5, 0.9], optimizer=optimizer)


def in_a_swap(model, ema):
    with ema.swapped(1):
        return cloned(model.state_dict())


READS = {
    "state": lambda model, ema: copy.deepcopy(ema.state_dict()),
    "weights": lambda model, ema: cloned(ema.model_state_dict()),
    "swap": in_a_swap,
    "copy": lambda model, ema: copy.deepcopy(ema).state_dict(),
}


@pytest.mark.parametrize("read", READS)
def test_whatever_reads_waits_and_later_writes_do_not_reach_the_average(emas, read):
    model, optimizer, near, far = emas
    for factor in (1, torch.nan, 1):
        (model(torch.randn(3, 4).bfloat16()).square().sum() * factor).backward()
        with near.fused_update(), far.fused_update():
            optimizer.step()
        optimizer.zero_grad()
        perturb(model)
    assert_same(READS[read](model, far), READS[read](model, near))
    assert far.num_updates == 2


def test_an_update_returns_before_its_blend_and_a_load_comes_after_it(emas, monkeypatch):
    model, _, _, far = emas
    state, gate, finish = (
        copy.deepcopy(far.state_dict()),
        threading.Event(),
        _offload.Offload._finish,
    )
    monkeypatch.setattr(_offload.Offload, "_finish", lambda *a: gate.wait(60) and finish(*a))
    view = far.model_state_dict()["0.weight"]
    perturb(model)
    far.update()
    assert_same(view, state["averages"]["0"]["0.weight"])
    gate.set()
    far.load_state_dict(state)
    time.sleep(0.05)
    assert_same(far.state_dict(), state)


def test_an_error_on_the_worker_is_raised(emas, monkeypatch):
    monkeypatch.setattr(_offload.Offload, "_finish", lambda *arguments: 1 / 0)
    emas[3].update()
    with pytest.raises(ZeroDivisionError):
        emas[3].state_dict()


@pytest.mark.parametrize("write", [in_a_swap, lambda model, ema: ema.copy_to()])
def test_another_ema_waits_for_a_side_stream_before_it_writes(emas, monkeypatch, write):
    model, _, near, far = emas
    perturb(model)
    far.side_stream = True
    near.update(), far.update()
    fenced, before = [], cloned(model.state_dict())
    monkeypatch.setattr(
        _offload.Offload,
        "wait_for_side_stream",
        lambda self: fenced.append(cloned(model.state_dict())),
    )
    write(model, near)
    assert_same(fenced[0], before)
