"""Builds the native libraries. Everything else is in pyproject.toml.

COREHOOKS_CUDA=1 makes a failed CUDA build an error and =0 skips it. Otherwise a library that
cannot be built is left out, and the reason is stored for the run-time warning: pip would hide it.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup


def toolkit_of_nvcc() -> str | None:
    """Asks nvcc for its toolkit. torch guesses from nvcc's path, which a wrapper defeats."""
    if not shutil.which("nvcc"):
        return None
    command = ["nvcc", "--dryrun", "-E", "-x", "cu", os.devnull]
    found = re.search(r"TOP=(.+)", subprocess.run(command, capture_output=True, text=True).stderr)
    return os.path.realpath(found[1].strip()) if found else None


# torch reads CUDA_HOME when cpp_extension is imported.
if not {"CUDA_HOME", "CUDA_PATH"} & set(os.environ) and (toolkit := toolkit_of_nvcc()):
    os.environ["CUDA_HOME"] = toolkit

import torch  # noqa: E402
from torch.utils import cpp_extension  # noqa: E402

CPU, CUDA, FINGERPRINT = (f"corehooks.ops._{name}" for name in ("cpu", "cuda", "fingerprint"))
WANT_CUDA = os.environ.get("COREHOOKS_CUDA", "")
if WANT_CUDA not in ("", "0", "1"):
    sys.exit(f"COREHOOKS_CUDA must be 0, 1 or unset, not {WANT_CUDA!r}")

STABLE_ABI = ["-DTORCH_TARGET_VERSION=0x020a000000000000"]  # torch 2.10 and later
# Without contraction every backend rounds alike; without traps the portable loop vectorises.
GNU_FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math", "-fvisibility=hidden"]
CXX_FLAGS = ["/O2"] if sys.platform == "win32" else GNU_FLAGS
HEADERS = [str(path) for path in sorted(Path("csrc").rglob("*.h"))]
not_built: dict[str, str] = {}


def cuda_obstacle() -> str | None:
    if WANT_CUDA == "0":
        return "COREHOOKS_CUDA=0 was set"
    if torch.version.cuda is None:
        return f"torch {torch.__version__}, which the build saw, has no CUDA"
    if cpp_extension.CUDA_HOME is None:
        return "no CUDA toolkit was found (put nvcc on the PATH, or set CUDA_HOME)"
    return None


def extensions() -> list[Extension]:
    cpu = cpp_extension.CppExtension(
        CPU,
        ["csrc/cpu/ops.cpp", "csrc/cpu/portable.cpp", "csrc/cpu/avx2.cpp"],
        depends=HEADERS,
        extra_compile_args={"cxx": [*STABLE_ABI, *CXX_FLAGS]},
        py_limited_api=True,
    )
    # A library of its own, because it alone needs Python's headers. It uses no symbol of torch's,
    # only the copy of DLPack's header, which STABLE_ABI would lock.
    fingerprint = cpp_extension.CppExtension(
        FINGERPRINT,
        ["csrc/fingerprint.cpp"],
        extra_compile_args={"cxx": list(CXX_FLAGS)},
        py_limited_api=True,
    )
    if obstacle := cuda_obstacle():
        if WANT_CUDA == "1":
            sys.exit(f"COREHOOKS_CUDA=1, but {obstacle}")
        not_built[CUDA] = obstacle
        return [cpu, fingerprint]
    if not torch.cuda.is_available():
        # torch asks the GPU for its architecture, and fails where there is none.
        blackwell = tuple(map(int, torch.version.cuda.split("."))) >= (12, 8)
        architectures = "7.5;8.0;9.0+PTX" + (";10.0;12.0" if blackwell else "")
        os.environ["TORCH_CUDA_ARCH_LIST"] = os.getenv("TORCH_CUDA_ARCH_LIST") or architectures
    # A library of its own, because it links libtorch_cuda and cannot load beside a CPU torch.
    cuda = cpp_extension.CUDAExtension(
        CUDA,
        ["csrc/cuda/ops.cpp", "csrc/cuda/sweep.cu"],
        depends=HEADERS,
        extra_compile_args={
            "cxx": [*STABLE_ABI, *CXX_FLAGS, "-DUSE_CUDA"],
            "nvcc": [*STABLE_ABI, "-DUSE_CUDA", "-O3", "--fmad=false"],
        },
        py_limited_api=True,
    )
    return [cpu, fingerprint, cuda]


class BuildWhatWeCan(cpp_extension.BuildExtension):
    def build_extensions(self) -> None:
        # One at a time: torch checks the CUDA toolkit up front, which must not cost the CPU build.
        wanted, built = self.extensions, []
        for extension in wanted:
            self.extensions = [extension]
            try:
                super().build_extensions()
                built.append(extension)
            except Exception as error:
                if WANT_CUDA == "1" and extension.name != FINGERPRINT:
                    raise
                not_built[extension.name] = (
                    f"compiling failed ('pip install -v' shows why): {str(error).strip()[-300:]}"
                )
        self.extensions = built

    def get_export_symbols(self, extension: Extension) -> list[str]:
        return []  # The kernel libraries are no Python modules, and the other exports its own.

    def run(self) -> None:
        super().run()
        for name, reason in not_built.items():
            print(f"warning: {name} was not built: {reason}", file=sys.stderr)
            # A library from an earlier build may not match these sources.
            Path(self.get_ext_fullpath(CPU)).with_name(
                Path(self.get_ext_filename(CPU)).name.replace("_cpu", name.rpartition(".")[2])
            ).unlink(missing_ok=True)
        record = Path(self.get_ext_fullpath(CPU)).with_name("_build.json")
        record.parent.mkdir(parents=True, exist_ok=True)
        reasons = {name.rpartition("_")[2]: reason for name, reason in not_built.items()}
        record.write_text(json.dumps({"torch": torch.__version__, "not_built": reasons}))


setup(
    ext_modules=extensions(),
    cmdclass={"build_ext": BuildWhatWeCan},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
