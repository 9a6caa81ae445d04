"""One MTP layer: two norms, the concat projection and a Llama decoder block."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mtp.head.config import HeadConfig
from mtp_kernels import norm_concat_linear
from mtp_kernels.backend import Backend
from mtp_kernels.rope import rotate


def undo_norm(states: Tensor, gain: Tensor | None) -> Tensor:
    """Return what went into an RMSNorm, but for its scale, which the head's own norm removes."""
    return states if gain is None else (states / gain.where(gain != 0, torch.inf)).to(states.dtype)


class HeadLayer(nn.Module):
    """The stages around attention are separate, since training and `Head` attend differently."""

    def __init__(self, config: HeadConfig, like: Tensor) -> None:
        super().__init__()
        self.config = config
        size, inner = config.hidden_size, config.intermediate_size

        def gain() -> nn.Parameter:
            return nn.Parameter(like.new_ones(size))

        def matrix(outputs: int, inputs: int) -> nn.Parameter:
            return nn.Parameter(like.new_empty(outputs, inputs).normal_(std=0.5 * inputs**-0.5))

        self.embed_gain = gain()
        self.hidden_gain = gain()
        self.projection = matrix(size, 2 * size)
        self.attention_gain = gain()
        self.qkv = matrix(sum(config.qkv_sizes), size)
        self.qkv_bias = nn.Parameter(like.new_zeros(len(self.qkv))) if config.qkv_bias else None
        self.attention_out = matrix(size, config.qkv_sizes[0])
        self.mlp_gain = gain()
        self.gate_up = matrix(2 * inner, size)
        self.down = matrix(size, inner)

    def project(
        self, embeds: Tensor, hidden: Tensor, positions: Tensor, backend: Backend
    ) -> Tensor:
        """Join embeddings and hidden states, each [batch, seq, H], into the block's input."""
        return norm_concat_linear(
            embeds,
            hidden,
            self.embed_gain,
            self.hidden_gain,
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
        q, k = (rotate(t, cos_sin, config.rope_interleaved) for t in (q, k))
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        """Add attention's result [batch, heads, seq, head_dim] to x, and then the MLP's."""
        x = x + F.linear(attended.transpose(1, 2).flatten(2), self.attention_out)
        gate, up = F.linear(self._norm(x, self.mlp_gain), self.gate_up).chunk(2, dim=-1)
        return x + F.linear(F.silu(gate) * up, self.down)

    def _norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return torch.rms_norm(x, gain.shape, gain, self.config.rms_norm_eps)
