"""The real launches, compiled for GPUs that need not be here."""

import random
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from kernel_checks.compile_report import Case, compiler, faults
from kernel_checks.compile_without_gpu import TARGETS
from kernel_checks.examples import BASE_SHAPES, GATED_SHAPES, HYBRID_SHAPES, SHAPES, STAGES, Shape
from mtp_kernels.formats import FORMATS
from mtp_kernels.triton_ops.tiles import Tiles

ERNIE = SHAPES["ernie-21b"]
QWEN = GATED_SHAPES["qwen3.5-0.8b"]
# "output" shares the kernel of "down", and "gate" is compiled at a shape that has it.
KERNELS = [stage for stage in STAGES if stage not in ("output", "gate")]
STREAMING = {
    "concat_linear_kernel",
    "qkv_rope_kernel",
    "qkv_product_kernel",
    "mixed_product_kernel",
    "expert_product_kernel",
    "gate_kernel",
    "norm_linear_kernel",
    "attention_kernel",
    "linear_residual_kernel",
    "swiglu_kernel",
    "tile_best_kernel",
}


@pytest.fixture(scope="module")
def compile_cases():
    with compiler() as function:
        yield function


def check(compile_cases, cases):
    for case, reports in zip(cases, compile_cases(cases), strict=True):
        assert reports, case
        for report in reports:
            assert not faults(case.target, report), (case, report)
            only_finishes = (report.kernel == "qkv_rope_kernel" and case.shape.head_norms) or (
                report.kernel in ("qkv_rope_kernel", "swiglu_kernel") and case.format is not None
            )
            if report.kernel in STREAMING and case.rows <= 32 and not only_finishes:
                assert report.stream_load_bits == 128, (case, report)
                if case.rows > 1 and case.dtype != torch.float32:
                    assert report.tensor_core, (case, report)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_on_every_target(target, compile_cases):
    cases = [Case(target, stage, ERNIE, rows) for stage in KERNELS for rows in (1, 8)]
    cases += [Case(target, stage, QWEN, rows) for stage in ("qkv", "gate") for rows in (1, 6)]
    check(
        compile_cases, cases + [Case(target, stage, ERNIE, 512) for stage in ("concat", "swiglu")]
    )


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_verify_passes_and_prompts_of_real_bases(target, compile_cases):
    mistral, mimo, qwen3 = (BASE_SHAPES[name] for name in ("mistral-7b", "mimo-7b", "qwen3-8b"))
    passes = [
        ("qkv", mimo, 1),
        ("qkv", qwen3, 16),
        ("attention", mistral, 16),
        ("swiglu", mimo, 16),
    ]
    prompts = [("qkv", qwen3, 2048), ("attention", mistral, 2048)]
    cases = [Case(target, *sizes, tree=True) for sizes in passes]
    check(compile_cases, cases + [Case(target, *sizes) for sizes in prompts])


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_quantised_weights_on_every_target(target, compile_cases):
    """Each target takes the formats in another order, so together they cover more."""
    common = [FORMATS[name] for name in ("Q4_K", "Q6_K", "Q8_0", "Q4_0", "Q5_K")]
    first = list(TARGETS).index(target)
    a, b, c, d, e = common[first:] + common[:first]
    qwen3 = BASE_SHAPES["qwen3-8b"]
    cases = [
        Case(target, "down", qwen3, 1, format=a),
        Case(target, "output", qwen3, 32, torch.float16, format=b),
        Case(target, "swiglu", qwen3, 8, format=(c, None)),
        Case(target, "logits", replace(qwen3, vocabulary=50257), 1, format=d),
        Case(target, "logits", qwen3, 2048, format=e),
    ]
    check(compile_cases, cases)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_experts_and_gated_delta_layers_on_every_target(target, compile_cases):
    """Each target takes another of the less common cases."""
    dense, sparse = HYBRID_SHAPES["qwen3.5-4b"], HYBRID_SHAPES["qwen3-next"]
    mix = tuple(FORMATS[name] for name in ("Q4_K", "Q4_K", "Q6_K"))
    common = [
        Case(target, "route", ERNIE, 1, options=True),
        Case(target, "experts", ERNIE, 1, options=True),
        Case(target, "experts", sparse, 8),
        Case(target, "experts", ERNIE, 2048, options=True),
        Case(target, "delta", dense, 8, tree=True),
        Case(target, "attention", dense, 8, tree=True),
    ]
    others = {
        "sm80": [("experts", ERNIE, 1, mix), ("gate", sparse, 8, None)],
        "sm89": [("experts", ERNIE, 2048, mix), ("route", sparse, 512, None)],
        "sm90": [("delta", dense, 2048, None), ("project", dense, 8, None)],
        "sm100": [("experts", ERNIE, 8, mix), ("qkv", dense, 8, None)],
        "gfx942": [("experts", ERNIE, 2048, mix), ("project", dense, 1, None)],
    }[target]
    check(compile_cases, common + [Case(target, *sizes, format=own) for *sizes, own in others])


