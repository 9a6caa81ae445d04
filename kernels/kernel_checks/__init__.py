"""Checks of the Triton kernels that need no GPU, for tests and benchmarks. Not in the wheel."""
