"""Saving, resuming and export, beside torch's own writers and readers, which have no checksums.

It works in a temporary folder, and on an S3 server on loopback if moto is installed. With
`--place`, it makes a folder at that path or URL instead, and deletes it again.
"""

import gc
import itertools
import secrets
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import fsspec
import torch
import torch.distributed.checkpoint as dcp

from bench.report import Options, report
from bench.shapes import LAYOUTS, SMALL
from corehooks import FunctionCallback, FusedAdamW, Trainer, read_weights
from corehooks.callbacks import EMACallback
from corehooks.cli._bench.cases import OURS, Row
from corehooks.cli._bench.measure import race_timers
from corehooks.cli._bench.models import Layout, build, give_gradients

DCP, PLAIN = "torch.distributed.checkpoint", "torch.save and torch.load"


class Job:
    """A model with AdamW and an average, whose saves and resumes are timed by `Trainer`'s hooks."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.model = build(layout, device)
        self.optimizer, self.averaging = FusedAdamW(self.model.parameters()), EMACallback()

    def fit(self, folder: str) -> dict[str, float]:
        """Takes a step and saves, or resumes if the folder has that save. Returns the times."""
        times = {}

        def mark(name: str) -> Callable[[], None]:
            return lambda: times.setdefault(name, time.perf_counter())

        def step(model: torch.nn.Module, batch: None) -> torch.Tensor:
            return give_gradients(model)[0].sum()

        clock = FunctionCallback(
            on_save_checkpoint_start=mark("saving"),
            on_save_checkpoint_success=mark("saved"),
            on_optimizer_init_end=mark("resuming"),
            on_train_start=mark("resumed"),
        )
        trainer = Trainer([self.averaging, clock], max_iter=1, checkpoint_dir=folder)
        gc.collect()
        trainer.fit(self.model, self.optimizer, [None], step=step)
        return times

    def state(self) -> dict[str, Any]:
        parts = {"model": self.model, "optimizer": self.optimizer, "ema": self.averaging.ema}
        return {name: part.state_dict() for name, part in parts.items()}

    def load(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.averaging.ema.load_state_dict(state["ema"])


def timed(function: Callable[[], object]) -> float:
    gc.collect()  # Or it would pay for an earlier contender's garbage.
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def timers_for(layout: Layout, root: str, device: torch.device) -> dict[str, dict[str, Any]]:
    """For each action, each contender's timer. What was saved first is what the others read."""
    job, numbers = Job(layout, device), itertools.count()
    system, path = fsspec.url_to_fs(root)

    def our_save(folder: str) -> float:
        times = (job if folder.endswith("ours") else Job(layout, device)).fit(folder)
        return times["saved"] - times["saving"]

    def dcp_save(folder: str) -> float:
        return timed(lambda: dcp.save(job.state(), checkpoint_id=folder, no_dist=True))

    def plain_save(folder: str) -> float:
        def save() -> None:
            with fsspec.open(f"{folder}/state.pt", "wb") as file:
                torch.save(job.state(), file)

        return timed(save)

    def save_and_delete(save: Callable[[str], float]) -> float:
        seconds = save(f"{root}/{(number := next(numbers))}")
        system.invalidate_cache()
        system.rm(f"{path}/{number}", recursive=True)
        return seconds

    def checked(resumed: Job, seconds: float) -> float:
        for found, wanted in zip(*(each.state().values() for each in (resumed, job)), strict=True):
            part = next((key for key in ("state", "averages") if key in wanted), None)
            torch.testing.assert_close(
                found.get(part, found), wanted.get(part, wanted), rtol=0, atol=0
            )
        return seconds

    def our_resume() -> float:
        times = (resumed := Job(layout, device)).fit(f"{root}/ours")
        return checked(resumed, times["resumed"] - times["resuming"])

    def torchs_resume(read: Callable[[Job], dict[str, Any]]) -> float:
        resumed = Job(layout, device)

        def load() -> None:
            resumed.averaging.on_train_start(resumed.model)
            resumed.load(read(resumed))

        return checked(resumed, timed(load))

    def dcp_read(state: dict[str, Any]) -> dict[str, Any]:
        dcp.load(state, checkpoint_id=f"{root}/dcp", no_dist=True)
        return state

    def plain_read(**options: Any) -> dict[str, Any]:
        with fsspec.open(f"{root}/plain/state.pt", "rb") as file:
            return torch.load(file, **options)

    def dcp_export() -> None:
        averages = job.averaging.ema.state_dict()["averages"]["0"]
        empty = {name: torch.empty_like(each, device="cpu") for name, each in averages.items()}
        dcp_read({"ema": {"averages": {"0": empty}}})

    saves = {OURS: our_save, DCP: dcp_save, PLAIN: plain_save}
    for name, save in zip(("ours", "dcp", "plain"), saves.values(), strict=True):
        save(f"{root}/{name}")
    return {
        "Save": {name: partial(save_and_delete, save) for name, save in saves.items()},
        "Resume": {
            OURS: our_resume,
            DCP: partial(torchs_resume, lambda resumed: dcp_read(resumed.state())),
            PLAIN: partial(torchs_resume, lambda resumed: plain_read()),
        },
        "Export": {
            OURS: partial(timed, lambda: read_weights(f"{root}/ours", ema=0)),
            DCP: partial(timed, dcp_export),
            PLAIN: partial(timed, lambda: plain_read(map_location="cpu")),
        },
    }


def places(options: Options) -> Iterator[tuple[str, str]]:
    if options.place:
        yield "the given place", options.place
        return
    with tempfile.TemporaryDirectory() as folder:
        yield "a folder", folder
    if find_spec("moto") and find_spec("s3fs"):
        from tests import s3

        with s3.serving() as server:
            server.make_bucket("bench")
            yield "moto's S3", "s3://bench"


@contextmanager
def new_folder(place: str) -> Iterator[str]:
    system, path = fsspec.url_to_fs(root := f"{place}/bench-{secrets.token_hex(4)}")
    try:
        yield root
    finally:
        system.invalidate_cache()
        system.rm(path, recursive=True)


def run(options: Options) -> Iterator[Row]:
    warnings.filterwarnings("ignore", "torch.distributed is .*assuming the intent is to")
    for label, place in places(options):
        for name in (SMALL, "ResNet-50", "50M"):
            titles = {each: f"{each}, {name}, {label}" for each in ("Save", "Resume", "Export")}
            if wanted := {each: title for each, title in titles.items() if options.only in title}:
                with new_folder(place) as root:
                    timers = timers_for(LAYOUTS[name], root, options.device)
                    for action, title in wanted.items():
                        timings = race_timers(timers[action], 3 if options.quick else 7)
                        yield from report(title, timings)
