"""One of two ranks that share nothing but a store. Its argument is a URL."""

import os
import sys

import fsspec
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from corehooks import CheckpointError, Trainer, reconstruct_ema
from corehooks.callbacks import EMACallback, EMASnapshotCallback
from tests.helpers import assert_same, batches, mse, sgd, small_model
from tests.train.programs import job

URL, RANK = sys.argv[1], int(os.environ["RANK"])


def resumes_exactly(parallel, **settings):
    def train(folder, *callbacks, seed=0):
        snapshots = EMASnapshotCallback(f"{URL}/{parallel}-{bool(folder)}", 3)
        return job.train(folder, snapshots, *callbacks, parallel=parallel, seed=seed, **settings)

    train(f"{URL}/{parallel}", job.stop_at(3))
    resumed = train(f"{URL}/{parallel}", seed=1)
    settings = {"max_iter": settings["max_iter"]}
    assert_same(resumed, train(None))
    dist.barrier()
    assert_same(*(reconstruct_ema(f"{URL}/{parallel}-{each}", 0.1) for each in (True, False)))


def train_many_layers(name, layers=12, width=256, is_sharded=True):
    torch.manual_seed(is_sharded)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    if is_sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    optimizer, averaging = (
        torch.optim.AdamW(model.parameters()),
        EMACallback(0.5, apply_at_end=False),
    )
    trainer = Trainer([averaging], max_iter=1, checkpoint_dir=f"{URL}/{name}")
    trainer.fit(model, optimizer, [torch.ones(width)], step=lambda m, x: m(x).sum())
    return job.whole([model.state_dict(), optimizer.state_dict()["state"], averaging.state_dict()])


def damage_to_one_ranks_part_stops_both():
    train_many_layers("damaged")
    if RANK:
        system = fsspec.filesystem("s3")
        (path,) = system.glob(f"{URL}/damaged/*/*/__1_0.distcp")
        content = bytearray(system.cat_file(path))
        content[len(content) // 2] ^= 1
        system.pipe_file(path, bytes(content))
    dist.barrier()
    with pytest.raises(CheckpointError, match="checksum of __1_0"):
        train_many_layers("damaged")


def a_bad_place_stops_both_before_the_first_step():
    for place, message in (("local", "Rank 1 does not see"), (f"{URL}/denied", "On rank 1")):
        with pytest.raises(CheckpointError, match=message):
            trainer = Trainer(max_iter=1, checkpoint_dir=place)
            trainer.fit(small_model(), sgd, batches(), step=lambda *_: pytest.fail("It trains."))


def a_failed_upload_stops_both():
    with pytest.raises(CheckpointError, match=r"older checkpoints are untouched.*Access Denied"):
        trainer = Trainer(max_iter=2, save_iter=1, keep_last=1, checkpoint_dir=f"{URL}/failing")
        trainer.fit(small_model(), sgd, batches(), step=mse)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    resumes_exactly("fsdp", max_iter=6, save_iter=2, keep_last=1, async_save=True)
    resumes_exactly("ddp", max_iter=6)
    for _ in ("save", "load"):
        train_many_layers("layers")
    whole = train_many_layers("whole", 1, 1024, is_sharded=False)
    assert_same(train_many_layers("whole", 1, 1024), whole)
    damage_to_one_ranks_part_stops_both()
    a_bad_place_stops_both_before_the_first_step()
    a_failed_upload_stops_both()
    dist.barrier()
    dist.destroy_process_group()
