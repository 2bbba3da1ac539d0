"""A resume goes on with the samples that have not been seen, or says that it cannot."""

import gc
import os
import random
import signal

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from corehooks import CheckpointError, FunctionCallback, Trainer
from corehooks.core._contract import HOOKS

DATA = torch.arange(96.0)[:, None]


def fit(folder, steps, loader, **options):
    def step(model, batch):
        seen.extend(int(each) for each in batch[:, 0])
        return model(batch).mean()

    seen = []
    trainer = Trainer(max_iter=steps, checkpoint_dir=folder, **options)
    trainer.fit(nn.Linear(1, 1), torch.optim.SGD, loader, step=step)
    return seen


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(DATA)


class Augmented(Dataset):
    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        return DATA[index] + random.SystemRandom().random() / 2


class OwnShuffle:
    def __init__(self):
        self.draw = random.Random(0)

    def __iter__(self):
        return iter(self.draw.sample(range(len(DATA)), len(DATA)))


class Cut:
    def __init__(self, size, kind):
        self.starts, self.kind = range(0, len(DATA), size), kind

    def __len__(self):
        return len(self.starts)

    def __iter__(self):
        return (self.kind(range(start, start + self.starts.step)) for start in self.starts)


LOADERS = {
    "in order": lambda size: DataLoader(DATA, size),
    "shuffled": lambda size: DataLoader(DATA, size, shuffle=True),
    "augmented": lambda size: DataLoader(Augmented(), size, shuffle=True),
    "workers": lambda size: DataLoader(DATA, size, True, num_workers=1, persistent_workers=True),
    "batch sampler": lambda size: DataLoader(
        DATA, batch_sampler=BatchSampler(RandomSampler(DATA), size, False)
    ),
    "arrays": lambda size: DataLoader(DATA, batch_sampler=np.arange(96).reshape(-1, size)),
    "tensors": lambda size: DataLoader(DATA, batch_sampler=torch.arange(96).split(size)),
    "tuples": lambda size: DataLoader(DATA, batch_sampler=Cut(size, tuple)),
    "iterators": lambda size: DataLoader(DATA, batch_sampler=Cut(size, iter)),
    "arrays as keys": lambda size: DataLoader(DATA, None, sampler=Cut(size, np.array)),
    "streamed": lambda size: DataLoader(Streamed(), size),
    "stateful": lambda size: StatefulDataLoader(DATA, size, shuffle=True),
    "stateful, streamed": lambda size: StatefulDataLoader(Streamed(), size),
    "stateful, batches": lambda size: StatefulDataLoader(DATA, batch_sampler=Cut(size, list)),
    "a list": lambda size: list(DATA.split(size)),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_each_epoch_has_each_sample_once_whatever_the_batch_sizes(tmp_path, kind):
    seen = []
    # The second run ends within the first epoch, and the fourth exactly with it.
    for steps, size in [(3, 8), (5, 12), (7, 12), (13, 4), (15, 16), (19, 16)]:
        seen += fit(tmp_path, steps, LOADERS[kind](size))
    assert [sorted(seen[:96]), sorted(seen[96:])] == [list(range(96))] * 2


def test_batches_are_whole_after_a_count_that_they_do_not_divide(tmp_path):
    fit(tmp_path, 1, DataLoader(DATA, 5))
    assert fit(tmp_path, 3, DataLoader(DATA, 8, drop_last=True)) == list(range(5, 21))


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (lambda: DataLoader(DATA, 8, sampler=OwnShuffle()), None, "another order"),
        (lambda: DataLoader(DATA, 8), lambda: DataLoader(DATA, 8, True), "another order"),
        (lambda: list(DATA.split(8)), lambda: list(DATA.split(7)), "begins after 24 samples"),
        (lambda: list(DATA.split(8)), lambda: list(DATA.split(8))[:2], "ends after 2 batches"),
        (
            lambda: DataLoader(Streamed(), 8),
            lambda: DataLoader(Streamed(), 8, num_workers=2),
            "took turns",
        ),
    ],
)
def test_an_order_that_cannot_be_repeated_is_refused_with_a_way_on(tmp_path, first, second, cause):
    second = second or first
    fit(tmp_path, 15, first())
    with pytest.raises(CheckpointError, match=rf"{cause}.*restart_epoch=True.*StatefulDataLoader"):
        fit(tmp_path, 16, second())
    assert fit(tmp_path, 15, second()) == []  # With nothing left to train, the data do not matter.
    assert fit(tmp_path, 16, second(), restart_epoch=True)


