"""Every operation, on every back end, against fp64."""

import random
from dataclasses import replace

import pytest
import torch

from kernel_checks.accuracy import check
from kernel_checks.examples import SHAPES, STAGES, Shape, make_example

ODD = Shape(hidden=75, heads=6, kv_heads=2, head_dim=10, intermediate=53, vocabulary=301)
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
PROJECTIONS = [stage for stage in STAGES if stage not in ("attention", "down")]
every_stage = pytest.mark.parametrize("stage", [*PROJECTIONS, "attention"])
every_projection = pytest.mark.parametrize("stage", PROJECTIONS)
every_regime = pytest.mark.parametrize("rows", [1, 3, 33])


@every_stage
@every_regime
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_odd_sizes(stage, rows, dtype, backend, device):
    check(make_example(stage, ODD, 1, rows, dtype=dtype, device=device, capacity=150), backend)


@every_projection
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (2, 2), (5, 7), (1, 129)])
def test_int8_weights_with_every_option(stage, batch, tokens, backend, device):
    settings = {"dtype": torch.float16, "device": device, "int8": True, "options": True}
    check(make_example(stage, ODD, batch, tokens, **settings), backend)


@every_stage
@pytest.mark.parametrize("seed", range(6))
def test_random_shapes(stage, seed, backend, device):
    rng = random.Random(f"{stage} {seed}")
    kv_heads = rng.randint(1, 3)
    shape = Shape(
        hidden=rng.randint(1, 200),
        heads=kv_heads * rng.randint(1, 5),
        kv_heads=kv_heads,
        head_dim=2 * rng.randint(1, 20),
        intermediate=rng.randint(1, 150),
        vocabulary=rng.randint(1, 400),
    )
    example = make_example(
        stage,
        shape,
        *[(1, 1), (rng.randint(1, 4), rng.randint(2, 4)), (2, rng.randint(9, 20))][seed % 3],
        dtype=rng.choice(DTYPES),
        device=device,
        int8=rng.random() < 0.3,
        options=rng.random() < 0.5,
        capacity=rng.randint(1, 400),
        seed=seed,
    )
    check(example, backend)


@pytest.mark.parametrize("rows", [1, 3, 20, 33])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_inputs_that_take_many_steps(rows, dtype, backend, device):
    shape = Shape(4133, 1, 1, 2, 1, vocabulary=37)
    check(make_example("argmax", shape, rows, dtype=dtype, device=device), backend)


@pytest.mark.parametrize("stage", ["qkv", "attention"])
@pytest.mark.parametrize("head_dim", [2, 96, 256])
def test_head_sizes(stage, head_dim, backend, device):
    shape = Shape(32, 2, 1, head_dim, 1, 1)
    check(make_example(stage, shape, 1, 2, device=device, options=True, capacity=140), backend)


@every_stage
@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (2, 0)])
def test_no_rows(stage, batch, tokens, backend, device):
    check(make_example(stage, ODD, batch, tokens, dtype=torch.float32, device=device), backend)


@pytest.mark.parametrize("stage", ["concat", "output", "swiglu", "argmax", "logits"])
@pytest.mark.parametrize("leading", [(), (1,), (1, 1, 1)])
def test_any_number_of_leading_axes(stage, leading, backend, device):
    example = make_example(stage, ODD, device=device, options=True)
    names = {"x", "embeds", "hidden", "residual", "values", "positions"} & example.arguments.keys()
    inputs = {name: example.arguments[name][0, 0] for name in names}
    shaped = {name: t.view(leading + t.shape) for name, t in inputs.items()}
    check(example.with_arguments(**shaped), backend)


def with_gaps(tensor, layout):
    """Return an equal view whose storage holds poison between its elements."""
    poison = float("nan") if tensor.is_floating_point() else 99
    if layout == "transposed":
        axes = list(reversed(range(tensor.ndim)))
        return tensor.permute(axes).contiguous().permute(axes)
    if layout == "every other":
        return tensor.new_full((*tensor.shape, 2), poison)[..., 1].copy_(tensor)
    padded = tensor.new_full([size + 2 for size in tensor.shape], poison)
    return padded[(slice(1, -1),) * tensor.ndim].copy_(tensor)


@every_stage
@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (3, 1), (2, 17)])
@pytest.mark.parametrize("layout", ["padded", "every other", "transposed"])
def test_strided_inputs(stage, batch, tokens, layout, backend, device):
    int8 = batch == 3
    # Some of the cases are a base's layer on a tree.
    tree = (layout == "every other") != int8
    shape = replace(ODD, separate=True, head_norms=True, window=30) if tree else ODD
    settings = {"device": device, "int8": int8, "options": True, "tree": tree, "capacity": 40}
    example = make_example(stage, shape, batch, tokens, **settings)
    tensors = {name: t for name, t in example.arguments.items() if torch.is_tensor(t)}
    strided = {name: with_gaps(t, layout) for name, t in tensors.items()}
    check(example.with_arguments(**strided), backend)


