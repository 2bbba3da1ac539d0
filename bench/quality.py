"""Whether the formats of FusedAdamW's state train as well as the default, on paired seeds.

A seed fixes the first weights and the batches, so its runs differ only in their optimizer. The
forward pass is in fp32, from the weights as they are stored: most CPUs are very slow in bf16.
"""

import argparse
import copy
import inspect
import statistics
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional

from bench.formats import CONTROL, DEFAULT, FORMATS
from bench.report import Options
from corehooks import FusedAdamW
from corehooks.cli._bench.cases import Row
from corehooks.cli._bench.measure import print_table
from corehooks.cli._demo_model import ByteTransformer, read_text, split_windows

MAX_NORM = 1.0


class Task(NamedTuple):
    """Each window holds a sequence of tokens, and the one after it."""

    training: Tensor
    held_out: Tensor
    steps: int
    batch_size: int
    rate: float


def loss_of(model: nn.Module, windows: Tensor) -> Tensor:
    tokens = windows.to(next(model.parameters()).device, torch.long)
    weights = {name: parameter.float() for name, parameter in model.named_parameters()}
    output = functional_call(model, weights, tokens[:, :-1])
    logits = getattr(output, "logits", output)
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


@torch.no_grad()
def held_out_loss(model: nn.Module, task: Task) -> float:
    total = sum(loss_of(model, part).item() * len(part) for part in task.held_out.split(16))
    return total / len(task.held_out)


def trained(start: nn.Module, name: str, task: Task, seed: int) -> nn.Module:
    """A copy of the model, after the task's steps with clipping and a cosine schedule."""
    if name == CONTROL:
        model = copy.deepcopy(start).bfloat16()
        optimizer = torch.optim.AdamW(model.parameters(), task.rate, fused=True)
    else:
        model = copy.deepcopy(start).to(FORMATS[name].weights)
        options = FORMATS[name].options
        optimizer = FusedAdamW(model.parameters(), task.rate, max_grad_norm=MAX_NORM, **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, task.steps)
    generator = torch.Generator().manual_seed(seed)
    batches = torch.randint(len(task.training), (task.steps, task.batch_size), generator=generator)
    for batch in batches:
        loss_of(model, task.training[batch]).backward()
        if name == CONTROL:
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


class Experiment(NamedTuple):
    task: Task
    start: Callable[[int], nn.Module]
    """The model of a seed. Its weights are bf16, which every format holds exactly."""
    seeds: int
    contenders: list[str]


def from_scratch(options: Options) -> Experiment:
    def start(seed: int) -> nn.Module:
        torch.manual_seed(seed)
        return ByteTransformer().to(options.device, torch.bfloat16)

    task = Task(*split_windows(read_text(None)), 300 if options.quick else 1000, 8, 3e-3)
    return Experiment(task, start, 2 if options.quick else 4, [*FORMATS, CONTROL])


def fine_tune(options: Options) -> Experiment:
    """The models of `from_scratch` have read Python's documentation. Now they get its code."""
    first = from_scratch(options)
    windows = split_windows(inspect.getsource(argparse).encode())
    return first._replace(
        task=Task(*windows, first.task.steps // 2, 8, 2e-5),
        start=lambda seed: trained(first.start(seed), DEFAULT, first.task, seed),
    )


def distilgpt2(options: Options) -> Experiment:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    # It stays in eval mode, since dropout would only add noise.
    model = AutoModelForCausalLM.from_pretrained(name).to(options.device, torch.bfloat16)
    tokens = AutoTokenizer.from_pretrained(name)(read_text(None).decode(), verbose=False)
    windows = torch.tensor(tokens.input_ids).unfold(0, 33, 33)
    held_out = torch.arange(len(windows)) % 100 == 99
    task = Task(windows[~held_out], windows[held_out], 30, 2, 2e-5)
    contenders = [DEFAULT, "bf16 moments", "bf16 moments, no masters", CONTROL]
    return Experiment(task, lambda seed: model, 3, contenders)


def losses_for(experiment: Experiment, seed: int) -> dict[str, float]:
    start, task = experiment.start(seed), experiment.task
    losses = {"before training": held_out_loss(start, task)}
    for name in experiment.contenders:
        losses[name] = held_out_loss(trained(start, name, task, seed), task)
    return losses


def report(title: str, by_seed: list[dict[str, float]]) -> list[Row]:
    rows, lines = [], []
    for name in by_seed[0]:
        losses = [each[name] for each in by_seed]
        differences = [each[name] - each[DEFAULT] for each in by_seed]
        rows.append({"case": title, "contender": name, "losses": losses})
        lines.append(
            [
                name,
                f"{statistics.mean(losses):.4f}",
                f"{statistics.stdev(losses):.4f}",
                f"{statistics.mean(differences):+.4f}",
                f"{statistics.stdev(differences):.4f}",
            ]
        )
    columns = ["Format", "Held-out loss", "SD over seeds", "Less the default's", "SD of that"]
    print_table(title, columns, lines)
    if any(each[CONTROL] <= each[DEFAULT] for each in by_seed):
        raise SystemExit(f"{title}: the control did not lose, so this run tells no formats apart")
    return rows


def run(options: Options) -> Iterator[Row]:
    cases = {"Quality, from scratch": from_scratch, "Quality, fine-tune": fine_tune}
    if not options.quick and find_spec("transformers"):
        cases["Quality, distilgpt2"] = distilgpt2
    for title, build in cases.items():
        if options.only in title:
            experiment = build(options)
            yield from report(title, [losses_for(experiment, s) for s in range(experiment.seeds)])