def test_the_size_of_a_tree_causes_no_compilation(compile_cases):
    """Each size also shifts the positions, the slots and `verified` within their one tensor."""
    mistral = BASE_SHAPES["mistral-7b"]
    sizes = [("qkv", mistral, rows) for rows in (2, 3, 8, 15)]
    sizes += [("attention", mistral, rows) for rows in (1, 2, 7, 16)]
    compiled = compile_cases([Case("sm90", *size, tree=True) for size in sizes])
    assert len({reports[0].binary for reports in compiled}) == 2


@pytest.mark.slow
def test_other_dtypes_shapes_and_options(compile_cases):
    smol, large = SHAPES["smollm2-135m"], SHAPES["ernie-300b"]
    widest_heads = Shape(2048, 8, 4, 256, 1, 1)
    check(
        compile_cases,
        [
            Case("sm90", "concat", smol, 1, torch.float32, options=True),
            Case("sm90", "argmax", large, 1, int8=True, options=True),
            Case("sm90", "qkv", large, 4, torch.float16, int8=True, options=True),
            Case("sm90", "attention", ERNIE, 512),
            Case("sm90", "attention", BASE_SHAPES["qwen2-7b"], 512, torch.float16, tree=True),
            Case("sm90", "qkv", ERNIE, 512, options=True),
            Case("sm90", "argmax", ERNIE, 512),
            Case("sm89", "concat", ERNIE, 32, torch.float16),
            Case("sm89", "attention", widest_heads, 1, torch.float32),
            Case("sm89", "swiglu", ERNIE, 1, torch.float32, format=(None, FORMATS["Q8_0"])),
            Case("gfx942", "down", smol, 16, torch.float32, options=True),
            Case("gfx942", "attention", widest_heads, 1),
        ],
    )


@pytest.mark.slow
@pytest.mark.parametrize("stage", KERNELS)
def test_random_shapes(stage, compile_cases):
    rng, cases = random.Random(stage), []
    for _ in range(3):
        kv_heads = rng.randint(1, 8)
        shape = Shape(
            hidden=16 * rng.randint(32, 512),
            heads=kv_heads * rng.randint(1, 8),
            kv_heads=kv_heads,
            head_dim=16 * rng.randint(4, 8),
            intermediate=16 * rng.randint(64, 2048),
            vocabulary=rng.randint(1000, 260000),
        )
        rows, dtype = rng.choice([1, rng.randint(2, 32)]), rng.choice([torch.half, torch.bfloat16])
        cases.append(Case(rng.choice(list(TARGETS)), stage, shape, rows, dtype, rng.random() < 0.3))
    check(compile_cases, cases)


def test_faults_are_seen(compile_cases):
    unaligned = Case("sm90", "down", Shape(64, 1, 1, 2, 1001, 1), 1, tiles=Tiles(1, 4, 128, 4, 1))
    oversized = Case("sm89", "down", ERNIE, 16, tiles=Tiles(16, 16, 256, 4, 9))
    (narrow,), (large,) = compile_cases([unaligned, oversized])
    assert faults("sm90", narrow) == ["narrow loads"]
    assert faults("sm89", large) == ["too much shared memory"]
