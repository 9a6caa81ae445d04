"""Compile the kernels a launcher would run, for a named GPU, on a machine that has none.

Needs a process without TRITON_INTERPRET. Patches private parts of Triton 3.6 and 3.9.
"""

import linecache
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import JITFunction, driver

from mtp_kernels import triton_ops

TARGETS = {
    "sm80": GPUTarget("cuda", 80, 32),
    "sm89": GPUTarget("cuda", 89, 32),
    "sm90": GPUTarget("cuda", 90, 32),
    "sm100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
# The most shared memory that one program may ask for.
SHARED_LIMITS = {
    "sm80": 163 << 10,
    "sm89": 99 << 10,
    "sm90": 227 << 10,
    "sm100": 227 << 10,
    "gfx942": 64 << 10,
}
# The source lines whose loads set a kernel's speed.
_STREAM = re.compile(r"\b(weight|keys|values) = tl\.load\(")


@dataclass(frozen=True)
class Report:
    """What the compiler made of one launch."""

    kernel: str
    binary: str  # a hash: launches that share it share one compilation
    registers: int  # per thread; on AMD, vector and accumulator registers together
    spill_bytes: int  # stack or scratch per thread: spills, and any local arrays
    shared_bytes: int  # per program, as requested at launch
    stream_load_bits: int | None  # per thread, the narrowest load of the weight or the caches
    tensor_core: str | None  # the instruction family, if one is used


@dataclass(frozen=True)
class _StandInDriver:
    """Answers the three questions Triton asks before it compiles."""

    name: str

    def get_current_target(self) -> GPUTarget:
        return TARGETS[self.name]

    def get_current_device(self) -> str:
        return self.name  # Triton caches kernels by device, so this keeps the targets apart

    def get_current_stream(self, device: str) -> int:
        return 0


def _number(pattern: str, text: str) -> int:
    """Read one number; fail loudly if the tool's format has changed."""
    match = re.search(pattern, text)
    if match is None:
        raise RuntimeError(f"{pattern!r} not found in the compiler's output")
    return int(match[1])


def _ptx_load_bits(asm: str) -> Iterator[int]:
    for lanes, bits in re.findall(r"\bld\S*\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s", asm):
        yield int(lanes or 1) * int(bits)
    for size in re.findall(r"\bcp\.async\.c[ag]\.shared\S*\s+\[.*?\],\s*\[.*?\],\s*(\w+)", asm):
        yield 8 * int(size, 0)


def _amd_load_bits(asm: str) -> Iterator[int]:
    bits = {"byte": 8, "short": 16, "dword": 32}
    pattern = r"\b(?:global|buffer)_load_(?:lds_)?[us]?(byte|short|dword)(?:x(\d))?"
    for unit, count in re.findall(pattern, asm):
        yield bits[unit] * int(count or 1)


def _stream_loads(asm: str, load_bits: Callable[[str], Iterator[int]]) -> Iterator[int]:
    """Yield the width of each load that the line table traces to the weight or the caches."""
    # Triton's cache may hold the same kernel from another checkout, which may be gone.
    folder = Path(triton_ops.__file__).parent
    files = {
        number: str(folder / Path(*re.findall(r'"(.*?)"', names)).name)
        for number, names in re.findall(r"\.file\s+(\d+)\s+(.*)", asm)
    }
    # LLVM counts the lines of inline assembly as if they were lines of the source.
    inline = r"(?s)(// begin inline asm\s+\.loc)(.*?// end inline asm)"
    asm = re.sub(inline, lambda match: match[1] + match[2].replace(".loc", ""), asm)
    _, *parts = re.split(r"\.loc\s+(\d+)\s+(\d+)", asm)
    for file, line, code in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        if _STREAM.search(linecache.getline(files[file], int(line))):
            yield from load_bits(code)


def _resource_usage(cubin: bytes) -> str:
    """Ask the cuobjdump bundled with Triton."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", str(path)]
        return subprocess.check_output(command, text=True)


def _report(kernel: CompiledKernel) -> Report:
    if "cubin" in kernel.asm:
        asm, usage = kernel.asm["ptx"], _resource_usage(kernel.asm["cubin"])
        registers, spills = _number(r"REG:(\d+)", usage), _number(r"STACK:(\d+)", usage)
        load_bits = _ptx_load_bits
    else:
        asm = kernel.asm["amdgcn"]
        registers = _number(r"\.vgpr_count:\s+(\d+)", asm)
        spills = _number(r"\.private_segment_fixed_size:\s+(\d+)", asm)
        load_bits = _amd_load_bits
    matrix = re.search(r"\b(tcgen05\.mma|wgmma|mma\.sync|v_mfma)[._]", asm)
    return Report(
        kernel=kernel.name,
        binary=kernel.hash,
        registers=registers,
        spill_bytes=spills,
        shared_bytes=kernel.metadata.shared,
        stream_load_bits=min(_stream_loads(asm, load_bits), default=None),
        tensor_core=matrix[1] if matrix else None,
    )


@contextmanager
def compile_without_gpu(target: str) -> Iterator[list[Report]]:
    """Turn each launch into a compilation and yield a list that gains one report per launch.

    Pass CPU or meta tensors. Nothing runs, so outputs stay unwritten. Autotuning needs a GPU:
    launch with one explicit configuration. Not thread-safe.
    """
    if triton.knobs.runtime.interpret:
        raise RuntimeError("compile in a process without TRITON_INTERPRET")
    if target not in TARGETS:
        raise ValueError(f"unknown target {target!r}; choose from {', '.join(TARGETS)}")
    reports: list[Report] = []
    stock_run = JITFunction.run

    def compile_only(function: JITFunction, *args: Any, **kwargs: Any) -> CompiledKernel:
        # A warm-up specialises on the real arguments and compiles, but does not launch.
        kernel = stock_run(function, *args, **{**kwargs, "warmup": True})
        reports.append(_report(kernel))
        return kernel

    with (
        mock.patch.object(driver, "_active", _StandInDriver(target)),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        yield reports
