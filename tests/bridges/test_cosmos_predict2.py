"""cosmos-predict2 as its shipped configs run it: its own model, checkpointer and EMA."""

import sys
from functools import partial
from pathlib import Path

import numpy
import pytest
import torch
from cosmos_predict2.checkpointer import Checkpointer

from corehooks import FunctionCallback, FusedAdamW, read_weights
from corehooks.bridges.cosmos import CosmosBridge
from corehooks.callbacks import BestCheckpointCallback, EMACallback
from tests.bridges import predict2, test_cosmos
from tests.bridges.conformance import STEPS
from tests.helpers import assert_same, torchrun


def seed(iteration):
    """Cosmos does not save the random state."""
    torch.manual_seed(iteration)
    numpy.random.seed(iteration)


def train(folder, *members, model=None, max_iter=STEPS, optimizer=FusedAdamW, **settings):
    seeding = FunctionCallback(on_before_forward=seed)
    with predict2.without_a_gpu():
        model = predict2.tiny_model(folder, **(model or {}))
        test_cosmos.train(
            folder,
            {"ours": {"_target_": lambda: CosmosBridge([*members, seeding])}},
            model=model,
            checkpointer=Checkpointer,
            data=predict2.images(),
            max_iter=max_iter,
            **predict2.optimizer_and_scheduler(partial(optimizer, lr=0.01)),
            **{"grad_accum_iter": 1, "validation_iter": 3, **settings},
        )
    return model


def check_a_resume_and_an_export(folder, **model):
    averaging = partial(
        EMACallback, 0.9, apply_at_end=False, exclude="pipe.dit_ema" if model.get("ema") else ()
    )
    unbroken, resumed = averaging(), averaging()
    settings = {"model": model, "run_validation": not model.get("ema")}
    expected = train(folder / "a", unbroken, **settings).state_dict()
    train(folder / "b", averaging(), max_iter=3, **settings)
    trained = train(folder / "b", resumed, **settings)
    assert_same(trained.state_dict(), expected)
    assert resumed.ema.num_updates == STEPS
    average = resumed.ema.model_state_dict()
    assert_same(average, unbroken.ema.model_state_dict())
    checkpoints = folder / "b/p/g/n/checkpoints"
    assert_same(read_weights(checkpoints), expected)
    exported = read_weights(checkpoints / f"model/iter_{STEPS:09d}.pt", 0)
    assert_same(exported, average)
    assert not torch.equal(*(each["net.final_layer.linear.weight"] for each in (average, expected)))
    return trained, exported


@pytest.mark.parametrize("ema", [False, True])
def test_a_resume_and_an_export(tmp_path, ema):
    model, exported = check_a_resume_and_an_export(tmp_path, ema=ema)
    model.load_state_dict(exported)
    if ema:  # Its own comes after ours.
        theirs = read_weights(tmp_path / "b/p/g/n/checkpoints", 1)
        assert_same(
            theirs["net.final_layer.linear.weight"], model.net_ema.final_layer.linear.weight
        )


def test_the_best_checkpoint_is_whole_when_it_is_reported_once(tmp_path):
    def look(iteration):
        saved.append((iteration, len(list(tmp_path.rglob(f"iter_{iteration:09d}.pt")))))

    score = FunctionCallback(on_validation_start=lambda run: run.record("mine", run.iteration != 4))
    saved, best = [], BestCheckpointCallback("mine", mode="min")
    train(
        tmp_path, score, best, FunctionCallback(on_save_checkpoint_success=look), validation_iter=2
    )
    assert saved == [(3, 4), (4, 4), (6, 4), (7, 4)]
    assert Path(best.path) == tmp_path / "p/g/n/checkpoints/model/iter_000000004.pt"
    train(
        tmp_path, score, resumed := BestCheckpointCallback("mine", mode="min"), max_iter=STEPS + 1
    )
    assert resumed.path == best.path


def test_its_own_ema_and_ours_cannot_both_validate(tmp_path):
    with pytest.raises(ValueError, match=r"model\.config\.pipe_config\.ema\.enabled"):
        train(tmp_path, EMACallback(), model={"ema": True})


def test_two_fsdp2_ranks(tmp_path):
    assert torchrun(2, __file__, tmp_path).stdout.count("passed") == 2


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    check_a_resume_and_an_export(Path(sys.argv[1]), fsdp_shard_size=2)
    print("passed")
