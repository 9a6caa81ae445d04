"""The angles of rotary position embedding."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rope(NamedTuple):
    frequencies: Tensor  # fp32 [head_dim / 2]
    scale: float

    def cos_sin(self, positions: Tensor) -> Tensor:
        """Return [..., head_dim] in fp32: each position's cosines, then its sines."""
        angles = positions[..., None].float() * self.frequencies.to(positions.device)
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * self.scale
