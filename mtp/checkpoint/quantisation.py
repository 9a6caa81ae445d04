"""Quantised weights: FP8 is read with its scales, and the other kinds are known by name."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mtp.checkpoint.formats import FLOAT_TYPES

# As safetensors and torch name them.
FP8_TYPES = ("F8_E4M3", "F8_E5M2", "torch.float8_e4m3fn", "torch.float8_e5m2")
SCALE_TYPES = (*FLOAT_TYPES, "F8_E8M0", "torch.float8_e8m0fnu")
# After a weight's name. Both multiply it: the first is named for undoing the quantiser's.
SCALE_SUFFIXES = ("_scale_inv", "_scale")
# For activations and the cache, which a head doesn't quantise.
ACTIVATION_SCALE = re.compile(r"[._](?:input|activation|q|k|v|kv|prob)_scale$")
# The tensors that each other way of quantising stores beside a weight, or in its place.
UNREADABLE = {
    "GPTQ or AWQ": re.compile(r"\.(?:qweight|qzeros|g_idx)$"),
    "bitsandbytes": re.compile(r"\.(?:absmax|quant_map|quant_state\.\w+|SCB|weight_format)$"),
    "compressed-tensors": re.compile(r"\.weight_packed$"),
    "NVFP4": re.compile(r"\.weight_(?:scale_2|global_scale)$"),
}
_USUAL_BLOCK = (128, 128)


def block_shape(
    shape: tuple[int, ...], scales: tuple[int, ...], config: Mapping[str, Any]
) -> tuple[int, int] | None:
    """Return the rows and columns that share a scale, or None if the scales don't fit.

    There may be one for the whole matrix, for each row, or for each block. The last blocks may be
    short, so their size can't be told from the shapes alone.
    """
    *experts, rows, columns = shape
    if len(scales) > len(shape) or (scales and list(scales[: len(experts)]) != experts):
        return None
    counts = (*scales[len(experts) :], 1, 1)[:2]
    settings = config.get("quantization_config")
    stated: Any = settings.get("weight_block_size") if isinstance(settings, Mapping) else None
    if not (isinstance(stated, list) and [type(n) is int and n > 0 for n in stated] == [True] * 2):
        stated = _USUAL_BLOCK
    even = (rows // max(counts[0], 1) or 1, columns // max(counts[1], 1) or 1)
    for height, width in (stated, even):
        if (-(-rows // height), -(-columns // width)) == counts:
            return min(height, rows), min(width, columns)
    return None


def dequantise(
    values: Tensor, scales: Tensor, block: tuple[int, int], dtype: torch.dtype
) -> Tensor:
    """Return `values` times their scales: a matrix in fp32, and a stack of them in `dtype`."""
    if values.ndim == 3:
        out = torch.empty_like(values, dtype=dtype)
        for expert, matrix in enumerate(values):
            out[expert] = dequantise(
                matrix, scales[expert] if scales.ndim else scales, block, dtype
            )
        return out
    rows, columns = values.shape
    wide = scales.float().reshape(-(-rows // block[0]), -1)
    wide = wide.repeat_interleave(block[0], 0)[:rows].repeat_interleave(block[1], 1)[:, :columns]
    return wide * values.float()
