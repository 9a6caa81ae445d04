"""A gated delta layer's projections in llama.cpp's order, where quantised blocks must stay so."""

import torch
from torch import Tensor, nn

from mtp.model.linear import QuantizedLinear
from mtp_kernels.compact import CompactTensor


class TiledLinear(QuantizedLinear):
    """Its weight's columns have each key head's first value head, then each one's second."""

    def __init__(self, weight: CompactTensor, key_heads: int, value_dim: int) -> None:
        super().__init__(weight)
        self.key_heads, self.value_dim = key_heads, value_dim

    def forward(self, input: Tensor) -> Tensor:
        heads = torch.unflatten(input, -1, (self.key_heads, -1, self.value_dim))
        return super().forward(heads.transpose(-3, -2).flatten(-3))


class SplitProjection(nn.Module):
    """Qwen3-Next's `in_proj_qkvz` as two matrices, which may differ in format."""

    def __init__(self, qkv: nn.Linear, z: nn.Linear, key_heads: int) -> None:
        """`qkv` has all queries, then all keys, then all values."""
        super().__init__()
        self.qkv, self.z, self.key_heads = qkv, z, key_heads

    def forward(self, input: Tensor) -> Tensor:
        qkv, z = self.qkv(input), self.z(input)
        keys = (qkv.shape[-1] - z.shape[-1]) // 2
        parts = *qkv.split([keys, keys, z.shape[-1]], -1), z
        return torch.cat([p.unflatten(-1, (self.key_heads, -1)) for p in parts], -1).flatten(-2)
