"""Rotary position embedding in torch."""

import torch
from torch import Tensor


def rotate(x: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate the first R dimensions of `x` [B, S, heads, D] by `cos_sin` [B, S, R].

    That holds R/2 cosines, then R/2 sines. `interleaved` rotates the pairs (2i, 2i + 1), and not
    (i, i + R/2). The result is computed in the wider of the two dtypes and rounded once to `x`'s.
    """
    if (turned := cos_sin.shape[-1]) < x.shape[-1]:
        return torch.cat([rotate(x[..., :turned], cos_sin, interleaved), x[..., turned:]], -1)
    cos, sin = cos_sin.unsqueeze(-2).chunk(2, -1)
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    pair = (first * cos - second * sin, second * cos + first * sin)
    return torch.stack(pair, -1 if interleaved else -2).flatten(-2).to(x.dtype)
