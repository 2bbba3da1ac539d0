"""Builds the native libraries. Everything else is in pyproject.toml.

COREHOOKS_CUDA=1 makes a failed build an error and =0 skips CUDA. Otherwise a library that cannot
be built is left out, and the reason is stored for the run-time warning: pip would hide it.
With --quiet, only the compilers' warnings and errors are shown.
"""

import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from setuptools import Extension, setup

CUDA_MAJOR = (torch.version.cuda or "").partition(".")[0]


class Toolkit(NamedTuple):
    home: Path
    version: str
    is_named: bool
    """Whether CUDA_HOME or CUDA_PATH names it."""


def output_of(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    return result.stdout + result.stderr


def homes_on_path() -> Iterator[Path]:
    """Asks each nvcc for its toolkit. torch guesses from nvcc's path, which a wrapper defeats."""
    for folder in os.get_exec_path():
        if nvcc := shutil.which("nvcc", path=folder):
            said = output_of(nvcc, "--dryrun", "-E", "-x", "cu", os.devnull)
            found = re.search(r"_HERE_=(.+)", said)
            yield Path(found[1].strip() if found else folder).resolve().parent


def homes_of_pip() -> list[Path]:
    package = importlib.util.find_spec("nvidia")
    folders = package.submodule_search_locations if package else ()
    return [Path(folder, f"cu{CUDA_MAJOR}") for folder in folders]


def find_toolkits() -> Iterator[Toolkit]:
    """Every toolkit that has an nvcc, of whichever version."""
    named = [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.getenv(name))]
    installed = sorted(Path("/usr/local").glob("cuda*"))
    for home in dict.fromkeys([*named, *homes_on_path(), *homes_of_pip(), *installed]):
        nvcc = shutil.which("nvcc", path=home / "bin")
        if nvcc and (release := re.search(r"release (\d+\.\d+)", output_of(nvcc, "--version"))):
            yield Toolkit(home, release[1], home in named)


def best_fit(toolkits: list[Toolkit]) -> Toolkit | None:
    """Of those with torch's major version: the named one, or one with its minor too, or any."""
    fitting = [each for each in toolkits if each.version.partition(".")[0] == CUDA_MAJOR]
    named = [each for each in fitting if each.is_named]
    exact = [each for each in fitting if each.version == torch.version.cuda]
    return next(iter(named or exact or fitting), None)


def how_to_get_a_toolkit() -> str:
    if int(CUDA_MAJOR) < 13:
        return (
            f"pip has no nvcc for CUDA {CUDA_MAJOR}. Install NVIDIA's toolkit, or run: "
            f"conda install -c conda-forge cuda-nvcc={torch.version.cuda}"
        )
    try:  # Any other version would replace the libraries that torch has pinned.
        version = importlib.metadata.version("cuda-toolkit")
    except importlib.metadata.PackageNotFoundError:
        version = f"{torch.version.cuda}.*"
    return f'Run: pip install "cuda-toolkit[nvcc,cccl]=={version}"'


