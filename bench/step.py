"""The optimizer step: clip, AdamW, write-back and one average."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec

from bench import peers
from bench.report import Options, compare
from bench.shapes import LARGE, SMALL, layouts
from corehooks.cli._bench import cases, recipes
from corehooks.cli._bench.cases import Row


def run(options: Options) -> Iterator[Row]:
    for layout, *labels in layouts([LARGE, "LoRA", SMALL]):
        case = cases.step(layout, options.compiles)
        if options.compiles and options.device.type == "cpu" and find_spec("deepspeed"):
            others = {"DeepSpeed's CPU Adam": peers.deepspeed_step}
            case = case._replace(contenders=case.contenders | others)
        yield from compare(case, options, *labels)
        yield from compare(cases.step_with_16_bit_state(layout, options.compiles), options, *labels)
    for layout, *labels in layouts([LARGE, SMALL], "bf16"):
        case = cases.step(layout, with_compile=False)
        guarded = {"with skip_spikes": partial(recipes.our_step, skip_spikes=6)}
        case = case._replace(title="Guard", contenders=case.contenders | guarded)
        yield from compare(case, options, *labels)
