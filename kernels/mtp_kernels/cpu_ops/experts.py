"""Routed experts, as the usual products over pairs of a row and an expert.

The pairs are sorted by expert, so each chosen expert is read once. A row then adds its results in
the order of its choice, whatever other rows have chosen.
"""

import torch
from torch import Tensor

from mtp_kernels.cpu_ops.extension import EXTENDED_HEADER, extension
from mtp_kernels.cpu_ops.inputs import Source, ceil_div, tile_at
from mtp_kernels.cpu_ops.linear import linear_steps
from mtp_kernels.cpu_ops.memory import fields, floats, integers, reader
from mtp_kernels.cpu_ops.operands import EXTENSION, ROWS, Operands, Step, expect, tokens_at
from mtp_kernels.cpu_ops.processor import LANES, kernel
from mtp_kernels.cpu_ops.projection import EXPERT_BLOCK_TILES
from mtp_kernels.cpu_ops.swiglu import swiglu_steps
from mtp_kernels.cpu_ops.tiles import TILE_ROWS
from mtp_kernels.cpu_ops.vector import full, fused, load_some, store_some
from mtp_kernels.experts import Choice, Experts
from mtp_kernels.settings import Norm

# `places` has the pair of each of the rows' choices, and `sources` each pair's row.
_SORT = fields(f"{EXTENDED_HEADER} count top_k experts pairs places sources tiles blocks")
_SUM = fields(f"{EXTENDED_HEADER} size top_k weights places", results=ROWS, residual=ROWS, out=ROWS)
_sort_at, _sum_at = reader(_SORT), reader(_SUM)


def expert_steps(
    operands: Operands,
    source: Source,
    experts: Experts,
    choice: Choice,
    residual: Tensor,
    out: Tensor,
) -> list[Step]:
    size, top_k = source.size, choice.experts.shape[1]
    count = experts.down.weight.outputs // size
    expect(experts.has_sizes(count, size) and choice.weights.shape == choice.experts.shape)
    expect([(t.dtype, t.is_contiguous()) for t in choice] == [(torch.int64, 1), (torch.float32, 1)])
    # Each layer counts its pairs in a record of its own, since a late thread may yet read it.
    pairs = operands.for_rows(operands.rows * top_k)
    places, sources, tiles, blocks = (
        operands.address(operands.memory(role, 2 * pairs.rows + 2, torch.int64))
        for role in ("places", "sources", "tiles", "blocks")
    )
    chosen, weights = map(operands.address, choice)
    tables = pairs.tokens.address, places, sources, tiles, blocks
    sorting = *extension(sort_job, jobs=1), count, top_k, chosen, *tables
    units = pairs.buffer("experts' units", experts.gate.outputs)
    results = pairs.buffer("experts' results", size)
    lines = (operands.lines(rows, size) for rows in (results, residual, out))
    summing = *extension(sum_job, per_row=1), size, top_k, weights, places, *lines
    return [
        operands.step(EXTENSION, _SORT, *sorting, scratch=8 * count),
        *swiglu_steps(pairs, source._replace(rows=sources), experts[:2], units),
        *linear_steps(pairs, Source([(units, Norm())]), experts.down, results),
        operands.step(EXTENSION, _SUM, *summing),
    ]


@kernel
def sort_job(address: int, _: int, scratch: int) -> None:
    step = _sort_at(address)
    pairs, chosen, cursors = tokens_at(step.pairs), integers(step.experts), integers(scratch)
    tiles, blocks = integers(step.tiles), integers(step.blocks)
    count, first, tile, block = tokens_at(step.tokens).count * step.top_k, 0, 0, 0
    for expert in range(step.count):
        cursors[expert] = 0
    for choice in range(count):
        cursors[min(max(chosen[choice], 0), step.count - 1)] += 1
    for expert in range(step.count):
        rows, cursors[expert] = cursors[expert], first
        own_tiles = ceil_div(rows, TILE_ROWS)
        own_blocks = ceil_div(own_tiles, EXPERT_BLOCK_TILES)
        for n in range(own_blocks):
            blocks[2 * (block + n)] = tile + own_tiles * n // own_blocks
            blocks[2 * (block + n) + 1] = expert
        for n in range(own_tiles):
            tiles[tile + n] = first + tile_at(rows, n)[0]
        first, tile, block = first + rows, tile + own_tiles, block + own_blocks
    tiles[tile], tiles[tile + 1], blocks[2 * block] = count, count, tile
    for choice in range(count):
        expert = min(max(chosen[choice], 0), step.count - 1)
        integers(step.places)[choice] = cursors[expert]
        integers(step.sources)[cursors[expert]] = choice // step.top_k
        cursors[expert] += 1
    pairs.count, pairs.tile_count, pairs.block_count = count, tile, block
    pairs.tiles, pairs.blocks = step.tiles, step.blocks


@kernel
def sum_job(address: int, row: int, _: int) -> None:
    step = _sum_at(address)
    places = integers(step.places + 8 * row * step.top_k)
    weights, results = floats(step.weights + 4 * row * step.top_k), step.results
    for i in range(0, step.size, LANES):
        values, left = full(0), step.size - i
        for rank in range(step.top_k):
            result = load_some(results.address + places[rank] * results.stride + 4 * i, left)
            values = fused(result, full(weights[rank]), values)
        values = values + load_some(
            step.residual.address + row * step.residual.stride + 4 * i, left
        )
        store_some(step.out.address + row * step.out.stride + 4 * i, values, left)
