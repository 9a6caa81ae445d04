"""The Triton kernels on quantised weights: their numbers, memory accesses and launches."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from kernel_checks.accuracy import assert_accurate, check
from kernel_checks.examples import BASE_STAGES, SHAPES, STAGES, Example, Shape, make_example
from kernel_checks.random_weights import EVERY_FORMAT, exact_values, packed, random_codes
from mtp_kernels.compact import stored
from mtp_kernels.formats import FORMATS, Format
from mtp_kernels.quantized import QuantizedTensor

pytest.importorskip("triton")

from mtp_kernels.triton_ops.embedding import lookup

Q4_0, Q8_0, Q4_K, Q6_K = (FORMATS[name] for name in ("Q4_0", "Q8_0", "Q4_K", "Q6_K"))
# Blocks that are no power of two or wider than a tile, and groups that GGUF doesn't have.
UNUSUAL = {
    "int3-96": Format(3, zero=4, block=96, has_minimum=True),
    "int5-768": Format(5, block=768, scale_dtype=torch.bfloat16),
    "int6-groups": Format(6, 32, 256, True, 16, 6, 7, torch.float32),
    "int2-groups": Format(2, 0, 256, True, 32, 4, 3),
}
every_format = pytest.mark.parametrize(
    "format", [pytest.param(f, id=name) for name, f in (EVERY_FORMAT | UNUSUAL).items()]
)
SLOW = pytest.mark.slow
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
PROJECTIONS = [stage for stage in STAGES if stage not in ("attention", "down", "argmax")]
# No matrix is whole panels, and the halves of "concat" meet inside a block of 64.
ODD = Shape(hidden=96, heads=2, kv_heads=1, head_dim=10, intermediate=21, vocabulary=37)
# The inputs take more than one step of every loop, and end inside the last.
LONG = Shape(hidden=768, heads=2, kv_heads=1, head_dim=12, intermediate=21, vocabulary=21)


@pytest.fixture(autouse=True)
def _no_conversion_by_torch(monkeypatch):
    """Any operation that doesn't know quantised weights gives the right result, from a copy."""
    rows = QuantizedTensor._rows

    def guarded(self, *arguments):
        assert not running, "torch converted the weight"
        return rows(self, *arguments)

    def run(example, backend):
        running.append(example)
        try:
            return stock_run(example, backend)
        finally:
            running.pop()

    running, stock_run = [], Example.run
    monkeypatch.setattr(QuantizedTensor, "_rows", guarded)
    monkeypatch.setattr(Example, "run", run)


@every_format
@pytest.mark.parametrize("rows", [1, 3])
def test_every_format_is_accurate_and_read_once(format, rows, launches):
    example = make_example("logits", LONG, rows, dtype=torch.float32, format=format)
    check(example, "triton")
    contents, (launch,) = example.arguments["weight"].contents, launches
    # A block that is no power of two has its scales read once for each power that divides it.
    most = 1.3 if format.block == 96 else 1.05
    assert 1 <= launch.bytes_read_from(contents) / contents.nbytes <= most


@pytest.mark.parametrize("stage", PROJECTIONS)
@pytest.mark.parametrize(
    ("rows", "dtype"),
    [(1, torch.bfloat16), (5, torch.float16), pytest.param(129, torch.float16, marks=SLOW)],
    ids=str,
)
def test_every_operation_with_every_option(stage, rows, dtype, triton_device):
    format = EVERY_FORMAT["int4-64-offset"] if stage == "concat" else FORMATS["Q5_1"]
    shape = replace(ODD, heads=16) if stage == "output" else ODD  # whose inputs are the heads
    settings = {"dtype": dtype, "device": triton_device, "options": True, "capacity": 8}
    check(make_example(stage, shape, 1, rows, format=format, **settings), "triton")


@pytest.mark.parametrize("rows", [1, 16, 32, 40, 129])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_tile(rows, dtype, triton_device):
    example = make_example("gate", LONG, rows, dtype=dtype, device=triton_device, format=Q4_K)
    check(example, "triton")


@pytest.mark.parametrize(
    ("stage", "formats", "rows"),
    [
        ("qkv", (Q4_K, Q4_0, Q6_K), 1),
        ("qkv", (None, Q8_0, None), 32),
        pytest.param("qkv", (Q4_0, None, Q6_K), 129, marks=SLOW),
        ("swiglu", (None, Q4_K), 1),
        ("swiglu", (Q6_K, Q8_0), 4),
    ],
)
def test_the_matrices_of_one_call_may_differ(stage, formats, rows, launches):
    shape = replace(LONG, head_norms=True)
    example = make_example(stage, shape, 1, rows, options=True, format=formats, capacity=8)
    check(example, "triton")
    if rows <= 32:
        for weight in map(stored, example.streamed()):
            assert sum(launch.bytes_read_from(weight) for launch in launches) == weight.nbytes


@pytest.mark.parametrize("head_norms", [False, True])
def test_a_base_layer_is_eight_launches_and_writes_no_weights(head_norms, launches):
    shape = Shape(256, 2, 1, 16, 64, 1, head_norms=head_norms)
    for stage in BASE_STAGES[:-1]:
        make_example(stage, shape, 1, 2, format=Q4_0, tree=True, capacity=200).run("triton")
    assert len(launches) == 8
    assert max(launch.bytes_written for launch in launches) <= 2 * 256 * 4


