"""What is particular to the CPU back end: processors, threads, and its compiled code's cache."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch

from kernel_checks.accuracy import check
from kernel_checks.examples import STAGES, Shape, make_example
from mtp_kernels import linear
from mtp_kernels.settings import Norm
from mtp_kernels.weight import Weight

pytest.importorskip("numba")

from mtp_kernels.cpu_ops import processor

SHAPE = Shape(hidden=130, heads=6, kv_heads=3, head_dim=22, intermediate=70, vocabulary=333)
EVERY_STAGE = """
import torch
from kernel_checks.accuracy import check
from kernel_checks.examples import STAGES, Shape, make_example
from mtp_kernels.cpu_ops.processor import LANES
for stage in STAGES:
    for tokens, dtype in [(1, torch.half), (5, torch.bfloat16), (40, torch.float32), (3, None)]:
        settings = {"dtype": torch.float32, "int8": not dtype, "options": True, "capacity": 150}
        example = make_example(stage, Shape(75, 6, 2, 10, 53, 301), 2, tokens, **settings)
        check(example.with_parameters_in(dtype or torch.half), "cpu")
check(make_example("attention", Shape(1, 4, 2, 64, 1, 1), 2, 1, capacity=150), "cpu")
from kernel_checks.random_weights import EVERY_FORMAT
for names in [("Q4_K", "Q6_K", "Q8_0"), ("Q5_1", "Q2_K", "int4-128")]:
    formats = [EVERY_FORMAT[name] for name in names]
    shape = Shape(256, 6, 2, 24, 1, 1)
    check(make_example("qkv", shape, 1, 9, dtype=torch.float32, format=formats), "cpu")
print(LANES)
"""


def python(code, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done


def example(stage, batch, tokens):
    return make_example(
        stage, SHAPE, batch, tokens, dtype=torch.float32, options=True, capacity=300
    )


@pytest.mark.parametrize("threads", [2, 3, 7], indirect=True)
@pytest.mark.parametrize("stage", STAGES)
def test_any_number_of_threads(threads, stage):
    for batch, tokens in [(1, 1), (2, 7), (1, 205)]:
        check(example(stage, batch, tokens), "cpu")


@pytest.mark.parametrize("threads", [1, 2, 5], indirect=True)
def test_attention_for_a_few_queries_of_a_wide_head(threads):
    rng = random.Random(torch.get_num_threads())
    for seed in range(60):
        kv_heads, is_tree = rng.randint(1, 2), seed % 2 == 1
        sizes = kv_heads * rng.randint(1, 4), kv_heads, rng.choice([64, 96, 128, 256])
        shape = Shape(1, *sizes, 1, 1, window=rng.choice([None, rng.randint(1, 150)]))
        settings = {"dtype": torch.float32, "capacity": rng.randint(4, 300), "seed": seed}
        rows = rng.randint(1, 3), rng.randint(1, 3)
        example = make_example("attention", shape, *rows, tree=is_tree, **settings)
        given = example.arguments
        if is_tree:
            for sequence, verified in enumerate(given["verified"].tolist()):
                for cache in example.streamed():
                    cache[sequence, :, verified + given["mask"].shape[2] :] = torch.nan
        else:
            given["positions"][-1] -= rng.randint(0, settings["capacity"])  # perhaps padding
        if seed % 5 == 0:
            example = example.with_arguments(key_cache=given["key_cache"].mT.contiguous().mT)
        check(example, "cpu")


@pytest.mark.parametrize("threads", [2], indirect=True)
def test_callers_in_several_threads(threads):
    with ThreadPoolExecutor(4) as pool:
        assert (
            len(list(pool.map(lambda stage: check(example(stage, 2, 9), "cpu"), [*STAGES] * 4))) > 4
        )


@pytest.mark.skipif(not processor.IS_X86 or processor.LANES < 8, reason="needs a host with AVX")
@pytest.mark.slow
def test_the_avx2_kernels_are_compiled_once_and_say_so(tmp_path):
    features = "+avx,+avx2,+fma,+f16c"
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": features}
    first, second = (python(EVERY_STAGE, NUMBA_CACHE_DIR=str(tmp_path), **avx2) for _ in range(2))
    assert first.stdout == second.stdout == "8\n"
    assert (first.stderr.count("is compiling"), second.stderr) == (1, "")


@pytest.mark.slow
def test_the_plainest_processor_and_nowhere_to_store_the_code():
    unwritable = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    done = python(EVERY_STAGE, NUMBA_CPU_NAME="generic", **unwritable)
    assert done.stdout == "4\n"
    assert "Set NUMBA_CACHE_DIR" in done.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_can_run_them_as_it_can_torch():
    code = """
import os, torch
from kernel_checks.accuracy import check
from kernel_checks.examples import SHAPES, make_example
example = make_example("down", SHAPES["smollm2-135m"], dtype=torch.float32)
torch.set_num_threads(2)
check(example, "cpu")
if os.fork() == 0:
    torch.set_num_threads(1)
    check(example, "cpu")
    os._exit(7)
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert python(code).stdout == "7\n"


def test_a_broken_numba_gives_one_warning_and_torchs_path():
    code = """
import sys, torch, mtp_kernels
sys.modules["numba"] = None
for _ in range(2):
    print(mtp_kernels.norm_linear(torch.ones(3), None, torch.ones(1, 3), 0.0)[1].item())
"""
    done = python(code, PYTHONWARNINGS="always")
    assert (done.stdout, done.stderr.count("failed to build")) == ("3.0\n3.0\n", 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_weight_is_widened_exactly(dtype):
    from mtp_kernels import norm_linear

    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    weight = torch.nn.functional.pad(values[:, None], (0, 31))
    product = norm_linear(torch.eye(1, 32), None, weight, 0.0, backend="cpu")[1][0]
    torch.testing.assert_close(product, values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("size", [7, 32, 75, 576])
@pytest.mark.parametrize("rows", [1, 5, 13, 205])
def test_inputs_are_rounded_only_when_allowed_and_for_bf16_weights(rows, size):
    generator = torch.Generator().manual_seed(rows + size)
    x, weight = (torch.randn(count, size, generator=generator) for count in (rows, 37))
    x = (x.view(torch.int32) | 1).view(torch.float32)  # No ties, which torch breaks differently.
    for dtype, takes_bf16 in product([torch.bfloat16, torch.float16], [False, True]):
        rounds = takes_bf16 and dtype == torch.bfloat16 and processor.MULTIPLIES_BF16
        expected = (x.bfloat16() if rounds else x).double() @ weight.to(dtype).double().T
        _, ours = linear.run("cpu", x, Norm(), Weight(weight.to(dtype), takes_bf16=takes_bf16))
        torch.testing.assert_close(ours.double(), expected, rtol=0, atol=1e-4)


def test_numba_stays_out_of_a_process_whose_vllm_engine_would_fail_on_it():
    code = """
import os, sys, types, torch
from mtp_kernels.backend import resolve_backend
os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
sys.modules["vllm"] = types.ModuleType("vllm")
print(resolve_backend("auto", torch.ones(1)), "llvmlite" in sys.modules)
"""
    assert python(code).stdout == "torch False\n"
