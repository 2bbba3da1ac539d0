"""The manual's own loop, under DDP or FSDP2: broken by SIGTERM, it must end as an unbroken one."""

import os
import re
import signal
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from corehooks import Trainer, read_weights
from tests.helpers import assert_same

PAGE = (Path(__file__).parents[3] / "docs/trainer.md").read_text()
EXAMPLE = re.search(r"## Your own loop.*?```python\n(.*?)\nassert best", PAGE, re.DOTALL)[1]


def run(folder, wrap, killed_at=None):
    def count(module, arguments):
        calls.append(module.training)
        if sum(calls) == killed_at and dist.get_rank():
            os.kill(os.getpid(), signal.SIGTERM)

    torch.manual_seed(0)
    model, data, calls = (
        torch.nn.Linear(4, 2),
        torch.utils.data.TensorDataset(torch.randn(64, 4)),
        [],
    )
    model.register_forward_pre_hook(count)
    sampler = torch.utils.data.DistributedSampler(data)
    loader = torch.utils.data.DataLoader(data, batch_size=8, sampler=sampler)
    folder.mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    names = {"torch": torch, "Trainer": Trainer, "model": wrap(model), "loader": loader}
    exec(EXAMPLE, names)
    dist.barrier()
    return read_weights("own-loop", raw=True), read_weights(names["best"].path), names["best"].best


def main(folder):
    dist.init_process_group("gloo")
    warnings.simplefilter("error")
    warnings.filterwarnings("ignore", "SIGTERM ended|FSDP2-wrapped module")
    for name, wrap in (("ddp", torch.nn.parallel.DistributedDataParallel), ("fsdp", fully_shard)):
        try:
            run(folder / name / "broken", wrap, killed_at=27)
        except SystemExit:
            resumed = run(folder / name / "broken", wrap)
            assert_same(resumed, run(folder / name / "unbroken", wrap))
            if dist.get_rank() == 0:
                print("passed", name, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