class Buffered(IterableDataset):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        waiting = list(DATA)
        while waiting:
            yield waiting.pop(self.draw(min(20, len(waiting))))


DRAWS = [lambda n: int(torch.randint(n, ())), random.randrange, np.random.randint]


@pytest.mark.parametrize("by_loader", range(3))
@pytest.mark.parametrize("by_training", range(3))
def test_a_global_generator_loses_the_order_only_if_training_shares_it(
    tmp_path, by_loader, by_training
):
    def run(steps, **options):
        dropout = FunctionCallback(on_before_forward=lambda: DRAWS[by_training](9))
        loader = DataLoader(Buffered(DRAWS[by_loader]), 8)
        return fit(tmp_path, steps, loader, callbacks=[dropout], **options)

    seen = run(5)
    if by_loader == by_training:
        with pytest.raises(CheckpointError, match="draws from a global generator"):
            run(12)
        seen = []
    assert sorted(seen + run(12 if seen else 17, restart_epoch=True)) == list(range(96))


@pytest.fixture
def use_bit_generator():
    original = np.random.get_bit_generator()
    yield lambda kind, seed: np.random.set_bit_generator(getattr(np.random, kind)(seed))
    np.random.set_bit_generator(original)


def drawn_by_numpy():
    return torch.tensor([[np.random.randint(1000)], [1000 * np.random.randn()]])


@pytest.mark.parametrize("kind", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_each_of_numpys_bit_generators_resumes_exactly(tmp_path, use_bit_generator, kind):
    use_bit_generator(kind, 0)
    expected = fit(tmp_path / "whole", 8, drawn_by_numpy)
    use_bit_generator(kind, 0)
    seen = fit(tmp_path / "parts", 3, drawn_by_numpy)
    use_bit_generator(kind, 1)
    assert seen + fit(tmp_path / "parts", 8, drawn_by_numpy) == expected


@pytest.mark.parametrize(("before", "after"), [("MT19937", "PCG64"), ("PCG64", "MT19937")])
def test_a_script_may_change_its_bit_generator(tmp_path, use_bit_generator, before, after):
    use_bit_generator(after, 1)
    expected = fit(tmp_path / "fresh", 5, drawn_by_numpy)
    use_bit_generator(before, 0)
    fit(tmp_path / "parts", 3, drawn_by_numpy)
    use_bit_generator(after, 1)
    assert fit(tmp_path / "parts", 8, drawn_by_numpy) == expected


class Reporting(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.tensor([float(gc.isenabled())])


def test_no_code_of_the_users_runs_while_the_collector_is_paused(tmp_path):
    hooks = [hook for hook in HOOKS if "checkpoint" in hook]
    watch = FunctionCallback(**dict.fromkeys(hooks, lambda: seen.append(gc.isenabled())))
    watch.state_dict = lambda: seen.append(gc.isenabled()) or {}
    watch.load_state_dict = lambda state: seen.append(gc.isenabled())
    seen = []
    for steps in (2, 4):
        seen += fit(tmp_path, steps, DataLoader(Reporting(), 4, num_workers=1), callbacks=[watch])
    assert len(seen) > 16 and all(seen)


class Signalling(Dataset):
    def __init__(self, in_worker):
        self.in_worker, self.loaded = in_worker, 0

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        self.loaded += 1
        if index == 9:  # As a scheduler does, to the job and its workers.
            os.kill(os.getppid() if self.in_worker else os.getpid(), signal.SIGUSR1)
            if self.in_worker:
                os.kill(os.getpid(), signal.SIGUSR1)
        return DATA[index]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_signal_while_the_data_are_wound_forward_ends_the_run_at_once(tmp_path, workers):
    fit(tmp_path, 9, DataLoader(DATA, 8))
    data = Signalling(workers)
    with pytest.warns(UserWarning, match="SIGUSR1 ended training at iteration 9"):
        assert fit(tmp_path, 12, DataLoader(data, 8, num_workers=workers), signals="USR1") == []
    assert data.loaded <= 16
    assert fit(tmp_path, 12, DataLoader(DATA, 8)) == list(range(72, 96))


def test_restart_epoch_changes_nothing_where_the_order_is_known(tmp_path):
    fit(tmp_path, 2, DataLoader(DATA, 8))
    assert fit(tmp_path, 3, DataLoader(DATA, 8), restart_epoch=True) == list(range(16, 24))
