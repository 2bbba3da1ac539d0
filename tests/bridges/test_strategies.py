"""DeepSpeed and FSDP2 under Hugging Face and Lightning, on two ranks over gloo."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

from corehooks import read_weights
from corehooks.bridges.hf import HFBridge
from corehooks.bridges.lightning import LightningBridge
from corehooks.callbacks import EMACallback, GradClipCallback
from corehooks.testing import Recorder
from tests.bridges import test_hf, test_lightning
from tests.bridges.conformance import STEPS
from tests.helpers import assert_same, torchrun
from tests.train.programs.job import is_dtensor, whole


@pytest.mark.parametrize("cases", [["hf_deepspeed", "lightning_deepspeed"], ["hf_fsdp2"]], ids=str)
def test_on_two_ranks(tmp_path, cases):
    output = torchrun(2, __file__, tmp_path, *cases, DS_ACCELERATOR="cpu").stdout
    assert re.findall(r"passed (\w+)", output) == cases


class Replay:
    """The average by hand, and whether validation had it."""

    def __init__(self):
        self.average, self.validations = None, 0

    def on_training_step_start(self, model, data, iteration):
        self.average = self.average or whole(dict(model.state_dict()))

    def on_training_step_end(self, model, data_batch, output_batch, loss, iteration):
        for name, weight in whole(dict(model.state_dict())).items():
            assert not torch.equal(self.average[name], weight)
            self.average[name].lerp_(weight, 0.5)

    def on_validation_start(self, model, dataloader_val, iteration):
        torch.testing.assert_close(whole(dict(model.state_dict())), self.average)
        self.validations += 1


def check(train):
    """`train(callbacks, resume)`"""
    ema, resumed, replay = EMACallback(0.5), EMACallback(0.5), Replay()
    train([ema, replay, recorder := Recorder("on_before_optimizer_step")], False)
    assert (ema.ema.steps, len(recorder.calls), bool(replay.validations)) == (STEPS, STEPS, True)
    torch.testing.assert_close(whole(dict(ema.ema.model_state_dict())), replay.average)
    torch.distributed.barrier()
    train([resumed], True)
    assert_same(whole(resumed.state_dict()), whole(ema.state_dict()))
    return whole(dict(ema.ema.model_state_dict()))


def hugging_face(folder, **settings):
    def train(callbacks, resume):
        trainer = test_hf.build(folder, HFBridge(callbacks), ddp_backend="gloo", **settings)
        trainer.train(str(folder / "checkpoint-3") if resume else None)
        assert is_dtensor(trainer.model.net[0].weight) == ("fsdp" in settings)

    return train


def without_compiling():
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # Optional, and takes minutes.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def hf_deepspeed(folder):
    def zero(stage):
        auto = (
            "train_micro_batch_size_per_gpu",
            "gradient_accumulation_steps",
            "gradient_clipping",
        )
        sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config = dict.fromkeys(auto, "auto") | {"zero_optimization": {"stage": stage, **sizes}}
        return hugging_face(folder / str(stage), deepspeed=config)

    without_compiling()
    for stage in (1, 2):
        average = check(zero(stage))
        assert_same(read_weights(folder / str(stage), 0), average)
    with pytest.raises(TypeError, match="set gradient_clipping"):
        zero(2)([GradClipCallback(1)], False)
    with pytest.raises(TypeError, match=r"ZeRO-3.*stage 1 or 2"):
        zero(3)([EMACallback()], False)


def lightning_deepspeed(folder):
    from lightning.pytorch.strategies import DeepSpeedStrategy

    class OnTheCPU(DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)

        def setup_environment(self):  # Its own insists on GPUs.
            self.set_world_ranks()

    def train(callbacks, resume):
        sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        strategy = OnTheCPU(stage=2, logging_batch_size_per_gpu=4, **sizes)
        if resume:
            (folder / "step=6.ckpt").rename(folder / "away") if RANK == 0 else None
            torch.distributed.barrier()
        settings = {"strategy": strategy, "devices": 2, "use_distributed_sampler": False}
        trainer = test_lightning.fit(folder, LightningBridge(callbacks), batches=6, **settings)
        trainer.save_checkpoint(folder / "last.ckpt")

    without_compiling()
    average = check(train)
    assert_same(read_weights(folder / "last.ckpt", 0), average)


def hf_fsdp2(folder):
    from accelerate.state import AcceleratorState, DistributedType

    def sharding_on_the_cpu(self, *arguments, fsdp_plugin=None, **options):
        """accelerate passes over its FSDP plugin unless there is a GPU."""
        initialise(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    initialise, AcceleratorState.__init__ = AcceleratorState.__init__, sharding_on_the_cpu
    config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    average = check(hugging_face(folder, fsdp=True, fsdp_config=config))
    assert_same(read_weights(folder, 0), average)


if __name__ == "__main__":
    RANK = int(os.environ["RANK"])
    for case in sys.argv[2:]:
        globals()[case](Path(sys.argv[1], case))
        torch.distributed.barrier()
        if RANK == 0:
            print("passed", case, flush=True)
