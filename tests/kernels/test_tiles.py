"""Tiles change the speed and never the result."""

import pytest
import torch

from kernel_checks.accuracy import assert_accurate
from kernel_checks.examples import SHAPES, Shape, make_example

pytest.importorskip("triton")

from mtp_kernels.triton_ops.projection import tile_grid
from mtp_kernels.triton_ops.tiles import AttentionTiles, Tiles, choose_attention_tiles, choose_tiles

SHAPE = Shape(hidden=70, heads=2, kv_heads=1, head_dim=12, intermediate=21, vocabulary=90)


@pytest.mark.parametrize("stage", ["concat", "qkv", "output", "swiglu", "topk", "logits"])
@pytest.mark.parametrize(
    ("rows", "tiles"),
    [
        (2, Tiles(1, 8, 32, 1, 1)),
        (1, Tiles(16, 64, 32, 2, 2)),
        (19, Tiles(16, 32, 32, 1, 2)),
        (1, Tiles(2, 32, 0, 4, 1, library=True)),
    ],
)
def test_chosen_tiles(stage, rows, tiles, triton_device):
    example = make_example(stage, SHAPE, rows, device=triton_device, options=True, capacity=8)
    assert_accurate(example, example.launch(tiles))


@pytest.mark.parametrize(
    "tiles", [AttentionTiles(16, 16, 1, 4, 2), AttentionTiles(32, 16, 7, 2, 1)]
)
@pytest.mark.parametrize(("tokens", "tree"), [(9, False), (40, True)])
def test_chosen_attention_tiles(tiles, tokens, tree, triton_device):
    settings = {"device": triton_device, "tree": tree, "capacity": 70}
    example = make_example("attention", SHAPE, 1, tokens, **settings)
    assert_accurate(example, example.launch(tiles))


def test_merging_summaries_in_several_steps(triton_device, monkeypatch):
    monkeypatch.setattr("mtp_kernels.triton_ops.topk._MAX_MERGED_PARTS", 4)
    example = make_example("argmax", SHAPE, device=triton_device)
    assert_accurate(example, example.launch(Tiles(1, 4, 128, 1, 1)))
    example.arguments["x"].fill_(1)
    example.arguments["weight"][[9, 16, 25]] = 1  # an earlier lane and the same one, a step later
    assert example.launch(Tiles(1, 4, 128, 1, 1))[1].item() == 9


@pytest.mark.parametrize("stage", ["concat", "qkv", "output", "swiglu", "down", "argmax"])
@pytest.mark.parametrize("rows", [1, 16, 32])
@pytest.mark.parametrize("shape", ["ernie-21b", "ernie-300b"])
def test_every_multiprocessor_of_an_h100_gets_a_program(stage, rows, shape):
    (weight,) = make_example(stage, SHAPES[shape], rows, device="meta").streamed()
    (programs,) = tile_grid(rows, len(weight), choose_tiles(rows, weight, torch.bfloat16))
    assert programs >= 132


def test_a_long_context_is_split_over_the_gpu():
    shape = SHAPES["ernie-21b"]
    arguments = make_example("attention", shape, device="meta", capacity=32768).arguments
    assert choose_attention_tiles(arguments["q"], arguments["key_cache"]).splits * 4 >= 132
