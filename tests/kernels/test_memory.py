"""Launches, bytes and offsets. Bounds and grid order are checked wherever the interpreter runs."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import mtp_kernels
from kernel_checks.accuracy import assert_accurate
from kernel_checks.examples import BASE_STAGES, DRAFT_STAGES, STAGES, Shape, make_example

SHAPE = Shape(hidden=130, heads=4, kv_heads=2, head_dim=16, intermediate=70, vocabulary=500)
BASE = replace(SHAPE, separate=True, qkv_bias=True, head_norms=True, window=200)


def test_a_one_row_step_is_nine_launches(launches):
    for stage in DRAFT_STAGES:
        make_example(stage, SHAPE, options=True).run("triton")
    assert len(launches) == 9


@pytest.mark.parametrize("stage", [stage for stage in STAGES if stage != "attention"])
@pytest.mark.parametrize(("rows", "int8"), [(1, False), (1, True), (16, False), (32, True)])
def test_the_weight_is_read_once(stage, rows, int8, launches):
    example = make_example(stage, SHAPE, rows, int8=int8, capacity=4)
    example.run("triton")
    (weight,) = example.streamed()
    assert len(launches) == (2 if stage in ("argmax", "topk") else 1)
    assert 1 <= sum(launch.bytes_read_from(weight) for launch in launches) / weight.nbytes <= 1.05


def test_attention_reads_the_slots_in_use_once_on_a_fixed_grid(launches):
    example = make_example("attention", SHAPE, 1, 4, capacity=1000)
    for length in (4, 333, 1000):
        example.with_arguments(positions=torch.arange(length - 4, length)[None]).run("triton")
        for cache in example.streamed():
            assert launches[-2].bytes_read_from(cache) == cache[:, :, :length].nbytes
    assert len({(launch.kernel, launch.grid) for launch in launches}) == 2


@pytest.mark.parametrize(("head_norms", "count"), [(False, 6), (True, 7)])
@pytest.mark.parametrize("tokens", [1, 16])
def test_launches_of_a_base_layer_on_a_tree(head_norms, count, tokens, launches):
    shape = replace(BASE, head_norms=head_norms)
    for stage in BASE_STAGES[:-1]:
        make_example(stage, shape, 1, tokens, tree=True).run("triton")
    assert len(launches) == count


@pytest.mark.parametrize("stage", ["qkv", "swiglu"])
@pytest.mark.parametrize(("rows", "head_norms"), [(1, False), (16, True)])
def test_separate_matrices_are_read_once_where_they_lie(stage, rows, head_norms, launches):
    example = make_example(stage, replace(BASE, head_norms=head_norms), rows, capacity=4)
    example.run("triton")
    for weight in example.streamed():
        assert sum(launch.bytes_read_from(weight) for launch in launches) == weight.nbytes


@pytest.mark.parametrize("tree", [False, True])
def test_attention_reads_nothing_before_the_window(tree, launches):
    example = make_example("attention", BASE, 1, 4, tree=tree, capacity=1000)
    example.run("triton")
    oldest = 996 - BASE.window + 1
    for cache in example.streamed():
        assert launches[0].bytes_read_from(cache) == cache[:, :, oldest:].nbytes


def test_the_grid_of_a_verify_pass_depends_only_on_shapes(launches):
    example = make_example("attention", BASE, 1, 4, tree=True, capacity=1000)
    for verified in (0, 333, 996):
        positions = torch.arange(verified, verified + 4)[None]
        example.with_arguments(positions=positions, verified=positions[:, 0]).run("triton")
    assert len({(launch.kernel, launch.grid) for launch in launches}) == 2


@pytest.mark.parametrize("rows", [1, 32])
def test_the_logits_are_not_written(rows, launches):
    make_example("argmax", SHAPE, rows).run("triton")
    assert launches[0].bytes_written < rows * SHAPE.vocabulary  # under a byte for each


class DeviceWork(TorchDispatchMode):
    """Records the torch operations that would launch something on a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.name():
            self.names.append(func.name())
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("batch", [1, 2])
def test_the_last_token_of_a_longer_input_costs_no_copy(stage, batch, launches, monkeypatch):
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)
    example = make_example(stage, SHAPE, batch, 5, dtype=torch.float16, int8=True, options=True)
    names = {"x", "q", "embeds", "hidden", "residual", "values", "positions", "noise"}
    names &= example.arguments.keys()
    example = example.with_arguments(**{name: example.arguments[name][:, -1:] for name in names})
    with DeviceWork() as work:
        example.run("triton")
        example.launch()
    assert work.names == [f"mtp_kernels::{STAGES[stage][0].replace('argmax', 'topk')}"]