@pytest.mark.parametrize("stage", ["concat", "qkv", "swiglu", "argmax"])
@every_regime
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_outliers_whose_product_with_the_gain_overflows_fp16(stage, rows, dtype, backend, device):
    hidden = 270  # the outliers come in different steps of the tensor-core loop
    example = make_example(stage, Shape(hidden, 2, 1, 16, 40, 50), rows, dtype=dtype, device=device)
    x, gain = ("hidden", "hidden_gain") if stage == "concat" else ("x", "gain")
    example.arguments[x][..., 3] = 1e4
    example.arguments[x][..., 260] = -6e4
    example.arguments[gain].mul_(8)
    check(example, backend)


@every_regime
def test_large_activations_with_int8_weights_stay_finite_in_fp16(rows, backend, device):
    example = make_example("down", ODD, rows, dtype=torch.float16, device=device, int8=True)
    example.arguments["x"][..., 3] = 1e4
    check(example, backend)


@every_regime
def test_small_and_zero_activations(rows, backend, device):
    example = make_example("concat", ODD, rows, dtype=torch.float16, device=device)
    example.arguments["embeds"].mul_(1e-2)
    example.arguments["hidden"][0] = 0
    check(example, backend)


@pytest.mark.parametrize("stage", ["qkv", "attention"])
@pytest.mark.parametrize(
    "positions",
    [
        [[-1]],
        [[300]],
        [[0]],
        [[-1, 0, 1], [-1, -7, -1], [298, 299, 300], [5, -1, 2**40], [-(2**40), 140, 3]],
        [[-1] * 4 + list(range(16)), list(range(290, 310))],
    ],
)
@pytest.mark.parametrize("in_graph", [False, True])
def test_padding_and_overrun(stage, positions, in_graph, backend, device, monkeypatch):
    if in_graph:
        if backend != "torch":
            pytest.skip("only the torch path has a second form")
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    positions = torch.tensor(positions, device=device)
    example = make_example(stage, ODD, *positions.shape, device=device, capacity=300)
    for sequence, last in enumerate(positions.amax(1).tolist()):
        for name in ("key_cache", "value_cache"):
            example.arguments[name][sequence, :, max(last + 1, 0) :] = float("nan")
    check(example.with_arguments(positions=positions), backend)


def test_attention_with_scores_far_apart(backend, device):
    example = make_example("attention", ODD, 1, 2, dtype=torch.float16, device=device)
    example.arguments["q"].mul_(60)
    check(example, backend)


@every_regime
def test_argmax_without_a_norm(rows, backend, device):
    example = make_example("argmax", ODD, rows, device=device).with_arguments(gain=None)
    check(example, backend)
    assert torch.equal(example.run(backend)[0], example.arguments["x"])


@every_regime
def test_argmax_of_negative_logits_ignores_the_tile_padding(rows, backend, device):
    example = make_example("argmax", ODD, rows, device=device)
    example.arguments["x"].abs_()
    example.arguments["weight"].abs_().neg_()
    check(example, backend)


@every_regime
def test_a_tie_goes_to_the_lowest_row(rows, backend, device):
    example = make_example("argmax", ODD, rows, device=device)
    weight = example.arguments["weight"]
    example.arguments["x"].fill_(1)
    weight[[70, 71, 130, 300]] = 1
    ids = torch.arange(len(weight), device=device).flip(0)
    _, token, probability = example.with_arguments(gain=None, token_ids=ids).run(backend)
    assert (token == ids[70]).all()
    torch.testing.assert_close(probability, torch.full_like(probability, 0.25))


@every_regime
def test_ties_among_the_top_k_are_in_order_of_rows(rows, backend, device):
    example = make_example("topk", ODD, rows, device=device)
    weight = example.arguments["weight"]
    example.arguments["x"].fill_(1)
    weight[[3, 70, 71, 72, 130, 300]], weight[[71, 299]] = 1, 2
    _, tokens, _ = example.with_arguments(gain=None, k=6).run(backend)
    assert (tokens == torch.tensor([71, 299, 3, 70, 72, 130], device=device)).all()


def test_bad_noise_gives_valid_tokens_and_nan(backend, device):
    example = make_example("topk", ODD, 2, device=device, options=True)
    example.arguments["noise"][1, 0, 7] = float("inf")
    _, tokens, probabilities = example.run(backend)
    assert torch.isin(tokens, example.arguments["token_ids"]).all()
    assert probabilities.isnan().sum((1, 2)).tolist() == [0, 8]


@every_regime
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), float("-inf")])
@pytest.mark.parametrize("where", ["x", "weight"])
def test_non_finite_logits_give_a_valid_token_and_nan(rows, bad, where, backend, device):
    example = make_example("argmax", ODD, rows, device=device, options=rows != 3)
    example.arguments["x"].abs_()
    example.arguments[where][-1, ..., 5] = bad
    _, token, probability = example.run(backend)
    ids = example.arguments["token_ids"]
    assert torch.isin(token, torch.arange(301, device=device) if ids is None else ids).all()
    spoiled = [where == "weight" or row == rows - 1 for row in range(rows)]
    assert probability.isnan().flatten().tolist() == spoiled


@pytest.mark.gpu
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("rows", "int8"), [(1, False), (1, True), (16, False), (200, False)])
def test_real_shapes(stage, shape, rows, int8):
    check(make_example(stage, SHAPES[shape], 1, rows, device="cuda", int8=int8), "triton")
