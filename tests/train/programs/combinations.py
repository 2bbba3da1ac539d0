"""Draws a combination of features, stops it at a random step, and compares every bit.

All values are random, so each tells its place, and a permutation shows.
"""

import math
import random
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim import SGD, Adagrad, AdamW, RMSprop

from corehooks import CombinedOptimizer, FusedAdamW, MasterWeightOptimizer, Trainer
from corehooks._torch.tensors import local
from corehooks.callbacks import EMACallback
from tests.helpers import assert_same

STEPS = 7
OPTIMIZERS = {
    "AdamW": AdamW,
    "fused AdamW": partial(AdamW, fused=True),
    "foreach AdamW": partial(AdamW, foreach=True, amsgrad=True),
    "fused SGD": partial(SGD, momentum=0.9, fused=True),
    "foreach SGD": partial(SGD, momentum=0.9, foreach=True),
    "fused Adagrad": partial(Adagrad, fused=True),
    "RMSprop": partial(RMSprop, momentum=0.5, centered=True),
    "ours": partial(FusedAdamW, max_grad_norm=1),
    "ours in 16 bits": partial(FusedAdamW, moment_dtype=torch.bfloat16, master_weights=False),
    "masters": partial(MasterWeightOptimizer, optimizer_class=AdamW, fused=True),
    "combined": lambda groups, lr: CombinedOptimizer(
        [AdamW(groups, lr, fused=True)], max_grad_norm=1
    ),
}


def draw(seed, ranks):
    choose = random.Random(seed).choice
    parallel = choose(["ddp", "fsdp"]) if ranks > 1 else None
    is_sharded = parallel == "fsdp"  # That takes no other layout, and no parameter outside.
    case = {
        "parallel": parallel,
        "dtype": choose([torch.float32, torch.bfloat16]),
        "channels_last": not is_sharded and choose([False, True, True]),
        "optimizer": choose([n for n in OPTIMIZERS if not (is_sharded and "Adagrad" in n)]),
        "two_groups": choose([False, True]),
        "temperature": not is_sharded and choose([False, True]),
        "first_layer": choose(
            ["trained", "frozen", "unfrozen", "added", "frozen later"][: 2 if parallel else 5]
        ),
        "average": choose([None, {}, {"update_iter": 2}, {"start_iter": 3, "buffers": "average"}]),
        "skipped": choose([(), (0, 1), (2,), (3, 5)]),
        "saving": choose([{}, {"async_save": True}, {"save_frozen": False}]),
        "stop": choose(range(1, STEPS)),
    }
    # torch's fused SGD cannot start one parameter's momentum later than that of its group.
    if (case["optimizer"], case["first_layer"]) == ("fused SGD", "unfrozen"):
        case["first_layer"] = "added"
    if case["optimizer"] == "fused SGD":  # On a CPU, it leaves most 16-bit elements unwritten.
        case["dtype"] = torch.float32
    return case


class Meddling:
    """Skips steps, and changes what is trained at the third."""

    def __init__(self, case, layer):
        self.case, self.layer = case, layer

    def on_check_step(self, model, step, iteration):
        step.skip(iteration in self.case["skipped"])

    def on_before_zero_grad(self, model, optimizer, scheduler, iteration):
        change = self.case["first_layer"] if iteration == 2 else None
        if change in ("unfrozen", "added", "frozen later"):
            self.layer.requires_grad_(change != "frozen later")
        if change == "added":
            optimizer.add_param_group({"params": self.layer.parameters(), "lr": 0.003})


def train(case, folder, steps):
    torch.manual_seed(0)
    first, dtype = nn.Conv2d(3, 4, 2), case["dtype"]
    model = nn.Sequential(first, nn.Dropout(0.1), nn.Conv2d(4, 6, 2), nn.GroupNorm(2, 6)).to(dtype)
    model.register_buffer("seen", torch.zeros(2, 2, 1, 2))
    if case["channels_last"]:
        model.to(memory_format=torch.channels_last)
    first.requires_grad_(case["first_layer"] in ("trained", "frozen later"))
    temperature = nn.Parameter(torch.rand(6, 1, 1, dtype=dtype))
    wrap = {"ddp": nn.parallel.DistributedDataParallel, "fsdp": fully_shard}.get(case["parallel"])
    wrapped = wrap(model) if wrap else model
    held = [*model[2:].parameters(), *[temperature] * case["temperature"]]
    held += [] if case["first_layer"] == "added" else first.parameters()
    groups = [{"params": held[::2]}, {"params": held[1::2], "lr": 0.02}]
    optimizer = OPTIMIZERS[case["optimizer"]](groups if case["two_groups"] else held, lr=0.01)
    averaging = None if case["average"] is None else EMACallback([0.3, 0.9], **case["average"])
    torch.manual_seed(dist.get_rank() if wrap else 0)
    data = torch.randn(5, 2, 3, 4, 4).to(dtype)

    def step(wrapped, batch):
        loss = (wrapped(batch) * temperature - 1).float().square().mean()
        model.seen += batch[:, :2, :1, :2].float()
        return loss

    trainer = Trainer(
        [averaging, Meddling(case, first)],
        max_iter=steps,
        checkpoint_dir=folder,
        **(case["saving"] if folder else {}),
    )
    trainer.fit(wrapped, optimizer, data, step=step)
    parts = [dict(model.state_dict()), optimizer.state_dict()["state"], temperature]
    return shards([*parts, averaging and averaging.state_dict()])


def shards(state):
    if isinstance(state, dict):
        return {key: shards(value) for key, value in state.items()}
    return list(map(shards, state)) if isinstance(state, list) else local(state)


def check(seed, folder, ranks=1):
    case = draw(seed, ranks)
    unbroken = train(case, None, STEPS)
    assert all(map(math.isfinite, unbroken[0]["2.weight"].flatten().tolist()))
    train(case, folder, case["stop"])
    assert_same(train(case, folder, STEPS), unbroken, f"{case}")
