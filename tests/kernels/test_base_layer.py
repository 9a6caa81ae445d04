"""What a base needs beyond a head: separate matrices, q/k norms, slots and 16-bit parameters."""

import random
from dataclasses import replace

import pytest
import torch

from kernel_checks.accuracy import check
from kernel_checks.examples import BASE_SHAPES, BASE_STAGES, STAGES, Shape, make_example

ODD = Shape(75, 6, 2, 10, 53, 101, separate=True)
NORMED = replace(ODD, head_norms=True)
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
every_regime = pytest.mark.parametrize("rows", [1, 3, 33])


@pytest.mark.parametrize("stage", ["qkv", "swiglu"])
@pytest.mark.parametrize("seed", range(12))
def test_random_layers(stage, seed, backend, device):
    rng = random.Random(f"{stage} {seed}")
    kv_heads = rng.randint(1, 3)
    shape = Shape(
        hidden=rng.choice([rng.randint(1, 200), 16 * rng.randint(1, 12)]),
        heads=kv_heads * rng.randint(1, 4),
        kv_heads=kv_heads,
        head_dim=2 * rng.randint(2, 17),
        intermediate=rng.randint(1, 100),
        vocabulary=1,
        separate=seed % 4 != 3,
        head_norms=seed % 2 == 1,
    )
    if seed % 5 < 2:
        shape = replace(shape, rotary_dim=shape.head_dim // 4 * 2)
    example = make_example(
        stage,
        shape,
        *[(1, 1), (rng.randint(1, 4), rng.randint(2, 4)), (2, rng.randint(17, 20))][seed % 3],
        dtype=rng.choice(DTYPES),
        device=device,
        int8=rng.random() < 0.3,
        options=rng.random() < 0.5,
        tree=rng.random() < 0.7,
        capacity=rng.randint(1, 100),
        seed=seed,
    )
    check(example.with_arguments(interleaved=seed < 6) if stage == "qkv" else example, backend)


@pytest.mark.parametrize(
    ("stage", "absent"),
    [
        ("qkv", ["bias"]),
        ("qkv", ["key_bias"]),
        ("qkv", ["bias", "value_bias"]),
        ("swiglu", ["bias"]),
        ("swiglu", ["up_bias"]),
    ],
)
def test_each_bias_is_optional(stage, absent, backend, device):
    example = make_example(stage, ODD, 2, dtype=torch.float32, device=device, options=True)
    check(example.with_arguments(**dict.fromkeys(absent)), backend)


@every_regime
@pytest.mark.parametrize(
    ("stage", "name"), [("qkv", "key_weight"), ("qkv", "value_weight"), ("swiglu", "up_weight")]
)
@pytest.mark.parametrize(("offset", "stride"), [(1, 48), (0, 35)])
def test_one_matrix_out_of_line(stage, name, offset, stride, rows, backend, device):
    example = make_example(stage, replace(ODD, hidden=32), rows, device=device, capacity=4)
    weight = example.arguments[name]
    padded = weight.new_full((len(weight), stride), float("nan"))
    check(example.with_arguments(**{name: padded[:, offset : offset + 32].copy_(weight)}), backend)


@pytest.mark.parametrize(
    ("head_dim", "rotary_dim", "head_norms", "interleaved", "rows"),
    [
        (10, 4, False, False, 1),
        (10, 6, True, True, 3),
        (10, 2, True, False, 33),
        (16, 4, False, True, 33),
        (256, 64, True, False, 2),
    ],
)
def test_rope_over_a_part_of_each_head(
    head_dim, rotary_dim, head_norms, interleaved, rows, backend, device
):
    shape = Shape(24, 2, 1, head_dim, 1, 1, head_norms=head_norms, rotary_dim=rotary_dim)
    example = make_example("qkv", shape, 1, rows, dtype=torch.float32, device=device, capacity=40)
    check(example.with_arguments(interleaved=interleaved), backend)


@pytest.mark.parametrize(
    ("stage", "rows"), [("concat", 33), ("qkv", 3), ("gate", 1), ("swiglu", 33), ("topk", 3)]
)
def test_fp32_gains_beside_16_bit_activations(stage, rows, backend, device):
    check(make_example(stage, replace(NORMED, wide_gains=True), 1, rows, device=device), backend)


@pytest.mark.parametrize("head_dim", [2, 96, 256])
def test_head_norms_at_any_head_size(head_dim, backend, device):
    shape = Shape(32, 2, 1, head_dim, 1, 1, head_norms=True)
    check(make_example("qkv", shape, 1, 5, device=device, capacity=8), backend)


def test_head_norms_use_eps(backend, device):
    example = make_example("qkv", NORMED, 1, 2, dtype=torch.float32, device=device, capacity=8)
    check(example.with_arguments(eps=0.5), backend)


@pytest.mark.parametrize("shape", [ODD, NORMED], ids=["plain", "normed"])
@pytest.mark.parametrize("table_rows", [1, 4, 30])
@pytest.mark.parametrize("in_graph", [False, True])
def test_slots_place_and_positions_turn(shape, table_rows, in_graph, backend, device, monkeypatch):
    if in_graph:
        if backend != "torch":
            pytest.skip("only the torch path has a second form")
        monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    example = make_example("qkv", shape, 3, 3, device=device, capacity=8)
    changes = {
        "positions": torch.tensor([[2, 2, 25], [-3, 2**40, 1], [3, 4, 5]], device=device),
        "slots": torch.tensor([[7, 0, 3], [2, 1, 8], [-1, 2**40, -(2**40)]], device=device),
        "cos_sin": torch.linspace(-1, 1, 10 * table_rows, device=device).view(-1, 10),
    }
    check(example.with_arguments(**changes), backend)


@every_regime
def test_logits_without_a_norm(rows, backend, device):
    example = make_example("logits", ODD, rows, device=device).with_arguments(gain=None)
    check(example, backend)
    assert torch.equal(example.run(backend)[0], example.arguments["x"])


@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage not in ("attention", "down")])
@pytest.mark.parametrize(("rows", "int8"), [(1, False), (5, True), (33, False)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_parameters_give_fp32_results(stage, rows, int8, dtype, backend, device):
    settings = {"device": device, "int8": int8, "options": True, "capacity": 4}
    example = make_example(stage, NORMED, rows, dtype=torch.float32, **settings)
    example = example.with_parameters_in(dtype)
    if backend == "triton":
        with pytest.raises(ValueError, match=f"must have .* got {dtype}"):
            example.run(backend)
    check(example, "auto" if backend == "triton" else backend)


@pytest.mark.parametrize("stage", ["qkv", "swiglu"])
def test_gains_and_biases_may_each_have_their_own_dtype(stage, backend, device):
    example = make_example(stage, NORMED, 2, dtype=torch.float32, device=device, options=True)
    names = [name for name in example.arguments if name.endswith(("gain", "bias"))]
    mixed = {name: example.arguments[name].to(DTYPES[i % 3]) for i, name in enumerate(names)}
    check(example.with_arguments(**mixed), "auto" if backend == "triton" else backend)


@pytest.mark.gpu
@pytest.mark.parametrize("stage", BASE_STAGES)
@pytest.mark.parametrize("shape", ["mistral-7b", "mimo-7b", "qwen3-8b"])
@pytest.mark.parametrize("rows", [1, 16, 200])
def test_real_bases(stage, shape, rows):
    settings = {"device": "cuda", "tree": rows <= 16, "capacity": 5000}
    check(make_example(stage, BASE_SHAPES[shape], 1, rows, **settings), "triton")
