"""The table of strategies in docs/hosts/README.md, on two ranks over gloo."""

import os
import re
import shutil
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from corehooks import CheckpointError, FunctionCallback, read_weights
from corehooks.bridges.hf import HFBridge
from corehooks.bridges.lightning import LightningBridge
from corehooks.callbacks import (
    ClockCallback,
    EMACallback,
    GradClipCallback,
    NormMonitorCallback,
    SamplingCallback,
)
from corehooks.testing import Recorder
from tests.bridges import in_hf, in_lightning
from tests.bridges.conformance import FUSED_ADAMW, STEPS, TORCH_ADAMW, logged, muon_with
from tests.helpers import assert_same, cloned, torchrun
from tests.train.programs.job import is_dtensor, whole

WITH_A_NORM = [
    partial(FUSED_ADAMW, max_grad_norm=1.0),
    partial(FUSED_ADAMW, skip_nonfinite=True),
    partial(FUSED_ADAMW, skip_spikes=6),
]


@pytest.mark.parametrize(
    "cases",
    [["hf_deepspeed", "lightning_deepspeed"], ["hf_ddp", "lightning_ddp_and_fsdp", "hf_fsdp2"]],
    ids=str,
)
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
        self.raw = cloned(whole(dict(model.state_dict())))
        for name, weight in self.raw.items():
            assert not torch.equal(self.average[name], weight)
            self.average[name].lerp_(weight, 0.5)

    def on_validation_start(self, model, dataloader_val, iteration):
        torch.testing.assert_close(whole(dict(model.state_dict())), self.average)
        self.validations += 1


def in_two_groups(make, parameters):
    """DeepSpeed shows its optimizer one group at a time."""
    parameters = list(parameters)
    return make([{"params": parameters[:2]}, {"params": parameters[2:], "weight_decay": 0.5}])


def check(train, folder, norm=None):
    """`train(folder, callbacks, optimizer, resume)` returns the trained weights.

    With `norm`, FusedAdamW also clips to that. Returns its average and the logged metrics.
    """
    results = []
    ours = partial(FUSED_ADAMW, max_grad_norm=norm)
    for name, make in (("torch", TORCH_ADAMW), ("ours", ours)):
        # A resume must be exact whether the trainer's own file has the raw weights or the average.
        applies = False if make is TORCH_ADAMW else None
        ema, resumed = (EMACallback(0.5, apply_at_end=applies) for _ in "ab")
        replay = Replay()
        clips = [GradClipCallback(norm)] if norm and make is TORCH_ADAMW else []
        recorder = Recorder("on_before_optimizer_step", "on_log_metrics", "on_log_media")
        optimizer = partial(in_two_groups, make)
        members = [ema, replay, recorder, NormMonitorCallback(), *clips]
        members.append(SamplingCallback(lambda model: str(whole(dict(model.state_dict()))), STEPS))
        weights = train(folder / name, members, optimizer, False)
        raw = replay.raw
        assert ema.ema.steps == recorder.hooks.count("on_before_optimizer_step") == STEPS
        assert replay.validations
        average = whole(dict(ema.ema.model_state_dict()))
        torch.testing.assert_close(average, replay.average)
        samples = [list(call["media"].values()) for call in recorder.arguments_of("on_log_media")]
        assert [len(set(each)) for each in samples] == ([] if RANK else [2])  # Raw and averaged.
        torch.distributed.barrier()
        assert_same(train(folder / name, [resumed, *clips], optimizer, True), weights)
        assert_same(whole(resumed.state_dict()), whole(ema.state_dict()))
        layers = [logged(recorder, f"grad_norm/net.{layer}")[6] for layer in (0, 2)]
        results.append([raw, average, logged(recorder, "optim/grad_norm")[6], layers])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)
    check_that_one_ranks_clock_stops_both(train, folder / "clock")
    return results[1]


def check_that_one_ranks_clock_stops_both(train, folder):
    def tick(iteration):
        now[0] = 0.0 if RANK else 100.0 * (iteration >= 2)

    now, recorder = [0.0], Recorder("on_train_end", "on_save_checkpoint_success")
    with mock.patch("corehooks.callbacks.clock.monotonic", lambda: now[0]):
        members = [FunctionCallback(on_training_step_end=tick), ClockCallback(stop_after=50)]
        train(folder, [*members, recorder], FUSED_ADAMW, False)
    assert [call["iteration"] for call in recorder.arguments_of("on_train_end")] == [2]
    assert recorder.arguments_of("on_save_checkpoint_success")[0]["iteration"] == 2


def check_without_an_average(train, folder):
    """For a strategy that keeps the weights out of the model, and shows each rank only a part."""
    theirs, ours = (
        train(folder / name, [], partial(in_two_groups, make), False)
        for name, make in (("torch", TORCH_ADAMW), ("ours", FUSED_ADAMW))
    )
    torch.testing.assert_close(ours, theirs)
    check_that_norms_are_refused(train, folder)


def check_that_norms_are_refused(train, folder):
    for make in WITH_A_NORM:
        with pytest.raises((TypeError, ValueError), match=r"DeepSpeed|FSDP1"):
            train(folder / "refused", [], make, False)


def hugging_face(**settings):
    def train(folder, callbacks, optimizer, resume):
        options = {"ddp_backend": "gloo", "max_grad_norm": 0, "logging_steps": 1, **settings}
        # The Trainer calls a factory without arguments, and then its result with the model.
        factory = (lambda: lambda model: optimizer(list(model.parameters()))), {}
        trainer = in_hf.build(folder, HFBridge(callbacks), optimizer=factory, **options)
        trainer.args.learning_rate = 0.01
        trainer.train(str(folder / "checkpoint-3") if resume else None)
        assert is_dtensor(trainer.model.net[0].weight) == ("fsdp" in settings)
        parameters = trainer.model.named_parameters()
        # Under ZeRO-3, this rank's part.
        return whole({name: getattr(p, "ds_tensor", p).detach() for name, p in parameters})

    return train


