"""Launch settings, chosen from shapes alone, so that no call ever waits for a tuner.

The sizes come from arithmetic and from the compiler's reports, not yet from timings. An H100 has
132 multiprocessors and needs about 2 MB of loads in flight (3 TB/s for 700 ns) to run at its
bandwidth, so even a 2560-row weight is cut into enough programs to hold that much.
"""

from dataclasses import dataclass, replace

import torch
from triton import cdiv, next_power_of_2

from mtp_kernels.compact import stored
from mtp_kernels.quantized import QuantizedTensor


@dataclass(frozen=True)
class Tiles:
    """One program's share of a projection. The first four are powers of two."""

    rows: int  # 1 selects the matrix-vector loop; 16 or more, tensor cores
    outputs: int  # at least 2, or 16 with tensor cores
    inputs: int  # per step of the loop; with tensor cores, at least 16 for each warp
    # A quantised weight needs 256 inputs or more, which is its largest span.
    warps: int
    stages: int
    library: bool = False  # cuBLAS multiplies, and the kernel only finishes the product
    registers: int | None = None  # how many a thread may use; NVIDIA only
    is_split: bool = True  # With tensor cores, the warps share out the inputs, or else the tile.


@dataclass(frozen=True)
class AttentionTiles:
    """One program's share of the attention. All but `splits` are powers of two."""

    queries: int  # pairs of a token and a head, all of one key/value head; at least 16
    slots: int  # per step of the loop; at least 16
    splits: int  # programs that share one context; more than 1 adds the launch that merges them
    warps: int
    stages: int
    registers: int | None = None  # as in `Tiles`


# From this many outputs on, the larger tiles still give every multiprocessor a few programs.
_WIDE_OUTPUTS = 16384
_MAX_FUSED_ROWS = 32
# cuBLAS needs a quantised weight converted first, which costs more than reading it four times.
_MAX_FUSED_QUANTIZED_ROWS = 128
LIBRARY = Tiles(rows=4, outputs=256, inputs=0, warps=4, stages=1, library=True)

# Each entry has tiles for a narrow weight and for a wide one. One row is pipelined too: with a
# single stage, ptxas puts each load just before its use, and too few are in flight. With 168
# registers three programs fit on a multiprocessor, so a 2560-row weight takes one wave.
_VECTOR_TILES = {  # by the bytes in a weight
    1: (Tiles(1, 8, 1024, 4, 3, registers=168), Tiles(1, 16, 512, 4, 3)),
    2: (Tiles(1, 8, 512, 4, 4, registers=168), Tiles(1, 16, 256, 4, 4)),
    4: (Tiles(1, 8, 256, 4, 4, registers=168), Tiles(1, 16, 128, 4, 4)),
}
_MATRIX_TILES = {  # by the rows in a tile and the bytes in an activation
    (16, 2): (Tiles(16, 16, 256, 4, 4), Tiles(16, 64, 128, 4, 3)),
    (16, 4): (Tiles(16, 16, 128, 4, 3), Tiles(16, 32, 64, 4, 3)),
    (32, 2): (Tiles(32, 16, 256, 4, 3), Tiles(32, 64, 128, 4, 3)),
    (32, 4): (Tiles(32, 16, 64, 4, 3), Tiles(32, 32, 64, 4, 3)),
}
# A tile is whole panels, and has 32 weights or more for each of AMD's 256 threads, so that a plane
# of 4 bits comes in loads of 128 bits. Tiles of fp32 rows need more threads, or they would spill.
_PACKED_TILES = {  # by the rows in a tile and the bytes in an activation
    (1, 2): Tiles(1, 16, 512, 4, 4, registers=255),
    (1, 4): Tiles(1, 16, 512, 4, 3, registers=255),  # leaves room for an fp32 matrix in a stack
    (16, 2): Tiles(16, 16, 512, 4, 3, registers=255),
    (16, 4): Tiles(16, 16, 256, 8, 2, registers=255),
    (32, 2): Tiles(32, 32, 256, 4, 3, registers=255),
    (32, 4): Tiles(32, 16, 256, 16, 1),
}
# Several experts fill a GPU with ordinary tiles. These are for 16-bit activations.
_EXPERT_TILES = {  # by the rows in a tile, for floats or int8 and for a quantised weight
    16: (Tiles(16, 32, 128, 4, 4), Tiles(16, 32, 256, 4, 3)),
    64: (Tiles(64, 128, 64, 8, 3), Tiles(64, 64, 256, 8, 1)),  # More stages would spill.
}
# Up to here a router takes its rows one by one, in fp32. Its weight stays in the L2 cache.
_MAX_ROUTER_ROWS = 16

