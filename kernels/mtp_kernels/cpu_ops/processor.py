"""What Numba compiles for: the host, unless NUMBA_CPU_NAME and NUMBA_CPU_FEATURES say otherwise."""

import platform

import llvmlite.binding as llvm
from numba import config, njit
from numba.core.codegen import get_host_cpu_features

_DOT_PRODUCT = """
declare i32 @llvm.vector.reduce.add.v16i32(<16 x i32>)
define i32 @dot(<16 x i8> %a, <16 x i8> %b) {
  %x = sext <16 x i8> %a to <16 x i32>
  %y = sext <16 x i8> %b to <16 x i32>
  %terms = mul <16 x i32> %x, %y
  %sum = call i32 @llvm.vector.reduce.add.v16i32(<16 x i32> %terms)
  ret i32 %sum
}
"""


def arm_features(name: str, listed: str) -> list[str]:
    """LLVM lists no host's dot products, but knows of them by its name. So see what it emits."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("aarch64").create_target_machine(name, listed)
    has_dots = "sdot" in machine.emit_assembly(llvm.parse_assembly(_DOT_PRODUCT))
    return listed.split(",") + ["+dotprod"] * has_dots


IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
IS_ARM = platform.machine().lower() in ("aarch64", "arm64")
_NAME = llvm.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
_LISTED = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = arm_features(_NAME, _LISTED) if IS_ARM else _LISTED.split(",")
CONVERTS_FP16 = IS_ARM or "+f16c" in FEATURES
LANES = 16 if "+avx512f" in FEATURES else 8 if "+avx" in FEATURES else 4  # fp32 in a register
REGISTERS = 32 if IS_ARM or LANES == 16 else 16
# With one instruction for pairs of bf16. Only AMD has sse4a, and only there was it timed.
MULTIPLIES_BF16 = LANES == 16 and "+avx512bf16" in FEATURES and "+sse4a" in FEATURES

# Kernels call only each other and allocate nothing, so they need no wrappers and no runtime.
kernel = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False, error_model="numpy")
