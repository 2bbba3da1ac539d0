"""The step and the EMA update on a device without our kernels, and without any compiler."""

import os
from collections.abc import Iterator
from contextlib import nullcontext
from unittest import mock

from bench.report import Options, compare
from bench.shapes import LARGE, SMALL, layouts
from corehooks.cli._bench import cases
from corehooks.cli._bench.cases import Row
from corehooks.ops import _native

INSTALLS = {
    "no kernels": nullcontext(),
    "no compiler": mock.patch.object(_native, "library", lambda kind: "it was not built."),
}


def run(options: Options) -> Iterator[Row]:
    for install, patch in INSTALLS.items():
        with mock.patch.dict(os.environ, COREHOOKS_BACKEND="foreach"), patch:
            for layout, *labels in layouts([LARGE, "ResNet-50", "LoRA", SMALL]):
                for make in (cases.step, cases.update, cases.step_with_16_bit_state):
                    yield from compare(make(layout, False), options, *labels, install)
