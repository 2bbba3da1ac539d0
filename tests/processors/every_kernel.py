"""Builds every_kernel.cpp with the flags of the real build."""

import ast
import re
import subprocess
from pathlib import Path

import torch

from tests.helpers import ROOT

FLAGS = ast.literal_eval(re.search(r"GNU_FLAGS = (.*)", (ROOT / "setup.py").read_text())[1])


def build(program, instructions, compiler="g++"):
    includes = [f"-I{ROOT / 'csrc'}", f"-I{Path(torch.__file__).parent / 'include'}"]
    names = [f'-DSOURCE="cpu/{instructions}.cpp"', f"-DLAUNCHER={instructions}_launcher"]
    command = [compiler, "-std=c++17", "-static", "-Wno-psabi", *FLAGS, *includes, *names]
    subprocess.run([*command, Path(__file__).with_suffix(".cpp"), "-o", program], check=True)
    return program
