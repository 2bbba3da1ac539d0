"""Two jobs on one store, whose requests are delayed, repeated and lost at random."""

import random
import threading
from contextlib import suppress

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from corehooks import CheckpointError, FunctionCallback, Trainer, read_weights
from tests.helpers import assert_same


class Weather:
    """Has one job run at a time, and draws all that befalls their requests from one seed."""

    def __init__(self, seed, has_conditions):
        self.draw, self.has_conditions = random.Random(seed), has_conditions
        self.turn, self.changed = "older", threading.Condition()
        self.running, self.late = {"older"}, []

    def wait_for_turn(self, job):
        with self.changed:
            self.changed.notify_all()
            assert self.changed.wait_for(lambda: self.turn == job, 60)

    def leave(self, job):
        with self.changed:
            self.running.discard(job)
            self.turn = next(iter(self.running), None)
            self.changed.notify_all()

    def request(self, action, *, changes):
        job = self.turn
        if self.draw.random() < 0.2:
            self.turn = self.draw.choice(sorted(self.running))
            self.wait_for_turn(job)
        if self.late and self.draw.random() < 0.1:
            self.land(self.late.pop(self.draw.randrange(len(self.late))))
        fate = self.draw.random() if changes else 1
        if fate < 0.1:  # The answer is lost, and the client tries again.
            self.land(action)
        elif fate < 0.2:  # It times out, is tried again, and still lands later.
            self.late.append(action)
        elif fate < 0.22 and job == "older":  # The client gives up.
            self.late.append(action)
            raise TimeoutError
        return action()

    @staticmethod
    def land(action):
        with suppress(OSError):
            action()


class Store(MemoryFileSystem):
    """Keeps its files in fsspec's own store in memory."""

    protocol, weather, plain = "stormy", None, MemoryFileSystem()

    @classmethod
    def _strip_protocol(cls, path):
        return MemoryFileSystem._strip_protocol(str(path).removeprefix("stormy://"))

    def _request(self, name, *arguments, changes=False, **options):
        def action():
            return getattr(self.plain, name)(*arguments, **options)

        return self.weather.request(action, changes=changes)

    def pipe_file(self, path, value, mode="overwrite"):
        if mode == "create" and not self.weather.has_conditions:
            raise NotImplementedError
        self._request("pipe_file", path, value, mode=mode, changes=True)

    def rm_file(self, path):
        with suppress(FileNotFoundError):  # As S3 does.
            self._request("rm_file", path, changes=True)

    def rm(self, paths):
        for path in paths:
            self.rm_file(path)

    def ls(self, path, detail=True):
        return self._request("ls", path, detail)

    def cat_file(self, path, start=None, end=None):
        return self._request("cat_file", path, start, end)


fsspec.register_implementation("stormy", Store, clobber=True)


def fit(url, steps, *callbacks):
    model = torch.nn.Linear(2, 1)
    torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
    trainer = Trainer(callbacks, max_iter=steps, checkpoint_dir=url, save_iter=1, keep_last=1)
    trainer.fit(model, torch.optim.SGD, [torch.ones(2)], step=lambda model, x: model(x).sum())
    return dict(model.state_dict()), trainer.run.iteration


@pytest.mark.filterwarnings("ignore:An old checkpoint could not be deleted")
@pytest.mark.parametrize("has_conditions", [True, False])
@pytest.mark.parametrize("seed", range(30))
def test_the_newer_job_runs_to_its_end_and_leaves_a_checkpoint(monkeypatch, seed, has_conditions):
    monkeypatch.setattr(Store, "weather", weather := Weather(seed, has_conditions))
    monkeypatch.setattr("corehooks._checkpoint.threads._THREADS", 1)
    place, ends = f"bucket/{seed}-{has_conditions}", []

    def newer():
        weather.wait_for_turn("newer")
        try:
            ends.append(fit(f"stormy://{place}", 6))
        finally:
            weather.leave("newer")

    def start_the_newer(iteration=1):
        if iteration >= 1 + seed % 3 and thread.ident is None:
            weather.running.add("newer")
            thread.start()

    thread = threading.Thread(target=newer)
    with suppress(CheckpointError):
        fit(f"stormy://{place}", 6, FunctionCallback(on_training_step_end=start_the_newer))
    start_the_newer(9)
    weather.leave("older")
    thread.join()
    for action in weather.late:
        weather.land(action)
    expected = fit(f"memory://{place}-calm", 6)
    assert_same(ends, [expected])
    assert_same(read_weights(f"memory://{place}"), expected[0])
    assert fit(f"memory://{place}", 7)[1] == 7