def lightning(make_strategy, module=in_lightning.Module):
    def train(folder, callbacks, optimizer, resume):
        if resume:
            if RANK == 0:
                shutil.move(folder / "step=6.ckpt", folder / "away")
            torch.distributed.barrier()
        settings = {"strategy": make_strategy(), "devices": 2, "use_distributed_sampler": False}
        settings |= {"model": module(optimizer), "batches": 6, "log_every_n_steps": 1}
        trainer = in_lightning.fit(folder, LightningBridge(callbacks), **settings)
        trainer.save_checkpoint(folder / "last.ckpt")
        return whole(dict(trainer.lightning_module.state_dict()))

    return train


def without_compiling():
    import deepspeed

    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # Optional, and takes minutes.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)


def check_deepspeed(train, folder):
    _, average, total, layers = check(train, folder)
    assert total == pytest.approx(torch.tensor(layers).norm().item(), rel=1e-5)
    check_that_norms_are_refused(train, folder)
    skipping = FunctionCallback(on_check_step=lambda step: step.skip())
    for callbacks, optimizer, message in (
        ([GradClipCallback(1)], TORCH_ADAMW, "set gradient_clipping"),
        ([skipping], TORCH_ADAMW, "Remove on_check_step"),
        ([], partial(muon_with, FUSED_ADAMW), "DeepSpeed"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            train(folder / "refused", callbacks, optimizer, False)
    train(folder / "recorded", [recorder := Recorder()], FUSED_ADAMW, False)
    assert "on_check_step" not in recorder.hooks
    return average


def hf_deepspeed(folder):
    def zero(stage):
        auto = (
            "train_micro_batch_size_per_gpu",
            "gradient_accumulation_steps",
            "gradient_clipping",
        )
        sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config = dict.fromkeys(auto, "auto") | {"zero_optimization": {"stage": stage, **sizes}}
        return hugging_face(deepspeed=config)

    without_compiling()
    for stage in (1, 2):
        average = check_deepspeed(zero(stage), folder / str(stage))
        assert_same(read_weights(folder / str(stage) / "ours", 0), average)
    check_without_an_average(zero(3), folder / "3")
    with pytest.raises(TypeError, match=r"ZeRO-3.*stage 1 or 2"):
        zero(3)(folder / "3", [EMACallback()], TORCH_ADAMW, False)


def lightning_deepspeed(folder):
    from lightning.pytorch.strategies import DeepSpeedStrategy

    class OnTheCPU(DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)

        def setup_environment(self):  # Its own insists on GPUs.
            self.set_world_ranks()

    def zero(stage):
        sizes = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        return lightning(partial(OnTheCPU, stage=stage, logging_batch_size_per_gpu=4, **sizes))

    without_compiling()
    average = check_deepspeed(zero(2), folder)
    assert_same(read_weights(folder / "ours/last.ckpt", 0), average)
    zero(3)(folder / "3", [], FUSED_ADAMW, False)
    torch.distributed.barrier()
    with pytest.raises(CheckpointError, match="zero_to_fp32"):
        read_weights(folder / "3/last.ckpt")


def hf_ddp(folder):
    check(hugging_face(), folder, norm=0.5)


def lightning_ddp_and_fsdp(folder):
    from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy, Strategy

    class Sharded(in_lightning.Module):
        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    class FSDP1(FSDPStrategy):
        def _setup_model(self, model):  # Its own insists on a GPU.
            model.net = FullyShardedDataParallel(
                model.net, device_id=torch.device("cpu"), use_orig_params=True
            )
            return model

        # Its own move the state to the CPU, which crashes if that is where it is.
        lightning_module_state_dict = Strategy.lightning_module_state_dict
        optimizer_state = Strategy.optimizer_state

    check(lightning(lambda: "ddp"), folder / "ddp", norm=0.5)
    strategy = partial(ModelParallelStrategy, data_parallel_size=2, tensor_parallel_size=1)
    _, average, *_ = check(lightning(strategy, Sharded), folder / "fsdp2", norm=0.5)
    assert_same(read_weights(folder / "fsdp2/ours/last.ckpt", 0), average)
    check_without_an_average(lightning(FSDP1), folder / "fsdp1")
    for callback in (EMACallback(), GradClipCallback(1), NormMonitorCallback()):
        with pytest.raises(TypeError, match="FSDP1"):
            lightning(FSDP1)(folder / "fsdp1/refused", [callback], TORCH_ADAMW, False)


def hf_fsdp2(folder):
    from accelerate.state import AcceleratorState, DistributedType

    def sharding_on_the_cpu(self, *arguments, fsdp_plugin=None, **options):
        """accelerate passes over its FSDP plugin unless there is a GPU."""
        initialise(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    initialise, AcceleratorState.__init__ = AcceleratorState.__init__, sharding_on_the_cpu
    config = {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}
    _, average, *_ = check(hugging_face(fsdp=True, fsdp_config=config), folder, norm=0.5)
    assert_same(read_weights(folder / "ours", 0), average)


if __name__ == "__main__":
    RANK = int(os.environ["RANK"])
    for case in sys.argv[2:]:
        globals()[case](Path(sys.argv[1], case))
        torch.distributed.barrier()
        if RANK == 0:
            print("passed", case, flush=True)
