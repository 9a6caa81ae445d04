"""Comparing the kernels that unpack a quantised format with torch, on the card at hand.

A quantised model's own forward runs those kernels too, so its logits can't vouch for them.
"""

import torch

from mtp_kernels.formats import PANEL, Format
from mtp_kernels.quantized import QuantizedTensor
from mtp_kernels.triton_ops import linear
from mtp_kernels.triton_ops.runtime import launching_on

ROWS = (1, 16, 32, 129)  # One for each choice of tiles. The last unpacks the matrix for cuBLAS.
_PANELS, _LEAST_INPUTS = 2, 512
_TOLERANCE = 0.02


@torch.no_grad()
def unpacking_error(format: Format, dtype: torch.dtype, device: torch.device) -> str | None:
    """Say how a product with a random matrix goes wrong, or return None if none does."""
    generator, blocks = torch.Generator().manual_seed(0), -(-_LEAST_INPUTS // format.block)
    size = _PANELS, blocks, format.block_bytes
    panels = torch.randint(256, size, generator=generator, dtype=torch.uint8, device="cpu")
    scales = panels[..., : format.groups_offset].view(format.scale_dtype)
    scales.uniform_(1, 2, generator=generator).div_(1 << format.bits + format.group_bits)
    matrix = QuantizedTensor(panels.to(device), format, _PANELS * PANEL, dtype)
    for rows in ROWS:
        x = torch.randn(rows, matrix.shape[1], generator=generator, device="cpu").to(device, dtype)
        expected = x.float() @ matrix.dequantize().float().T
        with launching_on(x):
            _, actual = linear.launch(x, None, matrix, None, None, 0.0)
        if not (actual - expected).norm() <= _TOLERANCE * expected.norm():
            return f"a product of {rows} rows is wrong"
    return None
