"""A resume goes on with the samples that have not been seen, or says that it cannot."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from corehooks import CheckpointError, Trainer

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


def test_restart_epoch_changes_nothing_where_the_order_is_known(tmp_path):
    fit(tmp_path, 2, DataLoader(DATA, 8))
    assert fit(tmp_path, 3, DataLoader(DATA, 8), restart_epoch=True) == list(range(16, 24))
