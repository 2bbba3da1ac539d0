"""A whole training step with `EMACallback` under each trainer, beside that trainer's own way.

The model's forward pass only hands out gradients that were made beforehand. So a step is the
trainer's own work, the clip, AdamW and the average.
"""

import gc
import logging
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from bench.report import Options, report
from bench.shapes import LARGE, SMALL, layouts
from corehooks import FusedAdamW, Trainer
from corehooks.callbacks import EMACallback
from corehooks.cli._bench import recipes
from corehooks.cli._bench.cases import OURS, Row
from corehooks.cli._bench.measure import now, race_timers
from corehooks.cli._bench.models import Layout, build, give_gradients
from corehooks.cli._bench.recipes import DECAY, MAX_NORM, RATE, PlainAverage

our_adamw = partial(FusedAdamW, lr=RATE, weight_decay=0, max_grad_norm=MAX_NORM)
torchs_adamw = partial(torch.optim.AdamW, lr=RATE, weight_decay=0, fused=True)


class Model(nn.Module):
    def __init__(self, layout: Layout, device: torch.device) -> None:
        super().__init__()
        self.net, self.place, self.times = build(layout, device), device, []
        self.first_weights = []
        self.pairs = [(parameter, parameter.grad) for parameter in give_gradients(self.net)]

    def forward(self, labels: Any = None) -> dict[str, Tensor]:
        self.times.append(now(self.place))
        self.first_weights.append(self.pairs[0][0].detach().flatten()[0].clone())
        for parameter, gradient in self.pairs:
            parameter.grad = gradient
        return {"loss": torch.zeros((), device=self.place, requires_grad=True) + 1}


def our_trainer(model: Model, steps: int, **options: Any) -> None:
    trainer = Trainer([EMACallback(DECAY, **options)], max_iter=steps)
    trainer.fit(model, our_adamw, [None] * steps, step=lambda model, _: model()["loss"])


def bare_loop(model: Model, steps: int) -> None:
    parameters = list(model.parameters())
    optimizer, average = torchs_adamw(parameters), PlainAverage(model, parameters)
    for _ in range(steps):
        model()["loss"].backward()
        recipes.clip_in_the_step(optimizer, parameters)
        optimizer.step()
        average.update()
        optimizer.zero_grad()


def lightning(model: Model, steps: int, is_ours: bool, **options: Any) -> None:
    import lightning.pytorch as pl
    from lightning.pytorch.callbacks import EMAWeightAveraging

    from corehooks.bridges.lightning import LightningBridge

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

    class Module(pl.LightningModule):
        def training_step(self, batch: Any) -> Tensor:
            return torch.zeros((), device=self.device, requires_grad=True) + 1

        def on_after_backward(self) -> None:  # Lightning clears the gradients before that.
            model()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return (our_adamw if is_ours else torchs_adamw)(self.parameters())

    module = Module()
    module.net = model.net
    ours = LightningBridge([EMACallback(DECAY, **options)])
    pl.Trainer(
        callbacks=[ours if is_ours else EMAWeightAveraging(decay=DECAY)],
        gradient_clip_val=None if is_ours else MAX_NORM,
        max_steps=steps,
        accelerator=model.place.type,
        devices=1,
        barebones=True,
    ).fit(module, [0] * steps)


def hugging_face(model: Model, steps: int, is_ours: bool, **options: Any) -> None:
    import transformers

    from corehooks.bridges.hf import HFBridge

    class Averaging(transformers.TrainerCallback):
        def on_train_begin(self, *arguments: Any, **keywords: Any) -> None:
            self.average = PlainAverage(model, list(model.parameters()))

        def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
            self.average.update()

    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=1,
            learning_rate=RATE,
            lr_scheduler_type="constant",
            max_grad_norm=0 if is_ours else MAX_NORM,
            save_strategy="no",
            disable_tqdm=True,
            report_to=[],
            use_cpu=model.place.type == "cpu",
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=[{"labels": 0}] * steps,
            optimizers=((our_adamw if is_ours else torchs_adamw)(model.parameters()), None),
            callbacks=[HFBridge([EMACallback(DECAY, **options)]) if is_ours else Averaging()],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


def seconds_a_step(fit: Callable[..., None], layout: Layout, steps: int, device: Any) -> float:
    gc.collect()  # Trainers have cycles, and a few earlier ones would fill the memory.
    model = Model(layout, device)
    fit(model, steps)
    # With one gradient for all steps, each moves the weights by the rate.
    moved = (model.first_weights[0] - model.first_weights[-1]).item()
    if abs(moved / ((steps - 1) * RATE) - 1) > 0.01:
        raise SystemExit(f"{fit} did not take its {steps} steps")
    return statistics.median(end - start for start, end in pairwise(model.times[2:]))


def contenders() -> Iterator[tuple[str, dict[str, Callable[..., None]]]]:
    yield "Under Trainer", {OURS: our_trainer, "a bare loop": bare_loop}
    hosts = {
        "lightning": ("Under Lightning", lightning, "EMAWeightAveraging"),
        "transformers": ("Under Hugging Face", hugging_face, "a foreach callback"),
    }
    for package, (title, fit, theirs) in hosts.items():
        if find_spec(package):
            ours = partial(fit, is_ours=True)
            fused = partial(ours, fuse=True)
            yield title, {OURS: ours, "fuse=True": fused, theirs: partial(fit, is_ours=False)}


def run(options: Options) -> Iterator[Row]:
    for layout, name, label in layouts([SMALL, LARGE], "fp32"):
        steps = 40 if name == SMALL else 12
        for host, fits in contenders():
            if options.only in (title := f"{host}, {name}, {label}"):
                timers = {
                    contender: partial(seconds_a_step, fit, layout, steps, options.device)
                    for contender, fit in fits.items()
                }
                yield from report(title, race_timers(timers, 2 if options.quick else 5))
