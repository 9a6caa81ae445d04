"""The Triton kernels of what only a block runs: experts, the gated delta rule and their gates."""

from dataclasses import replace

import pytest
import torch

from kernel_checks.accuracy import assert_accurate
from kernel_checks.examples import HYBRID_SHAPES, Shape, make_example
from kernel_checks.layers import LAYER_STAGES, check_call, make_call
from kernel_checks.random_weights import EVERY_FORMAT
from mtp.block.weights import tensors_of
from mtp_kernels.compact import HalfTensor, stored
from mtp_kernels.experts import Choice
from mtp_kernels.formats import FORMATS
from tests.kernels.test_memory import DeviceWork, spread

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
ODD = Shape(70, 2, 1, 12, 300, 1, wide_gains=True, experts=(9, 3, 21), delta=(2, 2, 5, 11))
BLOCKS = replace(ODD, hidden=256, experts=(2, 1, 32))
Q4_K, Q8_0 = FORMATS["Q4_K"], FORMATS["Q8_0"]


@pytest.mark.parametrize(
    ("stage", "shape", "tokens", "settings"),
    [
        ("route", ODD, 1, {"dtype": FP32, "int8": True}),
        ("route", ODD, 5, {"options": True}),
        ("route", replace(ODD, experts=(512, 10, 1)), 17, {"dtype": FP32, "options": True}),
        ("experts", ODD, 1, {"dtype": FP16, "options": True}),
        ("experts", ODD, 5, {"int8": True}),
        ("experts", replace(ODD, experts=(2, 2, 21)), 70, {"options": True}),
        ("experts", replace(ODD, experts=(3, 2, 21)), 20, {"dtype": FP32}),
        ("experts", BLOCKS, 1, {"format": (Q4_K, None, Q8_0)}),
        ("experts", BLOCKS, 3, {"format": (Q4_K, Q8_0), "options": True}),
        ("project", ODD, 1, {"int8": True, "options": True}),
        ("project", BLOCKS, 3, {"format": (Q4_K, Q8_0, None)}),
        ("project", ODD, 33, {"dtype": FP32, "options": True}),
        ("delta", ODD, 1, {"tree": True}),
        ("delta", ODD, 11, {"dtype": FP32, "options": True}),
        ("delta", replace(ODD, delta=(1, 1, 128, 24)), 7, {"dtype": FP32, "tree": True}),
    ],
)
def test_numbers(stage, shape, tokens, settings, triton_device):
    check_call(make_call(stage, shape, 1, tokens, device=triton_device, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_experts_in_every_format(name, triton_device):
    formats, tokens = (EVERY_FORMAT[name], None), (1, 3, 17)[list(EVERY_FORMAT).index(name) % 3]
    settings = {"format": formats, "options": True, "device": triton_device}
    check_call(make_call("experts", BLOCKS, 1, tokens, **settings))


def test_sorting_in_several_steps(triton_device, monkeypatch):
    monkeypatch.setattr("mtp_kernels.triton_ops.experts._BLOCK_PAIRS", 16)
    monkeypatch.setattr("mtp_kernels.triton_ops.experts._BLOCK_TILES", 1)
    call = make_call("experts", replace(ODD, experts=(5, 2, 8)), 2, 10, device=triton_device)
    call.arguments[-1].experts[..., 0] = 3
    call.arguments[-1].experts[..., 1] %= 2
    check_call(call)


def test_the_first_of_equal_experts_wins_and_a_sum_has_its_floor(triton_device):
    call = make_call("route", ODD, 1, 2, dtype=FP32, device=triton_device, options=True)
    x, norm, router = call.arguments
    for changes in ({"least_sum": 7.0}, {"least_sum": None, "groups": 1, "top_groups": 1}):
        check_call(
            call._replace(arguments=(0 * x, norm, router._replace(correction=None, **changes)))
        )


@pytest.mark.parametrize("options", [False, True])
def test_a_row_of_nan_chooses_real_experts(options, triton_device):
    call = make_call("route", ODD, 1, 2, device=triton_device, options=options)
    call.arguments[0][0, 0, 3] = torch.nan
    experts, weights = call.launch()
    assert len(set(experts[0, 0].tolist()) & set(range(9))) == 3
    assert weights.isnan().all(-1).tolist() == [[True, False]]


@pytest.mark.parametrize("tokens", [1, 3])
def test_a_wrong_choice_or_nan_stays_in_its_row(tokens, triton_device):
    call = make_call("experts", replace(ODD, experts=(2, 2, 8)), 1, tokens, device=triton_device)
    expected = call.launch()
    call.arguments[1][0, 0] = torch.nan
    call.arguments[-1].experts[0, 0] = torch.tensor([-1, 2**40])
    assert torch.equal(call.launch()[:, 1:], expected[:, 1:])


@pytest.mark.parametrize(("tokens", "count"), [(1, 3), (16, 4)])
def test_a_chosen_expert_is_read_once_on_a_fixed_grid(tokens, count, launches):
    call = make_call("experts", replace(ODD, experts=(5, 2, 8)), 1, tokens, dtype=FP16)
    *given, experts, choice = call.arguments
    # Stored in other 16 bits than the activations', which must not cost a copy.
    halves = (
        s._replace(weight=s.weight._replace(data=HalfTensor(s.weight.data, BF16))) for s in experts
    )
    given, experts = (given[0].to(BF16), given[1].to(BF16), given[2]), experts._make(halves)
    for chosen in (choice.experts, torch.tensor([4, 1]).expand(1, tokens, 2)):
        call._replace(arguments=(*given, experts, Choice(chosen, choice.weights))).launch()
        for matrix in (stored(stack.weight.data) for stack in experts):
            read = sum(launch.bytes_read_from(matrix) for launch in launches[-count:])
            assert read == matrix.nbytes // 5 * len(chosen.unique())
    assert [launch.grid for launch in launches[:count]] == [n.grid for n in launches[count:]]


@pytest.mark.parametrize("tree", [False, True])
def test_ragged_rows_at_a_texts_start_read_only_what_the_log_must_hold(tree, triton_device):
    shape = replace(ODD, delta=(1, 2, 4, 3))
    call = make_call("delta", shape, 3, 5, dtype=FP32, device=triton_device, tree=tree, seed=1)
    (features, _, cache), metadata = call.arguments, call.metadata
    # An empty row, one that starts with two tokens of text, and a short one whose log wraps.
    metadata.slots.copy_(torch.tensor([[-1] * 5, [0, 1, 2, 3, 4], [33, 34, 35, -1, -1]]))
    metadata.spans.copy_(torch.tensor([[3, 9], [0, 1], [30, 30]]))
    if tree:
        metadata.verified.copy_(torch.tensor([0, 2, 33]))
        metadata.mask[1] = metadata.mask[1].roll(2, 0)
    needed = torch.arange(26, 33) % cache.log.shape[1]
    kept = cache.log[2, needed]
    cache.log.fill_(torch.nan)[2, needed] = kept
    features[metadata.slots < 0] = torch.nan
    check_call(call)


def test_a_tree_stores_no_drafts_state(launches):
    call = make_call("delta", replace(ODD, delta=(1, 1, 64, 32)), 1, 6, tree=True)
    call.launch()
    assert sum(launch.bytes_written for launch in launches) < 3 * call.arguments[2].states.nbytes


@pytest.mark.parametrize("stage", LAYER_STAGES)
@pytest.mark.parametrize("tokens", [0, 1, 8])
def test_no_copy_and_no_synchronisation(stage, tokens, launches, monkeypatch):
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)
    call = make_call(stage, ODD, 2, tokens, dtype=FP16, options=True, tree=True)
    with DeviceWork() as work:
        call.launch()
    assert work.names == []


def test_offsets_beyond_32_bits(launches):
    call = make_call("experts", replace(ODD, experts=(3, 3, 4)), 3, dtype=FP16)
    stream, x, norm, experts, choice = call.arguments
    up = experts.up._replace(
        weight=experts.up.weight._replace(data=spread(experts.up.weight.data, 0))
    )
    arguments = spread(stream, 0), spread(x, 0), norm, experts._replace(up=up), choice
    assert torch.equal(call._replace(arguments=arguments).launch(), call.launch())

    call = make_call("delta", replace(ODD, delta=(1, 1, 4, 4)), 3, dtype=FP16)
    features, rule, cache = call.arguments
    arguments = spread(features, 0), rule, cache._make(spread(part, 0) for part in cache)
    assert torch.equal(call._replace(arguments=arguments).launch(), call.launch())


@pytest.mark.parametrize("stage", ["qkv", "attention", "gate"])
@pytest.mark.parametrize(
    ("tokens", "head_dim", "dtype"), [(1, 256, BF16), (3, 12, FP16), (33, 12, FP32)]
)
def test_gates(stage, tokens, head_dim, dtype, triton_device):
    shape = replace(ODD, head_dim=head_dim, rotary_dim=4, head_norms=tokens != 3, is_gated=True)
    shape = replace(shape, hidden=16, heads=1) if head_dim == 256 else shape
    settings = {"dtype": dtype, "device": triton_device, "options": True, "tree": True}
    example = make_example(stage, shape, 1, tokens, capacity=130 if tokens == 3 else 9, **settings)
    example = example.with_arguments(scale=0.11) if stage == "attention" else example
    assert_accurate(example, example.launch())


@pytest.mark.gpu
@pytest.mark.parametrize("stage", LAYER_STAGES)
@pytest.mark.parametrize(("tokens", "tree"), [(1, False), (8, True), (600, False)])
def test_a_cuda_graph_replays_at_a_real_shape(stage, tokens, tree):
    shape = replace(HYBRID_SHAPES["qwen3-next"], experts=(64, 10, 512))  # All would take 19 GB.
    settings = {"device": "cuda", "tree": tree}
    call, fresh = (make_call(stage, shape, 1, tokens, seed=seed, **settings) for seed in (0, 1))
    call.launch()  # compiling cannot be captured
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call.launch()
    for old, new in zip(tensors_of(call), tensors_of(fresh), strict=True):
        old.copy_(new)
    graph.replay()
    torch.testing.assert_close(result, fresh.launch(), rtol=0, atol=0)
    if stage != "route":  # Among so many scores, some are equal but for rounding.
        check_call(fresh)
