"""Rows of a quantised matrix as floats: a few tokens' embeddings, or all of them for cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtp_kernels.quantized import QuantizedTensor
from mtp_kernels.triton_ops.dispatch import accept_quantized
from mtp_kernels.triton_ops.panels import packing_of, unpack_tile

_ROWS, _INPUTS = 16, 512  # of a tile


# Ids are often slices, whose changing alignment must not cause a new compilation.
@triton.jit(do_not_specialize=["ids_ptr", "ids_stride", "count"])
def unpack_kernel(
    panels_ptr,
    ids_ptr,
    out_ptr,
    ids_stride,
    count,
    OUTPUTS: tl.constexpr,
    PACKING: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    places = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = places
    if ids_ptr is not None:
        ids = tl.load(ids_ptr + places.to(tl.int64) * ids_stride, places < count, 0)
        rows = tl.minimum(tl.maximum(ids, 0), OUTPUTS - 1).to(tl.int32)
    start = tl.program_id(1) * BLOCK_K
    tile = unpack_tile(panels_ptr, rows, start, BLOCK_K, PACKING)
    k = start + tl.arange(0, BLOCK_K)[None, :]
    mask = (places < count)[:, None] & (k < PACKING.inputs)
    tl.store(out_ptr + places.to(tl.int64)[:, None] * PACKING.inputs + k, tile, mask)


def launch(weight: QuantizedTensor, ids: Tensor | None = None) -> Tensor:
    """Return the rows `ids` [count], or without them the whole matrix."""
    (outputs, inputs), count = weight.shape, len(weight if ids is None else ids)
    out = weight.contents.new_empty(count, inputs, dtype=weight.dtype)
    if count:
        # Without fused multiplies and adds, the values have the bits of `dequantize`.
        unpack_kernel[triton.cdiv(count, _ROWS), triton.cdiv(inputs, _INPUTS)](
            weight.contents, ids, out, 0 if ids is None else ids.stride(0), count,
            outputs, packing_of(weight), _ROWS, _INPUTS, enable_fp_fusion=False,
        )  # fmt: skip
    return out


@torch.library.custom_op("mtp_kernels::lookup", mutates_args=())
def operation(weight: Tensor, ids: Tensor) -> Tensor:
    raise ValueError(f"weight must be a QuantizedTensor, got a {type(weight).__name__}")


@operation.register_fake
def _fake(weight: Tensor, ids: Tensor) -> Tensor:
    return weight.new_empty(len(ids), weight.shape[1])


accept_quantized(operation, launch)


def lookup(weight: QuantizedTensor, ids: Tensor) -> Tensor:
    """Return the rows `ids` [...] as [..., inputs], in `weight.dtype`. Ids are clamped."""
    if ids.dtype not in (torch.int64, torch.int32) or ids.device != weight.device:
        raise ValueError(
            f"ids must be int64 or int32 on {weight.device}, got {ids.dtype} on {ids.device}"
        )
    out: Tensor = operation(weight, ids.reshape(-1))
    return out.view(*ids.shape, weight.shape[1])
