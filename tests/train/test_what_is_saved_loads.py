"""A checkpoint that counts can be resumed, and runs no code."""

import enum
import pickle
import signal
import zlib
from functools import partial

import numpy
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.optim import AdamW, Muon, RMSprop
from torch.optim.lr_scheduler import MultiStepLR, OneCycleLR, StepLR

from corehooks import (
    CheckpointError,
    CombinedOptimizer,
    FunctionCallback,
    FusedAdamW,
    MasterWeightOptimizer,
    Trainer,
    read_weights,
)
from corehooks._checkpoint import distcp_reader, distcp_writer, manifest
from tests.helpers import allocations, assert_same, batches, mse, small_model
from tests.train.short_runs import file_of, fit, saved


class Phase(enum.Enum):
    WARM = 1


def through_a_checkpoint(folder, extras):
    back = []
    callback = FunctionCallback(
        on_save_checkpoint=lambda state_dict: state_dict.update(extras),
        on_load_checkpoint=lambda state_dict: back.append(state_dict),
    )
    fit(folder, callback), fit(folder, callback)
    return back[0]


def test_odd_values_and_layouts_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(distcp_writer, "_FILE_BYTES", 100_000)
    monkeypatch.setattr(distcp_reader, "_REQUEST_BYTES", 30_000)
    extras = {
        "empty": [b"", torch.empty(0, 3), b"\xff"],
        "keys": {numpy.int64(3): "three"},
        "cut": torch.randn(301, 257),
        "one long row": torch.randn(1, 50_000),
        "transposed": torch.randn(300, 200).T,
        "odd": [torch.tensor(True), torch.arange(5)[::2], torch.ones(3).to(torch.float8_e4m3fn)],
    }
    assert_same(through_a_checkpoint(tmp_path, extras), extras)
    theirs = {"extras/cut": torch.empty(301, 257), "extras/odd/0": torch.tensor(False)}
    dcp.load(theirs, checkpoint_id=file_of(tmp_path, ".metadata").parent, no_dist=True)
    assert_same(list(theirs.values()), [extras["cut"], extras["odd"][0]])


@pytest.mark.parametrize(
    ("extras", "blamed"),
    [({"a": {Phase.WARM: 1}}, "extras/a has a key that"), ({"a": [Phase.WARM]}, "extras/a/0")],
)
def test_what_would_not_load_is_named_at_the_save(tmp_path, extras, blamed):
    with pytest.raises(CheckpointError, match=f"{blamed} is a Phase"):
        through_a_checkpoint(tmp_path, extras)
    assert saved(tmp_path) == ["4"]


def test_no_code_of_the_metadata_runs(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    fit(tmp_path / "run")
    path, listing = (file_of(tmp_path, name) for name in (".metadata", "corehooks.json"))
    metadata, entries = pickle.loads(path.read_bytes()), manifest.parse(listing.read_bytes())
    metadata.planner_data = Marker()
    path.write_bytes(content := pickle.dumps(metadata))
    entries.files[path.name], entries.checksums[path.name] = len(content), zlib.crc32(content)
    listing.write_bytes(entries.encoded())
    assert read_weights(tmp_path / "run")
    assert fit(tmp_path / "run", max_iter=5).run.iteration == 5
    assert not (tmp_path / "marker").exists()


def test_ctrl_c_within_torchs_own_writer_stays_ctrl_c(tmp_path):
    class Interrupting(set):
        def __reduce__(self):
            signal.raise_signal(signal.SIGINT)
            return set, ([],)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            through_a_checkpoint(tmp_path, {"a": Interrupting()})
    finally:
        signal.signal(signal.SIGINT, handler)


def train(folder, steps, optimizer, scheduler=None, dtype=torch.bfloat16):
    torch.manual_seed(0)
    model = small_model(dtype)
    Trainer(max_iter=steps, checkpoint_dir=folder).fit(
        model, optimizer, batches(dtype=dtype), step=mse, scheduler=scheduler
    )
    return dict(model.state_dict())


class Momentum16(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            momentum = self.state[each].setdefault("m", torch.zeros_like(each).bfloat16())
            each.sub_(momentum.mul_(0.9).add_(each.grad), alpha=0.1)


def combined(*kinds):
    def make(model):
        matrices, others = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
        return CombinedOptimizer([kinds[0](matrices), kinds[1](others)])

    return make


@pytest.mark.parametrize(
    ("first", "second", "scheduler"),
    [
        (partial(MasterWeightOptimizer, optimizer_class=Momentum16), None, None),
        (AdamW, None, partial(MultiStepLR, milestones=numpy.array([2, 4]))),
        (lambda params: CombinedOptimizer([AdamW(params)]), AdamW, None),
        (FusedAdamW, lambda params: CombinedOptimizer([FusedAdamW(params)]), None),
    ],
)
def test_these_resume_exactly(tmp_path, first, second, scheduler):
    train(tmp_path, 3, first, scheduler)
    assert_same(train(tmp_path, 8, second or first, scheduler), train(None, 8, first, scheduler))


def test_a_part_that_would_lose_its_masters_is_refused(tmp_path):
    train(tmp_path, 2, combined(Muon, FusedAdamW))
    with pytest.raises(CheckpointError, match="was Muon and AdamW with masters, and this run's"):
        train(tmp_path, 4, combined(Muon, AdamW))


def test_momentum_that_comes_with_a_schedule_keeps_its_saved_value(tmp_path):
    train(tmp_path, 2, RMSprop)
    with pytest.raises(CheckpointError, match="cycle_momentum=False"), pytest.warns(UserWarning):
        train(tmp_path, 4, RMSprop, partial(OneCycleLR, max_lr=0.01, total_steps=9))
    with pytest.warns(UserWarning) as caught:
        train(tmp_path, 4, partial(RMSprop, momentum=0.9), partial(StepLR, step_size=9))
    assert any("momentum is 0.9 here and was 0" in str(each.message) for each in caught)


def test_a_question_mark_in_a_stores_folder_is_named():
    with pytest.raises(CheckpointError, match=r"its \? begins a URL's query"):
        fit("memory://bucket/does-it-help?-v2")


def test_a_resume_keeps_what_it_has_read_in_place_of_copying_it(tmp_path):
    def large():
        return nn.Sequential(nn.Linear(4, 500), nn.Linear(500, 500), nn.Linear(500, 1))

    fit(tmp_path, model=large(), optimizer=FusedAdamW)
    with allocations() as sizes:
        fit(tmp_path, model=(model := large()), optimizer=FusedAdamW)
    assert sizes.count(model[1].weight.nbytes) == 4  # The weight, its saved value and two moments.
