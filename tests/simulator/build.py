"""Builds the simulated card, and the real csrc/cuda for it. Results are kept by their inputs."""

import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.simulator import ptx

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
TORCH = Path(importlib.metadata.distribution("torch").locate_file("torch"))  # Not imported yet.
CACHE = Path(sys.prefix).parent / "simulator"  # Beside the environments.
STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"
INCLUDES = [f"-I{folder}" for folder in (HERE, TORCH / "include", sysconfig.get_path("include"))]
LINK = ["g++", "-shared", f"-L{TORCH / 'lib'}", f"-Wl,-rpath,{TORCH / 'lib'}"]


def run_all(*commands):
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(subprocess.check_call, commands))


def compile_cpp(source, folder):
    output = folder / f"{source.stem}.o"
    return ["g++", "-std=c++20", "-O1", "-fPIC", *INCLUDES, "-c", source, "-o", output]


def kept(name, inputs, make):
    """The folder that `make` has filled, now or for the same inputs before."""
    contents = [path.read_bytes() for path in sorted([*inputs, Path(__file__)])]
    key = hashlib.sha256(b"\0".join([bytes(TORCH), *contents])).hexdigest()[:16]
    folder = CACHE / f"{name}-{key}"
    if not folder.exists():
        CACHE.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as temporary:
            make(Path(temporary))
            for library in Path(temporary).glob("*.so"):
                (Path(temporary) / "done").mkdir(exist_ok=True)
                library.rename(library.parent / "done" / library.name)
            shutil.move(Path(temporary, "done"), folder)
    return folder


def device_library():
    """Gives a CPU build of torch its `cuda` devices."""
    sources = [HERE / name for name in ("operators.cpp", "streams.cpp", "memory.cpp")]

    def make(folder):
        run_all(*(compile_cpp(source, folder) for source in sources))
        run_all([*LINK, *folder.glob("*.o"), "-ltorch_cpu", "-lc10", "-o", folder / "device.so"])

    return kept("device", [*sources, *HERE.glob("*.h")], make) / "device.so"


def kernel_folder(csrc=CSRC):
    """Has the module `_cuda`: the real launch code, and what nvcc makes of the real kernels."""
    device, runtime = device_library(), HERE / "cuda_runtime.cpp"

    def make(folder):
        # The flags of setup.py and of torch's cpp_extension.
        flags = ["-std=c++17", "-O3", "--fmad=false", "--expt-relaxed-constexpr", "-DUSE_CUDA"]
        flags += ["-gencode=arch=compute_90,code=compute_90", "-Xcompiler=-fPIC", STABLE_ABI]
        flags += ["--keep", f"--keep-dir={folder}", *INCLUDES]
        run_all(
            [nvcc(), *flags, "-c", csrc / "cuda/launch.cu", "-o", folder / "launch.o"],
            *(compile_cpp(source, folder) for source in (runtime, csrc / "cuda/module.cpp")),
        )
        kernels = list(ptx.kernels_in((folder / "launch.ptx").read_text()).values())
        parts = [folder / f"kernels_{index}.c" for index in range(os.cpu_count())]
        for index, part in enumerate(parts):
            part.write_text("\n".join(['#include "ptx_helpers.h"', *kernels[index :: len(parts)]]))
        exact = [
            "-O1",
            "-fPIC",
            "-ffp-contract=off",
            "-fno-strict-aliasing",
            "-fwrapv",
            f"-I{HERE}",
        ]
        run_all(*(["gcc", *exact, "-c", part, "-o", part.with_suffix(".o")] for part in parts))
        library = folder / "_cuda.abi3.so"
        run_all([*LINK, *folder.glob("*.o"), device, "-ltorch_cpu", "-o", library])

    inputs = [*csrc.glob("engine/*.h"), *csrc.glob("ops/*"), *csrc.glob("cuda/*")]
    return kept(f"kernels-for-{device.parent.name}", [*inputs, runtime, HERE / "ptx.py"], make)


def nvcc():
    """That of NVIDIA's pip packages in the environment that the Makefile names, or the PATH's."""
    found = list(Path(os.environ.get("NVCC_ENV", sys.prefix)).glob("lib/*/*/nvidia/*/bin/nvcc"))
    return found[0] if found else "nvcc"
