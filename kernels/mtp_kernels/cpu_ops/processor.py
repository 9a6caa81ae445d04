"""What Numba compiles for: the host, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES say otherwise."""

import platform

from numba import config, njit
from numba.core.codegen import get_host_cpu_features

FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(
    ","
)

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
CONVERTS_FP16 = IS_ARM or "+f16c" in FEATURES
LANES = 16 if "+avx512f" in FEATURES else 8 if "+avx" in FEATURES else 4  # fp32 in a register
REGISTERS = 32 if IS_ARM or LANES == 16 else 16
# With one instruction for pairs of bf16. Only AMD has sse4a, and only there was it timed.
MULTIPLIES_BF16 = LANES == 16 and "+avx512bf16" in FEATURES and "+sse4a" in FEATURES

# Kernels call only each other and allocate nothing, so they need no wrappers and no runtime.
kernel = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, error_model="numpy")
