"""The portable loops, cross-compiled for aarch64 and run under qemu-user."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.processors.every_kernel import build


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    with ThreadPoolExecutor() as pool:
        compilers = ["g++", "aarch64-linux-gnu-g++"]
        return list(pool.map(lambda each: build(folder / each, "portable", each), compilers))


def test_every_kernel_gives_the_bits_that_it_gives_here(programs):
    here = subprocess.check_output([programs[0]], text=True).splitlines()
    on_arm = subprocess.check_output(["qemu-aarch64", programs[1]], text=True).splitlines()
    assert on_arm == here
    assert len({line.split()[-1] for line in here}) == len(here) > 60


def test_the_fp32_and_bf16_loops_are_vectorised(programs):
    command = ["aarch64-linux-gnu-objdump", "--disassemble", "--demangle", programs[1]]
    functions = subprocess.check_output(command, text=True).split("\n\n")
    loops = {f.partition("\n")[0]: f for f in functions if re.match(r".*Portable<.*>::run\(", f)}
    # A refresh stores only where a master is stale, which is a branch.
    loops = {name: code for name, code in loops.items() if not re.search("Half|Refresh", name)}
    wide = {name: r"fsqrt\tv\d+\.4s" if "AdamW" in name else r"(ld|st)[rp]\tq\d" for name in loops}
    assert [name for name, code in loops.items() if not re.search(wide[name], code)] == []
    assert sum("AdamW" in name and "BFloat16" in name for name in loops) >= 10
