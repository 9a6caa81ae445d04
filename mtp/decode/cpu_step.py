"""The draft step for fp32 on a CPU, where each torch operation costs as much as a small matrix."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp.decode.draft_weights import Matrix, layer_matrices, output_matrix
from mtp.head.cache import HeadCache
from mtp.head.layer import HeadLayer
from mtp.head.module import Head
from mtp_kernels import cache_attention
from mtp_kernels.cpu_int8 import Int8Linear
from mtp_kernels.cpu_linear import LinearTuner

_FEW_ROWS = 32
_SLAB_ROWS = 1024


class _Norm:
    """RMSNorm in four operations, where torch's own takes seven on a CPU."""

    def __init__(self, gain: Tensor, eps: float) -> None:
        size = gain.shape[-1]
        self._gain, self._floor = gain * math.sqrt(size), torch.tensor(math.sqrt(size * eps))

    def __call__(self, x: Tensor) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(self._floor)
        return (x * self._gain).div_(length)


def _linear(matrix: Matrix, tuner: LinearTuner) -> Callable[[Tensor], Tensor]:
    if matrix.scale is None:
        return partial(tuner, weight=matrix.values.contiguous())
    whole = Int8Linear(matrix.values, matrix.scale)
    slabs = zip(matrix.values.split(_SLAB_ROWS), matrix.scale.split(_SLAB_ROWS), strict=True)
    parts = [Int8Linear(values, scale) for values, scale in slabs]

    def product(x: Tensor) -> Tensor:
        # For many rows the weight is widened, which takes thrice as long if it leaves the cache.
        return whole(x) if len(x) <= _FEW_ROWS else torch.cat([part(x) for part in parts], dim=1)

    return product


class _Layer:
    def __init__(self, layer: HeadLayer, int8: bool, tuner: LinearTuner) -> None:
        matrices, eps = layer_matrices(layer, int8), layer.config.rms_norm_eps
        self.input_norms = _Norm(torch.stack([layer.embed_gain, layer.hidden_gain]), eps)
        self.projection = _linear(matrices.projection, tuner)
        self.attention_norm = _Norm(layer.attention_gain, eps)
        self.qkv, self.qkv_bias = _linear(matrices.qkv, tuner), layer.qkv_bias
        self.attention_out = _linear(matrices.attention_out, tuner)
        self.mlp_norm = _Norm(layer.mlp_gain, eps)
        self.gate_up = _linear(matrices.gate_up, tuner)
        self.down = _linear(matrices.down, tuner)


class CpuStep:
    """Computes what `KernelStep` does, in fewer operations and without checking arguments."""

    def __init__(self, head: Head) -> None:
        self._config = config = head.config
        tuner = LinearTuner()
        self._layers = [
            _Layer(head.layer_at(index), config.draft_int8, tuner)
            for index in range(len(head.layers))
        ]
        self._final_norm = _Norm(head.final_gain, config.rms_norm_eps)
        self._output, self._token_ids = _linear(output_matrix(head), tuner), head.draft_vocab

    def enter(
        self, index: int, embeds: Tensor, hidden: Tensor, positions: Tensor, cache: HeadCache
    ) -> tuple[Tensor, Tensor]:
        config, layer = self._config, self._layers[index]
        batch, count = positions.shape
        if config.zero_first_embedding:
            embeds = embeds.masked_fill(positions[..., None] == 0, 0)
        joined = layer.input_norms(torch.stack([embeds, hidden], dim=2))
        x = layer.projection(joined.view(batch * count, -1))
        qkv = layer.qkv(layer.attention_norm(x))
        if layer.qkv_bias is not None:
            qkv += layer.qkv_bias
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        qkv = qkv.view(batch, count, -1, config.head_dim)
        turned = self._rotate(qkv[:, :, : heads + kv_heads], cache.cos_sin[positions[..., None]])
        # Padding, at position -1, lands in the last slot, which the drafter keeps spare.
        slots = (torch.arange(batch)[:, None], slice(None), positions)
        cache.keys[index][slots] = turned[:, :, heads:]
        cache.values[index][slots] = qkv[:, :, -kv_heads:]
        return x.view(batch, count, -1), turned[:, :, :heads]

    def finish(
        self, index: int, x: Tensor, q: Tensor, positions: Tensor, cache: HeadCache
    ) -> Tensor:
        layer = self._layers[index]
        seen = self._attend(q, cache.keys[index], cache.values[index], positions)
        out = layer.attention_out(seen.flatten(0, 1)).add_(x.flatten(0, 1))
        gate, up = layer.gate_up(layer.mlp_norm(out)).chunk(2, dim=-1)
        return layer.down(F.silu(gate).mul_(up)).add_(out).view(x.shape)

    def logits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the head's output for the block's, and its logits over the draft vocabulary."""
        output = self._final_norm(x) if self._config.final_norm else x
        return output, self._config.scale_logits(self._output(output[:, 0]))

    def pick(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        output, logits = self.logits(x)
        confidence, row = logits.softmax(-1).max(-1, keepdim=True)
        return output, row if self._token_ids is None else self._token_ids.take(row), confidence

    def _rotate(self, x: Tensor, cos_sin: Tensor) -> Tensor:
        """Rotate by a complex product. Queries and keys both come out as interleaved pairs."""
        turn = torch.complex(*cos_sin.chunk(2, dim=-1))
        if self._config.rope_interleaved:
            pairs = x.view(torch.complex64)
        else:
            pairs = torch.complex(*x.chunk(2, dim=-1))
        return (pairs * turn).view(torch.float32)

    @staticmethod
    def _attend(q: Tensor, keys: Tensor, values: Tensor, positions: Tensor) -> Tensor:
        batch, count = positions.shape
        if count > 1:
            return cache_attention(q, keys, values, positions, backend="torch")
        length = max(int(positions.max()), 0) + 1
        visible = None
        if batch > 1:
            visible = torch.arange(length) <= positions.clamp_min(0)[:, :, None, None]
        # A group's heads become the queries of one head, so that the cache is read once.
        grouped = q.view(batch, keys.shape[1], -1, keys.shape[3])
        keys, values = keys[:, :, :length], values[:, :, :length]
        return F.scaled_dot_product_attention(grouped, keys, values, visible).reshape(batch, 1, -1)
