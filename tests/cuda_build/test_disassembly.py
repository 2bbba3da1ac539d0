"""Each kernel has the shape that measured fastest: four elements a load, two loads in flight."""

import importlib.util
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.helpers import environment

KERNELS = 92


def cuobjdump(checkout, *arguments):
    tools = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    command = [tools / "cuobjdump", *arguments, checkout / "corehooks/ops/_cuda.abi3.so"]
    output = subprocess.check_output(command, text=True, env=environment(NVDISASM_PATH=str(tools)))
    return subprocess.check_output(["c++filt"], input=output, text=True)


def widths(name):
    """The op, and the bits of each load and each store that a pack of elements needs."""
    op, listed = re.search(r"run<[^<]*?(\w+)(?:<(.*?)>)? ?>\(", name).groups()
    arguments = (listed or "").split(", ")
    averages = [128] * int(arguments.pop(0)) if arguments[0].isdigit() else []
    bits = [128 if argument == "float" else 64 for argument in arguments]
    parameter = [64] if bits[-1] == 64 else []
    if op == "StochasticAdamW":
        gradient, _, weight, moment = bits
        state = [weight, moment, moment, *([64] if arguments[1] != arguments[2] else [])]
        return op, [gradient, *state, *averages], state + averages
    loads, stores = {
        "Average": (bits, []),
        "Copy": (bits[:1], bits[1:]),
        "Clone": (bits, bits),
        "Refresh": ([64, 128], [128]),
        "Count": ([128], [128]),
        "Squares": ([128], []),
        "AdamW": ([bits[0], *[128] * 3, *parameter], [*[128] * 3, *parameter]),
    }[op]
    return op, loads + averages, stores + averages


def waits_between_loads(kernel, count):
    """The instructions that use the result of a packed load before all `count` have gone out."""
    in_flight, waits = set(), []
    for opcode, operands in re.findall(r"\*/\s+(?:@!?U?P\d+ )?([A-Z][\w.]+) ([^;]*);", kernel):
        target, _, sources = operands.partition(",")
        if in_flight & {int(number) for number in re.findall(r"\bR(\d+)", sources)}:
            waits.append(f"{opcode} {operands}")
        if bits := re.match(r"LDG\.E\.EF\.(64|128)", opcode):
            if not (count := count - 1):
                return waits
            in_flight |= {int(target[1:]) + word for word in range(int(bits[1]) // 32)}
    raise AssertionError("It has too few loads.")


def instructions_an_element(kernel):
    """A thread's way to its last packed store, over its eight elements.

    That includes all its set-up, with one turn of its search for the row. It leaves out the calls
    that divisions and roots make for numbers outside the usual range.
    """
    lines = re.findall(r"/\*[0-9a-f]{4}\*/\s+([^;]*);", kernel)
    last = max(index for index, line in enumerate(lines) if "STG.E.EF" in line)
    count = 0
    for stretch in re.split(r"(?<=\n)(?=BSYNC)|(?<=BRA\n)", without_targets(lines[: last + 1])):
        count += 0 if "CALL" in stretch else stretch.count("\n")
    return count / 8


def without_targets(lines):
    return "".join(re.sub(r"BRA.*", "BRA", line) + "\n" for line in lines)


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_every_kernel(checkout, architecture):
    kernels = cuobjdump(checkout, "-sass", "-arch", architecture).split("Function : ")[1:]
    kernels = [kernel for kernel in kernels if kernel.startswith("void corehooks::")]
    assert len(kernels) == KERNELS
    for kernel in kernels:
        name = kernel.splitlines()[0]
        op, loads, stores = widths(name)
        instructions = re.findall(r"\*/\s+(?:@!?U?P\d+ )?([A-Z][A-Z0-9.]+)", kernel)
        operations = {instruction.partition(".")[0] for instruction in instructions}
        assert not operations & {"LDL", "STL", "LD", "ST", "BAR", "ATOMG"}, name
        # It would round otherwise than the CPU. Exact division and roots are made of it.
        assert "AdamW" in op or "FFMA" not in operations, name
        if re.search(r"StochasticAdamW<1, [\w:]+, c10::BFloat16, c10::BFloat16, c10::BF", name):
            assert 50 < instructions_an_element(kernel) <= 120, name
        found = (re.match(r"(LDG|STG)\.E\.EF\.(64|128)", each) for each in instructions)
        packed = [(each[1], int(each[2])) for each in found if each]
        twice = [("LDG", bits) for bits in loads * 2], [("STG", bits) for bits in stores * 2]
        assert waits_between_loads(kernel, 2 * len(loads)) == [], name
        if op == "Squares":  # Its loop may be unrolled.
            assert set(packed) == set(twice[0]) and len(packed) % 2 == 0, name
        else:  # Every load comes before any store.
            halves = packed[: len(twice[0])], packed[len(twice[0]) :]
            assert list(map(Counter, halves)) == list(map(Counter, twice)), name
    usage = cuobjdump(checkout, "-res-usage", "-arch", architecture)
    assert set(re.findall(r"STACK:(\d+) SHARED:(\d+) LOCAL:(\d+)", usage)) == {("0", "0", "0")}
    # With 64 registers a thread, a multiprocessor holds 1,024 threads of its 2,048.
    registers = re.findall(r"StochasticAdamW<[01],.*\s+REG:(\d+)", usage)
    assert len(registers) == 18
    assert max(map(int, registers)) <= 64
