"""The EMA's memory on each FSDP2 rank, and what a save costs. On the CPU."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn

from bench.report import Options
from corehooks import EMA, FunctionCallback, FusedAdamW, Trainer, read_weights
from corehooks.callbacks import EMACallback
from corehooks.cli._bench.cases import Row
from corehooks.cli._bench.measure import CPU, memory_of, print_table, race


def make_model() -> nn.Module:
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(24)))


def measure_this_rank() -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    model = fully_shard(make_model(), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    peak = torch.tensor(memory_of(lambda: EMA(model).update(), CPU)[2])
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        print(json.dumps(peak.item()))
    dist.barrier()  # A gloo thread that still holds `peak` as Python exits would abort it.
    dist.destroy_process_group()


def memory(ranks: int) -> int:
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = {**os.environ, "OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output([*launcher, *loopback, "-m", __name__], env=env))


def save_seconds(async_save: bool) -> tuple[float, float]:
    """How long training stood still, and how long until it was whole."""
    marks = []
    clock = FunctionCallback(
        on_save_checkpoint_start=lambda: marks.append(time.perf_counter()),
        on_save_checkpoint_end=lambda: marks.append(time.perf_counter()),
        on_save_checkpoint_success=lambda elapsed_time: marks.append(elapsed_time),
    )
    with tempfile.TemporaryDirectory() as folder:
        for _ in ("save", "check that it loads"):
            trainer = Trainer(
                [EMACallback(), clock], max_iter=1, checkpoint_dir=folder, async_save=async_save
            )
            trainer.fit(
                make_model(),
                lambda params: torch.optim.AdamW(params),
                [torch.ones(1024)],
                step=lambda m, x: m(x).sum(),
            )
    start, end, whole = marks
    return end - start, whole


def peaks_over_the_state() -> dict[str, float]:
    """The most memory in tensors: of a resume over its state, and of an export over its result."""

    def fit(folder: str) -> object:
        model, averaging = make_model(), EMACallback(apply_at_end=False)
        optimizer = FusedAdamW(model.parameters())
        trainer = Trainer([averaging], max_iter=1, checkpoint_dir=folder)
        trainer.fit(model, optimizer, [torch.ones(1024)], step=lambda m, x: m(x).sum())
        return model, optimizer, averaging

    with tempfile.TemporaryDirectory() as folder:
        fit(folder)
        actions = {"Resume": lambda: fit(folder), "Export": lambda: read_weights(folder, ema=0)}
        measured = {name: memory_of(action, CPU) for name, action in actions.items()}
    return {name: peak / kept for name, (_, kept, peak) in measured.items()}


def many_small_tensors(rounds: int) -> list[Row]:
    import torch.distributed.checkpoint as dcp

    model = nn.ParameterList(torch.randn(8) for _ in range(20_000))

    def ours() -> None:
        with tempfile.TemporaryDirectory() as folder:
            trainer = Trainer(max_iter=1, checkpoint_dir=folder)
            trainer.fit(model, torch.optim.SGD, [None], step=lambda m, _: m[0].sum())

    def torchs() -> None:
        with tempfile.TemporaryDirectory() as folder:
            dcp.save(model.state_dict(), checkpoint_id=folder, no_dist=True)

    title = "Saving 20,000 small tensors"
    times = race({"Trainer, with one step": ours, "torch.distributed.checkpoint": torchs}, rounds)
    print_table(title, ["Save", "s"], [[n, f"{t.seconds:.2f}"] for n, t in times.items()])
    return [{"case": title, "contender": name, **each._asdict()} for name, each in times.items()]


def run(options: Options) -> list[Row]:
    title = "Peak memory of building and updating an EMA of 25 million parameters"
    peaks = {ranks: memory(ranks) for ranks in ((1, 2) if options.quick else (1, 2, 4))}
    rows = [
        {"case": title, "ranks": ranks, "bytes_per_rank": peak} for ranks, peak in peaks.items()
    ]
    print_table(
        title, ["Ranks", "MB a rank"], [[str(n), f"{p / 1e6:.1f}"] for n, p in peaks.items()]
    )

    title, lines = "Saving that model, AdamW and one average (400 MB)", []
    rounds = [[save_seconds(False), save_seconds(True)] for _ in range(1 if options.quick else 7)]
    for name, samples in zip(("blocking", "async_save"), zip(*rounds, strict=True), strict=True):
        blocked, whole = map(statistics.median, zip(*samples, strict=True))
        rows.append(
            {"case": title, "contender": name, "blocked_seconds": blocked, "seconds": whole}
        )
        lines.append([name, *(f"{each * 1e3:.0f}" for each in (blocked, whole))])
    columns = ["Save", "ms that training waits", "ms until it is on disk"]
    print_table(title, columns, lines)

    title, ratios = "Peak memory of loading that, over what is kept", peaks_over_the_state()
    print_table(title, ["Action", "Peak"], [[n, f"{each:.2f}x"] for n, each in ratios.items()])
    rows += [{"case": title, "contender": name, "peak": each} for name, each in ratios.items()]
    return rows + ([] if options.quick else many_small_tensors(3))


if __name__ == "__main__":
    measure_this_rank()
