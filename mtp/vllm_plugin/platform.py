"""vLLM 0.32's CPU platform, for a process that may have loaded Numba.

Each worker of that release searches all modules as it starts, and fails on a proxy object in
llvmlite, which Numba loads. Later releases pass over it.
"""

import sys

from vllm.platforms import cpu_platform_plugin
from vllm.utils.import_utils import resolve_obj_by_qualname

_HAS_PROXY = "llvmlite.binding.ffi"
_Builtin = resolve_obj_by_qualname(cpu_platform_plugin())


class CpuPlatform(_Builtin):  # type: ignore[misc, valid-type]
    allows_numba = True

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Search every module but that one, which holds none of vLLM's kernels."""
        left_out = {name: sys.modules.pop(name) for name in sys.modules.keys() & {_HAS_PROXY}}
        try:
            super().register_triton_kernel_overrides()
        finally:
            sys.modules.update(left_out)