def as_one_program(command: str, folder: Path) -> str:
    """torch takes a compiler such as "ccache g++" for one program's name, so it gets a script."""
    if os.name != "posix" or shutil.which(command) or len(words := shlex.split(command)) < 2:
        return command
    compiler = next((word for word in reversed(words) if shutil.which(word)), words[0])
    script = Path(tempfile.mkdtemp(dir=folder), Path(compiler).name)  # Tools go by that name.
    script.write_text(f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
    script.chmod(0o700)
    return str(script)


scripts = tempfile.TemporaryDirectory()
for variable in {"CC", "CXX"} & set(os.environ):
    os.environ[variable] = as_one_program(os.environ[variable], Path(scripts.name))

TOOLKITS = list(find_toolkits()) if CUDA_MAJOR else []
if TOOLKIT := best_fit(TOOLKITS):
    os.environ["CUDA_HOME"] = str(TOOLKIT.home)  # torch reads it when cpp_extension is imported.

from torch.utils import cpp_extension  # noqa: E402

CPU, CUDA = "corehooks.ops._cpu", "corehooks.ops._cuda"
WANT_CUDA = os.environ.get("COREHOOKS_CUDA", "")
if WANT_CUDA not in ("", "0", "1"):
    sys.exit(f"COREHOOKS_CUDA must be 0, 1 or unset, not {WANT_CUDA!r}")

STABLE_ABI = ["-DTORCH_TARGET_VERSION=0x020a000000000000"]  # torch 2.10 and later
# Without contraction every backend rounds alike; without traps or errno the plain loops vectorise.
GNU_FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math", "-fno-math-errno"]
CXX_FLAGS = ["/O2"] if sys.platform == "win32" else [*GNU_FLAGS, "-fvisibility=hidden"]
HEADERS = [str(path) for path in sorted(Path("csrc").rglob("*.h"))]
# Under `make -j`, ninja reports an "error" about the jobserver, and then builds all the same.
NINJAS_OWN = re.compile(r"\[\d+/\d+\] |ninja: (no work|.*[Jj]observer)")
not_built: dict[str, str] = {}


def sources(*folders: str) -> list[str]:
    paths = (path for folder in folders for path in sorted(Path("csrc", folder).iterdir()))
    return [path.as_posix() for path in paths if path.suffix in (".cpp", ".cu")]


def cuda_obstacle() -> str | None:
    if WANT_CUDA == "0":
        return "COREHOOKS_CUDA=0 was set"
    if not CUDA_MAJOR:
        return f"torch {torch.__version__}, which the build saw, has no CUDA"
    if TOOLKIT is None:
        others = ", ".join(f"{each.version} in {each.home}" for each in TOOLKITS)
        return (
            f"no toolkit for torch's CUDA {torch.version.cuda} was found"
            f"{f', only {others}' if others else ''}. {how_to_get_a_toolkit()}"
        )
    return None


def extensions() -> list[Extension]:
    cpu = cpp_extension.CppExtension(
        CPU,
        sources("engine", "cpu"),
        depends=HEADERS,
        extra_compile_args={"cxx": [*STABLE_ABI, *CXX_FLAGS]},
        py_limited_api=True,
    )
    if obstacle := cuda_obstacle():
        if WANT_CUDA == "1":
            sys.exit(f"COREHOOKS_CUDA=1, but {obstacle}")
        not_built[CUDA] = obstacle
        return [cpu]
    if not torch.cuda.is_available():
        # torch asks the GPU for its architecture, and fails where there is none.
        blackwell = tuple(map(int, torch.version.cuda.split("."))) >= (12, 8)
        architectures = "7.5;8.0;9.0+PTX" + (";10.0;12.0" if blackwell else "")
        os.environ["TORCH_CUDA_ARCH_LIST"] = os.getenv("TORCH_CUDA_ARCH_LIST") or architectures
    # A library of its own, because it links libtorch_cuda and cannot load beside a CPU torch.
    cuda = cpp_extension.CUDAExtension(
        CUDA,
        sources("cuda"),
        depends=HEADERS,
        extra_compile_args={
            "cxx": [*STABLE_ABI, *CXX_FLAGS],
            "nvcc": [*STABLE_ABI, "-DUSE_CUDA", "-O3", "--fmad=false", "--threads=0"],
        },
        py_limited_api=True,
    )
    runtime = f"libcudart.so.{CUDA_MAJOR}"  # pip's toolkit has it under this name alone.
    if any(Path(folder, runtime).exists() for folder in cuda.library_dirs):
        cuda.libraries = [f":{runtime}" if name == "cudart" else name for name in cuda.libraries]
    return [cpu, cuda]


@contextmanager
def output_kept_in(lines: list[str]) -> Iterator[None]:
    """The compilers write straight to our own descriptors."""
    sys.stdout.flush()
    originals = {number: os.dup(number) for number in (1, 2)}
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            for number in originals:
                os.dup2(log.fileno(), number)
            yield
        finally:
            sys.stdout.flush()
            for number, original in originals.items():
                os.dup2(original, number)
                os.close(original)
            log.seek(0)
            lines += log.read().splitlines()


def first_error(output: list[str], error: Exception) -> str:
    pattern = re.compile(r"\b(error|fatal)\b[ \w]*:|not found|cannot find")
    found = (line for line in output if pattern.search(line) and not NINJAS_OWN.match(line))
    # torch passes its own messages as a format and its arguments.
    text = error.args[0] % error.args[1:] if "%s" in str(error.args[:1]) else str(error)
    return " ".join(next(found, text).split())[:400]


class BuildWhatWeCan(cpp_extension.BuildExtension):
    def build_extensions(self) -> None:
        # One at a time: torch checks the CUDA toolkit up front, which must not cost the CPU build.
        wanted, built = self.extensions, []
        for extension in wanted:
            self.extensions, output = [extension], []
            if not self.verbose and not Path(self.get_ext_fullpath(extension.name)).exists():
                print(f"Compiling {extension.name}. This takes a while, once.", flush=True)
            try:
                with output_kept_in(output):
                    super().build_extensions()
                built.append(extension)
            except Exception as error:
                if WANT_CUDA == "1":
                    raise
                not_built[extension.name] = f"compiling failed: {first_error(output, error)}"
            finally:
                for line in output:
                    if self.verbose or extension not in built or not NINJAS_OWN.match(line):
                        print(line, flush=True)
        self.extensions = built

    def run(self) -> None:
        super().run()
        folder = Path(self.get_ext_fullpath(CPU)).parent
        folder.mkdir(parents=True, exist_ok=True)
        reasons = {name.rpartition("_")[2]: reason for name, reason in not_built.items()}
        for kind, reason in reasons.items():
            # Without a GPU, nobody misses a CUDA library that was never tried.
            if self.verbose or reason.startswith("compiling failed") or torch.cuda.is_available():
                print(f"warning: corehooks.ops._{kind} was not built: {reason}", file=sys.stderr)
            # A library from an earlier build may not match these sources.
            for stale in (*folder.glob(f"_{kind}.*so"), *folder.glob(f"_{kind}.*pyd")):
                stale.unlink()
        record = {"torch": torch.__version__, "not_built": reasons}
        (folder / "_build.json").write_text(json.dumps(record), encoding="utf-8")


setup(
    ext_modules=extensions(),
    cmdclass={"build_ext": BuildWhatWeCan},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
