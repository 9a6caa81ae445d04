"""One MTP layer: two norms, the concat projection and a decoder block."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtp.head.config import HeadConfig
from mtp_kernels import norm_concat_linear
from mtp_kernels.backend import Backend
from mtp_kernels.rope import rotate
from mtp_kernels.torch_norm import rms_norm


def undo_norm(states: Tensor, gain: Tensor | None) -> Tensor:
    """Return what went into an RMSNorm, but for its scale, which the head's own norm removes."""
    return states if gain is None else (states / gain.where(gain != 0, torch.inf)).to(states.dtype)


class HeadLayer(nn.Module):
    """The stages around attention are separate, since training and `Head` attend differently."""

    def __init__(self, config: HeadConfig, like: Tensor) -> None:
        super().__init__()
        self.config = config
        size = config.hidden_size
        self.embed_gain = self._new(like, size)
        self.hidden_gain = self._new(like, size)
        self.projection = self._new(like, size, 2 * size)
        self._add_block(like)

    def _add_block(self, like: Tensor) -> None:
        config, new = self.config, partial(self._new, like)
        size, inner = config.hidden_size, config.intermediate_size
        self.attention_gain = new(size)
        self.qkv = new(sum(config.qkv_sizes), size)
        self.qkv_bias = nn.Parameter(like.new_zeros(len(self.qkv))) if config.qkv_bias else None
        self.query_gain = new(config.head_dim) if config.qk_norm else None
        self.key_gain = new(config.head_dim) if config.qk_norm else None
        self.attention_out = new(size, config.attention_size)
        self.mlp_gain = new(size)
        self.gate_up = new(2 * inner, size)
        self.down = new(size, inner)

    def _new(self, like: Tensor, *shape: int) -> nn.Parameter:
        """Return a gain of one, or random matrices."""
        if len(shape) == 1:
            return nn.Parameter(like.new_full(shape, 0 if self.config.zero_centered_gains else 1))
        return nn.Parameter(like.new_empty(shape).normal_(std=0.5 * shape[-1] ** -0.5))

    def project(
        self, embeds: Tensor, hidden: Tensor, positions: Tensor, backend: Backend
    ) -> Tensor:
        """Join embeddings and hidden states, each [batch, seq, H], into the block's input."""
        return norm_concat_linear(
            embeds,
            hidden,
            self.config.gain(self.embed_gain),
            self.config.gain(self.hidden_gain),
            self.projection,
            self.config.rms_norm_eps,
            positions if self.config.zero_first_embedding else None,
            backend,
        )

    def attention_inputs(self, x: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return rotated queries and keys, and values, each [batch, heads, seq, head_dim]."""
        config = self.config
        qkv = F.linear(self._norm(x, self.attention_gain), self.qkv, self.qkv_bias)
        q, k, v = (t.unflatten(-1, (-1, config.head_dim)) for t in qkv.split(config.qkv_sizes, -1))
        if config.attention_gate:
            q = q[..., ::2, :]
        q, k = self._norm(q, self.query_gain), self._norm(k, self.key_gain)
        q, k = (rotate(t, cos_sin, config.rope_interleaved) for t in (q, k))
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """Add attention's result [batch, heads, seq, head_dim] to x, and then the MLP's."""
        attended = attended.transpose(1, 2).flatten(2)
        if self.config.attention_gate:
            bias = None if self.qkv_bias is None else self._gate_rows(self.qkv_bias)
            gates = F.linear(self._norm(x, self.attention_gain), self._gate_rows(self.qkv), bias)
            attended = attended * gates.sigmoid()
        x = x + F.linear(attended, self.attention_out)
        gate, up = F.linear(self._norm(x, self.mlp_gain), self.gate_up).chunk(2, dim=-1)
        return x + F.linear(F.silu(gate) * up, self.down)

    def _gate_rows(self, stacked: Tensor) -> Tensor:
        queries = stacked[: self.config.qkv_sizes[0]]
        return torch.unflatten(queries, 0, (-1, 2, self.config.head_dim))[:, 1].flatten(0, 1)

    def _norm(self, x: Tensor, gain: Tensor | None) -> Tensor:
        return x if gain is None else rms_norm(x, self.config.gain(gain), self.config.rms_norm_eps)