@pytest.mark.parametrize("stage", BASE_STAGES)
@pytest.mark.parametrize("tokens", [3, 40])
def test_a_base_costs_no_copy_and_no_synchronisation(stage, tokens, launches, monkeypatch):
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *_, **__: None)
    example = make_example(stage, BASE, 2, tokens, dtype=torch.float16, tree=True)
    with DeviceWork() as work:
        example.launch()
    products = 0 if tokens == 3 or stage == "attention" else len(example.streamed())
    assert [name.split(".")[0] for name in work.names] == ["aten::mm"] * products


def spread(tensor, axis):
    """Return an equal view that spans over 2**31 elements, with strides that fit in 32 bits.

    The pages between its entries are never touched, so they take no memory.
    """
    compact = tensor.movedim(axis, 0).contiguous()
    step = 2**31 // (len(compact) - 1) + 16
    try:
        storage = tensor.new_empty(step * (len(compact) - 1) + compact[0].numel())
    except RuntimeError:
        pytest.skip("cannot reserve that much address space")
    view = storage.as_strided(compact.shape, (step, *compact.stride()[1:]))
    return view.copy_(compact).movedim(0, axis)


@pytest.mark.parametrize(
    ("stage", "name", "axis", "batch", "tokens"),
    [
        *(("concat", name, 0, rows, 1) for name in ("embeds", "hidden") for rows in (3, 33)),
        ("concat", "weight", 0, 1, 1),
        ("argmax", "weight", 0, 1, 1),
        ("argmax", "weight", 0, 3, 1),
        ("argmax", "x", 0, 33, 1),
        ("swiglu", "x", 0, 3, 1),
        ("output", "residual", 0, 3, 1),
        *(("qkv", "key_cache", axis, 3, 1) for axis in range(4)),
        *(("attention", "value_cache", axis, 3, 1) for axis in range(4)),
        *(("attention", "q", axis, 3, 3) for axis in range(3)),
    ],
)
def test_offsets_beyond_32_bits(stage, name, axis, batch, tokens, launches):
    shape = Shape(hidden=40, heads=3, kv_heads=3, head_dim=4, intermediate=20, vocabulary=50)
    example = make_example(stage, shape, batch, tokens, dtype=torch.float16, capacity=5)
    spread_out = example.with_arguments(**{name: spread(example.arguments[name], axis)})
    assert_accurate(spread_out, spread_out.run("triton"))


@pytest.mark.parametrize(
    ("stage", "name", "axis"),
    [
        ("qkv", "value_weight", 0),
        ("swiglu", "up_weight", 0),
        ("logits", "x", 0),
        ("attention", "key_cache", 2),
        *(("attention", "mask", axis) for axis in range(3)),
    ],
)
def test_offsets_of_a_base_beyond_32_bits(stage, name, axis, launches):
    shape = Shape(40, 3, 3, 4, 20, 50, separate=True)
    example = make_example(stage, shape, 3, 3, dtype=torch.float16, tree=True, capacity=5)
    spread_out = example.with_arguments(**{name: spread(example.arguments[name], axis)})
    assert_accurate(spread_out, spread_out.run("triton"))


@pytest.mark.gpu
def test_activations_of_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GB of GPU memory")
    example = make_example("concat", Shape(256, 1, 1, 2, 1, 1), 2**23 + 16, device="cuda")
    last = {name: example.arguments[name][-4:] for name in ("embeds", "hidden")}
    assert_accurate(example.with_arguments(**last), example.run("triton")[-4:])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4])
def test_a_weight_of_more_than_2_to_the_31_elements(rows):
    weight = torch.zeros(2**23 + 16, 256, dtype=torch.bfloat16, device="cuda")
    weight[-1] = 1
    _, token, _ = mtp_kernels.norm_argmax(weight.new_ones(rows, 256), None, weight, 1e-5)
    assert token.tolist() == [len(weight) - 1] * rows
