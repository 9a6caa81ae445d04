"""The integer products of processors that this one isn't: their code, and its results."""

import ctypes
import re
from pathlib import Path

import pytest
import torch

from kernel_checks.random_weights import EVERY_FORMAT, exact_values, packed, random_codes
from mtp_kernels.formats import PANEL
from tests.kernels.test_cpu_quantized import on_the_grid

pytest.importorskip("numba")

import llvmlite.binding as llvm
from llvmlite import ir

from mtp_kernels.cpu_ops.emitting import I64, Prefetcher
from mtp_kernels.cpu_ops.int8_rows import BLOCK_UNIT, CHUNK_UNIT, emit_rounding
from mtp_kernels.cpu_ops.integer_dots import dots_for
from mtp_kernels.cpu_ops.integer_product import IntegerProduct
from mtp_kernels.cpu_ops.processor import arm_features
from mtp_kernels.cpu_ops.tiles import product

ROWS, INPUTS = 2, 256
AVX2 = "x86_64-linux-gnu", "+avx2,+fma,+f16c", "vpmaddubsw"
AVX_VNNI = "x86_64-linux-gnu", "+avx2,+fma,+f16c,+avxvnni", "vpdpbusd"
AVX512_VNNI = "x86_64-linux-gnu", "+avx512f,+avx512bw,+avx512vnni", "vpdpbusd"
ARM = "aarch64-linux-gnu", "+neon,+dotprod", "sdot"
# As the manuals define them: the bits of an operand's integers, and how the first is widened.
INSTRUCTIONS = {"vpdpbusd": (8, "zext"), "sdot": (8, "sext"), "pmadd": (16, "sext")}


def product_module(features, format):
    """Return LLVM code for `tile(x, room, panel, out)`, and the lanes of its vectors."""
    module, unit = ir.Module(), BLOCK_UNIT if format.group else CHUNK_UNIT
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 4), "tile")
    builder, (x, room, panel, out) = ir.IRBuilder(function.append_basic_block()), function.args
    for row in range(ROWS):
        for number in range(INPUTS // unit.inputs):
            start = number * ROWS * sum(unit)
            places = start + row * unit.inputs, start + ROWS * unit.inputs + row * unit.summary
            source = builder.add(x, I64(4 * (row * INPUTS + number * unit.inputs)))
            emit_rounding(builder, unit, source, *(builder.add(room, I64(p)) for p in places))
    dots, lanes = dots_for(features.split(","), 4)
    tile = IntegerProduct(dots(builder, lanes, format), ROWS, False)
    tile.emit(Prefetcher(builder, panel, I64(1)), room, panel, I64(INPUTS), out, I64(4 * PANEL))
    builder.ret_void()
    return module, lanes


def emulate(function):
    """Give a declared instruction a body of plain arithmetic."""
    bits, widening = next(v for name, v in INSTRUCTIONS.items() if name in function.name)
    builder, words = ir.IRBuilder(function.append_basic_block()), function.return_value.type
    *start, left, right = function.args
    total, count = start[0] if start else words(None), 32 // bits
    small = ir.VectorType(ir.IntType(bits), count * words.count)
    for first in range(count):
        order = words(list(range(first, small.count, count)))
        a, b = (builder.bitcast(value, small) for value in (left, right))
        a, b = (builder.shuffle_vector(value, value, order) for value in (a, b))
        term = builder.mul(getattr(builder, widening)(a, words), builder.sext(b, words))
        total = builder.add(total, term)
    builder.ret(total)


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q5_0", "Q8_0"])
@pytest.mark.parametrize(("triple", "features", "instruction"), [AVX2, AVX_VNNI, AVX512_VNNI, ARM])
def test_each_gets_its_own_instruction(triple, features, instruction, name):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    module, lanes = product_module(features, EVERY_FORMAT[name])
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features)
    code = machine.emit_assembly(llvm.parse_assembly(str(module)))
    # One for each quad of a chunk, each row and each vector of a panel.
    assert code.count(instruction) == 8 * ROWS * PANEL // lanes


@pytest.mark.parametrize("name", ["Q2_K", "Q4_K", "Q6_K", "Q5_0", "Q5_1", "Q8_0", "int4-128"])
@pytest.mark.parametrize("features", [AVX_VNNI[1], AVX512_VNNI[1], ARM[1], "+nothing"])
def test_with_that_instruction_emulated_the_product_is_right(features, name):
    format = EVERY_FORMAT[name]
    module, _ = product_module(features, format)
    for function in module.functions:
        if re.match(r"llvm\.(x86|aarch64)", function.name):
            emulate(function)
    code = llvm.parse_assembly(re.sub(r"llvm\.(x86|aarch64)", "emulated", str(module)))
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=1)
    engine = llvm.create_mcjit_compiler(code, machine)
    engine.finalize_object()
    tile = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(engine.get_function_address("tile"))

    codes, x = random_codes(format, PANEL, INPUTS), on_the_grid(ROWS, INPUTS, format, 0)
    tensors = x, torch.empty(ROWS, INPUTS), packed(codes, format).contents, torch.empty(ROWS, PANEL)
    tile(*(tensor.data_ptr() for tensor in tensors))
    expected = x.double() @ exact_values(codes, format).T
    assert (tensors[-1] - expected).norm() < 2e-6 * expected.norm()


@pytest.mark.parametrize(
    ("name", "has_dots"), [("neoverse-n1", True), ("apple-m1", True), ("cortex-a72", False)]
)
def test_an_arm_processors_dot_products_are_known_by_its_name(name, has_dots):
    assert ("+dotprod" in arm_features(name, "+fp-armv8,+neon,-sve")) == has_dots


def test_an_arm_host_with_dot_products_compiles_them(monkeypatch, tmp_path):
    if not (about := Path("/proc/cpuinfo")).exists() or "asimddp" not in about.read_text():
        pytest.skip("needs such a host: run `make test-arm`")
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))  # Cached code can't be shown.
    assert "sdot" in product.__wrapped__(EVERY_FORMAT["Q4_K"])._library.get_asm_str()