_ATTENTION_PROGRAMS = 2 * 132
MAX_SPLITS = 64


def choose_tiles(
    rows: int, weight: torch.Tensor, dtype: torch.dtype, outputs: int | None = None
) -> Tiles:
    """Choose tiles for `rows` activations of `dtype` and a weight [outputs, inputs].

    For a stack of matrices, pass one of them and the `outputs` of all.
    """
    outputs, inputs = outputs or weight.shape[0], weight.shape[1]
    is_packed = isinstance(weight, QuantizedTensor)
    is_quantized = is_packed or weight.dtype == torch.int8
    if rows > (_MAX_FUSED_QUANTIZED_ROWS if is_quantized else _MAX_FUSED_ROWS):
        return LIBRARY
    size = 1 if rows == 1 else 16 if rows <= 16 else 32, dtype.itemsize
    if is_packed:
        return _PACKED_TILES[size]
    wide = outputs >= _WIDE_OUTPUTS
    if rows > 1:
        # Left to choose, ptxas sometimes spills a register to reach a round number of them.
        return replace(_MATRIX_TILES[size][wide], registers=255)
    tiles = _VECTOR_TILES[stored(weight).itemsize][wide]
    # If the weight's rows are short, take more of them, to keep as many bytes in flight.
    step = min(tiles.inputs, max(next_power_of_2(inputs), 64))
    return replace(tiles, outputs=tiles.outputs * tiles.inputs // step, inputs=step)


def choose_router_tiles(rows: int, weight: torch.Tensor, dtype: torch.dtype) -> Tiles:
    """Choose tiles that round nothing to 16 bits, as tensor cores would."""
    return choose_tiles(1, weight, dtype) if rows <= _MAX_ROUTER_ROWS else LIBRARY


def choose_expert_rows(rows: int, top_k: int, count: int, dtype: torch.dtype) -> int:
    """Choose the rows in a tile, so that most of `count` experts need one, or only full ones."""
    if rows == 1:
        return 1
    if rows <= 16 or rows * top_k <= 8 * count:
        return 16
    return 32 if dtype == torch.float32 else 64


def choose_expert_tiles(rows: int, weight: torch.Tensor, dtype: torch.dtype, outputs: int) -> Tiles:
    """Choose tiles of that many rows. `outputs` counts those of all experts that may run."""
    if rows == 1 or dtype == torch.float32:
        return choose_tiles(rows, weight, dtype, outputs)
    tiles = _EXPERT_TILES[rows][isinstance(weight, QuantizedTensor)]
    return replace(tiles, registers=255, is_split=False)


def choose_head_tiles(head_dim: int) -> Tiles:
    """Choose tiles of one head each, for finishing a product whose heads need a norm."""
    return replace(LIBRARY, outputs=next_power_of_2(head_dim))


def choose_attention_tiles(
    q: torch.Tensor, key_cache: torch.Tensor, window: int | None = None, tree: bool = False
) -> AttentionTiles:
    """Choose tiles from the shapes, never from the positions, which a CUDA graph cannot see."""
    batch, tokens, heads, head_dim = q.shape
    _, kv_heads, capacity, _ = key_cache.shape
    per_kv_head = tokens * heads // kv_heads
    head_bytes = max(next_power_of_2(head_dim), 16) * q.dtype.itemsize
    prefill = per_kv_head > 64 and q.dtype != torch.float32 and head_dim <= 128
    # With a tree's second loop, 64 queries can spill registers.
    queries = (32 if tree else 64) if prefill else 16
    slots = min(max(8192 // head_bytes, 16), 64)
    programs = max(batch * kv_heads * cdiv(per_kv_head, queries), 1)
    # A split of fewer than 128 slots saves less time than the launch that merges takes.
    span = min(capacity, window or capacity)
    splits = min(cdiv(span, 128), _ATTENTION_PROGRAMS // programs, MAX_SPLITS)
    stages = 3 if head_bytes <= 512 else 2
    registers = 255 if queries == 32 else None  # or ptxas spills to reach a round number
    return AttentionTiles(queries, slots, max(splits, 1), 4, stages, registers)
