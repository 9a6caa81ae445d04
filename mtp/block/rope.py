"""The angles of rotary position embedding."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rope(NamedTuple):
    frequencies: Tensor  # fp32 [R / 2], where RoPE turns the first R dimensions of a head
    scale: float

    def cos_sin(self, positions: Tensor) -> Tensor:
        """Return [..., R] in fp32: each position's cosines, then its sines."""
        angles = positions[..., None].float() * self.frequencies.to(positions.device)
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * self.scale
