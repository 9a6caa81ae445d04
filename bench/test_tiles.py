"""The tile sweep: each setting of the table, halved and doubled in turn."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pytest

from bench.cases import least_bytes
from kernel_checks.accuracy import assert_accurate
from mtp_kernels.quantized import QuantizedTensor

pytest.importorskip("triton")
from triton.runtime.errors import OutOfResources

from kernel_checks.strict_interpreter import strict_interpreter
from mtp_kernels.triton_ops.panels import packing_of
from mtp_kernels.triton_ops.tiles import choose_attention_tiles, choose_tiles

CHANGES = [
    (setting, factor)
    for setting in ("outputs", "inputs", "slots", "splits", "warps", "stages")
    for factor in (0.5, 2)
]


def table_tiles(example, rows):
    given = example.arguments
    if example.stage == "attention":
        return choose_attention_tiles(given["q"], given["key_cache"])
    weight = given["weight"]
    if example.stage == "concat" and not isinstance(weight, QuantizedTensor):
        weight = weight[:, : len(weight)]
    return choose_tiles(rows, weight, given.get("x", given.get("hidden")).dtype)


def is_legal(tiles, weight):
    """Apply the limits that the fields of `Tiles` and `AttentionTiles` state."""
    if hasattr(tiles, "slots"):
        return tiles.slots >= 16 and tiles.splits >= 1
    if isinstance(weight, QuantizedTensor) and tiles.inputs < packing_of(weight).span:
        return False
    return tiles.rows == 1 or (tiles.outputs >= 16 and tiles.inputs >= 16 * tiles.warps)


@pytest.mark.parametrize("change", [None, *CHANGES], ids=str)
def test_tiles(case, stage, change, latest, measure):
    example = latest((case, stage), lambda: case.example(stage))
    tiles, label = table_tiles(example, case.rows), "table"
    if change is not None:
        setting, factor = change
        if not hasattr(tiles, setting) or getattr(tiles, "library", False):
            pytest.skip("this launch has no such setting")
        tiles = replace(tiles, **{setting: int(getattr(tiles, setting) * factor)})
        label = f"{setting}={getattr(tiles, setting)}"
        if not is_legal(tiles, example.arguments.get("weight")):
            pytest.skip("below the smallest tile")
    run = partial(example.launch, tiles)
    with strict_interpreter() if case.device == "cpu" else nullcontext():
        try:
            result = run()
        except OutOfResources:
            pytest.skip("too large for this card")
    assert_accurate(example, result)
    if case.device != "cpu":  # The interpreter's time would mean nothing.
        measure(run, case, stage, label, least_bytes(example, result))
