# Each target makes the environment that it needs. PYTHON chooses the interpreter for that.
PYTHON ?= python3
export PYTHON

# Tests run side by side, and a thread that spins while it waits takes the core from the other.
test test-slow test-hosts test-kill test-cuda test-gpu-check: export OMP_WAIT_POLICY = PASSIVE

# $(call inside,NAME) runs a command in the environment of requirements/NAME.txt.
inside = env=$$(scripts/env.sh $(1)) && PATH="$$env/bin:$$PATH"
dev = $(call inside,dev)
NATIVE_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu')

.PHONY: build demo test lint format test-cuda test-hosts test-kill test-wheel test-install
.PHONY: test-cuda-newest test-cuda-oldest test-slow test-simulated test-arm docs bench
.PHONY: gpu-check test-gpu-check test-avx512

build:
	@$(dev) python setup.py --quiet build_ext --inplace

demo: build
	@$(dev) python -m corehooks demo $(ARGS)

test: build
	$(dev) python -m pytest -n 2 -m "not slow" $(ARGS)

test-slow: build
	$(dev) python -m pytest -n 2 --dist loadgroup -m slow $(ARGS)

lint:
	$(dev) ruff check .
	$(dev) ruff format --check .
	$(dev) clang-format --dry-run --Werror $(NATIVE_SOURCES)
	$(dev) mypy
	$(dev) lint-imports --no-logo

docs:
	$(dev) python -m scripts.api_reference > docs/api.md

format:
	$(dev) ruff check --fix-only .
	$(dev) ruff format .
	$(dev) clang-format -i $(NATIVE_SOURCES)

# Builds and loads both libraries on the oldest and the newest torch, disassembles the CUDA one,
# and compiles against the headers of each torch. Needs micromamba, but no GPU.
test-cuda: test-cuda-newest test-cuda-oldest

test-cuda-newest:
	$(call inside,newest) python -m pytest tests/cuda_build

test-cuda-oldest:
	$(call inside,oldest) CUDA_HOME="$$env/conda" TORCH_CUDA_ARCH_LIST=8.0 \
		python -m pytest tests/cuda_build/test_library.py

# The GPU tests on two simulated cards, which run what nvcc makes of the kernels.
test-simulated: build
	export NVCC_ENV=$$(scripts/env.sh nvcc) && $(dev) python -m tests.simulator pytest \
		-p tests.simulator.plugin -m gpu $(or $(ARGS),tests tests/simulator/test_card.py)

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm:
	$(dev) python -m pytest tests/processors/test_arm.py

# Needs Debian's bochs, bochs-term, bochsbios, vgabios, isolinux, syslinux-common, genisoimage and cpio.
test-avx512:
	$(dev) python -m pytest tests/processors/test_avx512.py

test-hosts: build
	$(call inside,hosts) python -m pytest -n 2 tests/bridges --ignore tests/bridges/test_olmo.py
	$(call inside,olmo) python -m pytest -n 2 tests/bridges/test_olmo.py
	$(dev) python -m pytest tests/typing/hosted_examples.py

test-kill: build
	$(dev) COREHOOKS_KILL_MOMENTS=20 python -m pytest -n 2 tests/train/test_signals.py

test-wheel:
	$(dev) python -m pytest -n 2 tests/install/test_wheel.py tests/install/test_reinstall.py

# Every way to install, and the oldest and newest Python and torch. Downloads several gigabytes.
test-install:
	$(dev) python -m pytest tests/install

bench: build
	@$(call inside,hosts) python -m bench $(ARGS)

# For a machine with a GPU. Uses the Python and torch that it finds, and no network.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(ARGS)

test-gpu-check:
	$(dev) python scripts/gpu_check.py --device cpu --out build/gpu-check
