import copy
import io
import pickle

import pytest
import torch

import corehooks
from corehooks import CallbackGroup, FunctionCallback, Run, Trainer, callbacks
from corehooks.testing import Recorder
from tests.core.test_group import Counter, Sampling
from tests.helpers import ROOT, batches, mse, sgd, small_model

SEEN = []


def note(metrics):
    SEEN.append(metrics)


class Saver:
    def on_sample(self, images, step):
        SEEN.append((images, step))


def reloaded(value):
    """Returns the copy, and what its pickle names of corehooks."""
    names = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("corehooks"):
                names.add(name)
            return super().find_class(module, name)

    return Noting(io.BytesIO(pickle.dumps(value))).load(), names


@pytest.mark.parametrize("root", ["trainer", "group", "run", "callback"])
def test_a_pickle_names_only_public_classes_and_opens_from_any_end(tmp_path, root):
    best, function = callbacks.BestCheckpointCallback(), FunctionCallback(on_log_metrics=note)
    stack = [best, function, Saver(), callbacks.SpeedMonitorCallback()]
    trainer = Trainer(stack, max_iter=2, checkpoint_dir=tmp_path, hooks=Sampling, signals="USR1")
    trainer.fit(small_model(), sgd, batches(), step=mse, val_loader=batches(1))
    trainer.run.record("unlogged", torch.tensor(3.0))
    best.trainer = trainer  # Now each of them leads to all the others.
    first = {"trainer": trainer, "group": trainer.callbacks, "run": trainer.run, "callback": best}
    (_, twin), names = reloaded([first[root], trainer])
    assert names <= {*corehooks.__all__, *callbacks.__all__}
    SEEN.clear()
    twin.callbacks.on_sample("x")
    twin.callbacks.on_train_end(None, 2)
    assert SEEN == [("x", 7), {"iteration": 2, "unlogged": 3}]
    assert twin.run.find(callbacks.BestCheckpointCallback).trainer is twin
    assert (twin.run.kept, twin.run.batch_size(torch.ones(5))) == ({2}, 5)
    twin.fit(small_model(), sgd, batches(), step=mse, val_loader=batches(1))
    assert twin.run.last_checkpoint == trainer.run.last_checkpoint


@pytest.mark.parametrize("apply_at_end", [False, True])
def test_averages_and_optimizers_name_only_public_classes(apply_at_end):
    model, averaging = small_model(torch.bfloat16), callbacks.EMACallback(apply_at_end=apply_at_end)
    masters = corehooks.MasterWeightOptimizer(model[0].parameters(), torch.optim.AdamW)
    parts = [masters, corehooks.FusedAdamW(model[2].parameters(), moment_dtype=torch.bfloat16)]
    optimizer = corehooks.CombinedOptimizer(parts, skip_spikes=6)
    Trainer([averaging], max_iter=2).fit(model, optimizer, batches(dtype=torch.bfloat16), step=mse)
    _, names = reloaded([averaging.ema.module(), averaging, optimizer])
    assert {"EMA", "FusedAdamW"} <= names <= {*corehooks.__all__, *callbacks.__all__}


def test_requests_and_attributes_of_your_own_survive():
    group = CallbackGroup([Counter()], Run(batch_size=len))
    group.mine, group.run.mine = 1, 2
    group.run.request_stop("enough")
    for twin in (copy.deepcopy(group), reloaded(group)[0]):
        assert (twin.mine, twin.run.mine, twin.run.batch_size) == (1, 2, len)
        assert twin.run.poll().stop_reason == "enough"


@pytest.mark.parametrize(
    "value", [Run(), CallbackGroup(), Trainer(max_iter=1), FunctionCallback(on_log_metrics=note)]
)
def test_a_later_format_is_refused(value):
    with pytest.raises(ValueError, match="Upgrade corehooks"):
        object.__new__(type(value)).__setstate__({**value.__getstate__(), "version": 99})


def test_a_group_that_a_release_pickled_gains_the_new_hooks():
    _, _, group = torch.load(ROOT / "tests/formats/2-pickles/group.pt", weights_only=False)
    group.add(recorder := Recorder("on_log_media", "on_check_step"))
    group.run.record_media("note", "text")
    group.on_check_step(None, None, 2)
    assert recorder.hooks == ["on_log_media", "on_check_step"]
