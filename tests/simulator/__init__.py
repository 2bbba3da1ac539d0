"""Two simulated cards for a CPU build of torch, which run the PTX of the real CUDA kernels.

`python -m tests.simulator MODULE ARGUMENTS` runs a module with them. docs/code.md says what
that shows, and what it cannot. They are no GPUs, and their timing means nothing.
"""
