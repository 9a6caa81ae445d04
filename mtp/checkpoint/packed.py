"""compressed-tensors' `pack-quantized` matrices, read without that package."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mtp.checkpoint.settings import text_settings
from mtp.errors import CheckpointError
from mtp_kernels.formats import CHUNK, Format
from mtp_kernels.packing import Codes
from mtp_kernels.quantized import QuantizedTensor

# What a layer holds in place of its `weight`.
PARTS = ("weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx")
# A longer group repeats its scale, so that few formats need kernels.
_LONGEST_BLOCK = 256


class UnsupportedSchemeError(CheckpointError):
    """The checkpoint may be sound, but has something that we can't hold exactly: the message."""


def is_compressed_tensors(config: Mapping[str, Any]) -> bool:
    settings = text_settings(config).get("quantization_config")
    return isinstance(settings, Mapping) and settings.get("quant_method") == "compressed-tensors"


def check_scheme(config: Mapping[str, Any]) -> None:
    settings = text_settings(config)["quantization_config"]
    if "transformers_weights" in config:
        raise UnsupportedSchemeError("transformers_weights in its config")
    if settings.get("kv_cache_scheme"):
        raise UnsupportedSchemeError("a quantised cache")
    if settings.get("transform_config"):
        raise UnsupportedSchemeError("transforms")
    if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise UnsupportedSchemeError("sparse storage")
    for group in (settings.get("config_groups") or {}).values():
        if not isinstance(group, Mapping):
            raise UnsupportedSchemeError("a scheme that is only named")
        if group.get("input_activations") or group.get("output_activations"):
            raise UnsupportedSchemeError("quantised activations")
        weights = group.get("weights") or {}
        kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
        if kind not in ("int4", "int8"):
            raise UnsupportedSchemeError(f"{kind} weights")
        if (storage := group.get("format") or settings.get("format")) != "pack-quantized":
            raise UnsupportedSchemeError(f"the format {storage}")
        if weights.get("strategy") not in ("group", "channel"):
            raise UnsupportedSchemeError(f"the strategy {weights.get('strategy')}")
        # Ordering by "weight" changes only how the values were chosen.
        if weights.get("actorder") in (True, "group", "dynamic"):
            raise UnsupportedSchemeError("activation ordering")


def packed_matrix(
    parts: Mapping[str, Tensor], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> QuantizedTensor:
    """Repack one layer's `PARTS`. Their shapes tell its scheme, whichever group it is in."""
    if "weight_g_idx" in parts:
        raise UnsupportedSchemeError("activation ordering")
    outputs, inputs = shape
    words, scales = parts["weight_packed"], parts.get("weight_scale", torch.empty(0))
    stated = tuple(parts["weight_shape"].tolist()) if "weight_shape" in parts else shape
    if stated != shape or scales.ndim != 2 or not len(words) == len(scales) == outputs:
        raise CheckpointError(
            f"its packed values {list(words.shape)} and scales {list(scales.shape)} don't make the "
            f"matrix {list(shape)} that the config gives; download or export the checkpoint again"
        )
    group, rest = divmod(inputs, scales.shape[1])
    if rest or group % CHUNK:
        raise UnsupportedSchemeError(f"groups that aren't a multiple of {CHUNK} weights")
    bits = 32 * words.shape[1] / inputs
    if bits not in (4, 8) or words.dtype != torch.int32:
        raise UnsupportedSchemeError(f"{bits:g}-bit weights")
    if scales.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise UnsupportedSchemeError(f"scales in {scales.dtype}")
    bits, minimums = int(bits), None
    zero, block = 1 << bits - 1, math.gcd(group, _LONGEST_BLOCK)
    if (zeros := parts.get("weight_zero_point")) is not None:
        if zeros.dtype == torch.int32:  # Packed along the outputs. Early releases stored int8.
            zeros = _unpacked(zeros.T, bits)[:, :outputs].T.float() - zero
        scales = scales.float()  # In fp32, a 16-bit scale times a zero point is exact.
        minimums = scales * zeros

    def read(rows: slice) -> Codes:
        def per_block(floats: Tensor) -> Tensor:
            return floats[rows].repeat_interleave(group // block, 1)

        offsets = None if minimums is None else per_block(minimums)
        return Codes(_unpacked(words[rows], bits), per_block(scales), offsets)

    format = Format(bits, zero, block, has_minimum=minimums is not None, scale_dtype=scales.dtype)
    return QuantizedTensor.from_codes(read, format, shape, dtype, device)


def _unpacked(words: Tensor, bits: int) -> Tensor:
    """Neighbours fill a word from its lowest bit."""
    pairs = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return pairs if bits == 8 else torch.stack([pairs & 15, pairs >> 4], dim=2).flatten(1)
