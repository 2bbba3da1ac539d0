"""DDP and FSDP2 with a device for each rank, against plain torch in one process."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from corehooks import FunctionCallback, FusedAdamW, Trainer, ops, read_weights
from corehooks.callbacks import EMACallback
from corehooks.testing import Recorder
from tests.helpers import batches, mse, small_model

KIND, FOLDER = sys.argv[1:]
RANK, RANKS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
DEVICE = torch.device("cuda", RANK) if KIND == "cuda" else torch.device("cpu")
DATA, SKIPPED = batches(6, 2 * RANKS), 2


def in_one_process():
    torch.manual_seed(0)
    model = small_model()
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    average = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for batch in DATA[:SKIPPED] + DATA[SKIPPED + 1 :]:
        mse(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        for name, tensor in model.state_dict().items():
            average[name].lerp_(tensor, 0.5)
    raw = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.load_state_dict(average)
    return raw, average, mse(model, DATA[0]).item()


def skip_on_the_last_rank(step, iteration):
    step.skip(step.loss >= (0 if (iteration, RANK) == (SKIPPED, RANKS - 1) else torch.inf))


def train(wrap, folder, steps):
    torch.manual_seed(0)
    model, recorder = wrap(small_model().to(DEVICE)), Recorder("on_log_metrics")
    own = [[part[RANK::RANKS] for part in batch] for batch in DATA]
    callbacks = [
        EMACallback(0.5, apply_at_end=False),
        FunctionCallback(on_check_step=skip_on_the_last_rank),
        recorder,
    ]
    optimizer = FusedAdamW(model.parameters(), 0.01, max_grad_norm=0.1)
    trainer = Trainer(callbacks, max_iter=steps, checkpoint_dir=folder, async_save=True)
    trainer.fit(model, optimizer, own, step=mse, val_loader=own[:1])
    rows = [each["metrics"] for each in recorder.arguments_of("on_log_metrics")]
    return next(row["val/loss"] for row in rows if "val/loss" in row)


if KIND == "cuda":
    torch.cuda.set_device(DEVICE)
dist.init_process_group("nccl" if KIND == "cuda" else "gloo")
assert ops.backend(DEVICE) != "reference"
mesh = init_device_mesh(KIND, (RANKS,))
wrappers = {"ddp": nn.parallel.DistributedDataParallel, "fsdp": lambda m: fully_shard(m, mesh=mesh)}
for name, wrapper in wrappers.items():
    train(wrapper, folder := f"{FOLDER}/{name}", 4)
    loss = train(wrapper, folder, 6)  # It resumes.
    found = read_weights(folder), read_weights(folder, ema=0), loss
    torch.testing.assert_close(found, in_one_process(), rtol=1e-4, atol=1e-5)
    print("passed", name, flush=True)
dist.barrier()
dist.destroy_process_group()