def test_a_long_prompt_reads_the_weight_once(launches):
    example = make_example("gate", LONG, 129, format=Q6_K)
    example.run("triton")
    contents = example.arguments["weight"].contents
    assert sum(launch.bytes_read_from(contents) for launch in launches) == contents.nbytes


@pytest.mark.parametrize("rows", [1, 3])
def test_outliers_whose_product_with_the_gain_overflows_fp16(rows, triton_device):
    settings = {"dtype": torch.float16, "device": triton_device, "format": Q4_0}
    example = make_example("logits", LONG, rows, **settings)
    example.arguments["x"][..., 3], example.arguments["x"][..., 700] = 1e4, -6e4
    example.arguments["gain"].mul_(8)
    check(example, "triton")


@every_format
def test_a_lookup_has_the_bits_of_the_matrix(format, triton_device):
    codes = random_codes(format, 37, 768)
    weight = packed(codes, format).to(triton_device)
    ids = torch.tensor([[36, 0, 17], [17, 5, 31]], device=triton_device)
    result = lookup(weight, ids)
    assert torch.equal(result, weight.dequantize()[ids])
    exact = exact_values(codes, format)[ids.cpu()]
    torch.testing.assert_close(result.cpu().double(), exact, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_lookup_clamps_ids_of_any_shape_in_one_launch(dtype, launches):
    weight = packed(random_codes(Q4_0, 37, 96), Q4_0, dtype)
    ids = torch.tensor([-1, 37, 2**40, -(2**40), *range(36)])
    for some in (ids, ids[::3], ids[1], ids[4:].int().view(2, 3, 6), ids[:0].view(2, 0)):
        launches.clear()
        assert torch.equal(lookup(weight, some), weight.dequantize()[some.clamp(0, 36)])
        assert len(launches) == min(some.numel(), 1)
    with pytest.raises(ValueError, match="ids must be int64 or int32"):
        lookup(weight, ids.float())


def test_offsets_beyond_32_bits(launches):
    """The pages before the last panel are never touched, so they take no memory."""
    last = packed(random_codes(Q8_0, 16, 64), Q8_0)
    count = 2**33 // last.contents.nbytes + 2
    try:
        panels = last.contents.new_empty(count, *last.contents.shape[1:])
    except RuntimeError:
        pytest.skip("cannot reserve that much address space")
    panels[-1:] = last.contents
    weight = QuantizedTensor(panels, Q8_0, 16 * count, torch.float32)
    assert torch.equal(lookup(weight, torch.arange(len(weight) - 16, len(weight))), last[:])


def test_every_operation_compiles_into_one_graph(triton_device):
    settings = {"dtype": torch.float32, "device": triton_device, "options": True, "capacity": 8}
    shape, formats = Shape(32, 2, 1, 16, 32, 40), (Q4_0, None, Q8_0)
    examples = [
        make_example(stage, shape, 1, 2, format=formats, **settings) for stage in PROJECTIONS
    ]
    embeddings, ids = examples[-1].arguments["weight"], torch.arange(3, device=triton_device)
    calls = [(operation_of(example), example.backend_arguments()) for example in examples]
    names = set()

    def note(graph, _inputs):
        names.update(str(node.target) for node in graph.graph.nodes)
        names.update(str(node.args[0]) for node in graph.graph.nodes if node.args)
        return make_boxed_func(graph)

    @torch.compile(fullgraph=True, backend=aot_autograd(fw_compiler=note))
    def step():
        return lookup(embeddings, ids), [operation(**given) for operation, given in calls]

    rows, results = step()
    assert sum(name.endswith("_quantized.default") for name in names) == len(examples) + 1
    assert torch.equal(rows, embeddings[:3])
    for example, result in zip(examples, results, strict=True):
        assert_accurate(example, result)


def operation_of(example):
    return import_module(f"mtp_kernels.triton_ops.{STAGES[example.stage][1]}").operation


@pytest.mark.parametrize("format", [Q4_0, Q4_K], ids=str)
def test_only_the_cpu_kernels_may_round_inputs_and_only_to_int8(format):
    shape = replace(LONG, intermediate=512)
    example = make_example("down", shape, 2, dtype=torch.float32, format=format)

    def rounded_to(largest):
        blocks = example.arguments["x"].unflatten(-1, (-1, format.block))
        scale = blocks.abs().amax(-1, keepdim=True) / largest
        x = ((blocks / scale).round() * scale).flatten(-2)
        return example.arguments["residual"] + x @ example.arguments["weight"][:].T

    assert_accurate(example, rounded_to(127), backend="cpu")
    for largest, backend in ((63, "cpu"), (127, "triton")):
        with pytest.raises(AssertionError, match="the error is"):
            assert_accurate(example, rounded_to(largest), backend=backend)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", PROJECTIONS)
@pytest.mark.parametrize("rows", [1, 4, 200])
def test_a_cuda_graph_replays_at_a_real_shape(stage, rows):
    settings = {"device": "cuda", "format": (Q4_K, Q4_K, Q6_K)}
    example = make_example(stage, SHAPES["ernie-21b"], 1, rows, **settings)
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        example.run("triton")  # compiling cannot be captured
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = example.run("triton")
    example.activations().neg_()
    graph.replay()
    assert_accurate(example, result)
