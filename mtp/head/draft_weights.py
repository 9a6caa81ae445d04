"""The weights that drafting reads: the head's own, or smaller copies of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, cast

import torch
from torch import Tensor

from mtp.block.rope import Rope
from mtp.block.weights import AttentionWeights, BlockWeights, MlpWeights, tensors_of
from mtp.head.config import HeadConfig
from mtp.head.layer import HeadLayer
from mtp.head.rope import rope_of
from mtp_kernels import quantize_rows
from mtp_kernels.compact import CompactTensor, stored
from mtp_kernels.quantized import QuantizedTensor
from mtp_kernels.settings import Norm, Scoring
from mtp_kernels.weight import Weight, split_rows

if TYPE_CHECKING:
    from mtp.head.transformers_layer import TransformersLayer

_PIECE_ROWS = 2048


class HeadParts(NamedTuple):
    config: HeadConfig
    layers: Sequence[HeadLayer]
    final_gain: Tensor
    base_gain: Tensor | None
    embeddings: Tensor
    output: Tensor
    draft_vocab: Tensor | None


@dataclass(frozen=True)
class LayerWeights:
    norms: tuple[Norm, Norm]  # of the embedding and of the state
    projection: Weight
    block: "BlockWeights | TransformersLayer"


@dataclass(frozen=True, eq=False)
class DraftWeights:
    config: HeadConfig
    dtype: torch.dtype  # the head's, which gains may be wider than
    rope: Rope
    cache_shape: tuple[int, int]  # key/value heads, and their size
    base_gain: Tensor | None
    embeddings: Tensor
    layers: list[LayerWeights]
    final_gain: Tensor | None
    output: Weight  # the rows of the output matrix that the head drafts from
    token_ids: Tensor | None  # of those rows, unless they are all

    def tensors(self) -> Iterator[Tensor | None]:
        yield from (self.embeddings, self.final_gain, *self.output[:3], self.token_ids)
        for layer in self.layers:
            yield from (*(norm.gain for norm in layer.norms), *layer.projection[:3])
            yield from tensors_of(layer.block)


def prepare_weights(head: HeadParts) -> DraftWeights:
    config, rope = head.config, rope_of(head.config)
    return DraftWeights(
        config=config,
        dtype=head.final_gain.dtype,
        rope=rope,
        cache_shape=_cache_shape(head.layers[0], rope),
        base_gain=head.base_gain,
        embeddings=head.embeddings,
        layers=[_layer(layer, config) for layer in head.layers],
        final_gain=_gain(config, head.final_gain) if config.final_norm else None,
        output=_output(head),
        token_ids=head.draft_vocab,
    )


def state_of(head: HeadParts) -> object:
    """Return a value that changes when `prepare_weights` would give something else.

    Writes under inference mode, or through `.data`, count no version. So what drafting copies is
    also told by its values: by the sum of every row, or for the output matrix, which is too large
    to read at each call, by one value of every row and column.
    """
    config = head.config
    copied: list[Tensor] = [head.final_gain]
    for layer in head.layers:
        for weight in layer.parameters(recurse=False):
            if weight.ndim == 1 or config.draft_int8:
                copied += [weight] if weight.ndim == 1 else [weight[0], weight.sum(1)]
    ids, output = head.draft_vocab, head.output
    copied += [] if ids is None else [ids]
    if not isinstance(output, CompactTensor):  # That is read-only.
        if ids is not None:
            copied += [output[ids[0]], output[ids, 0]]
        elif config.draft_int8:
            copied += [output[0], output[:, 0]]
    values = torch.cat([part.float() for part in copied]).cpu().numpy().tobytes()
    own = (t for layer in head.layers for t in (*layer.parameters(), *layer.buffers()))
    tensors = [stored(t) for t in (*own, *head[2:]) if t is not None]
    versions = [(t.data_ptr(), t.dtype, 0 if t.is_inference() else t._version) for t in tensors]
    return config, versions, values


def _cache_shape(layer: HeadLayer, rope: Rope) -> tuple[int, int]:
    config = layer.config
    if config.block_config is None:
        return config.num_key_value_heads, config.head_dim
    x = layer.projection.new_zeros(1, 1, config.hidden_size)
    _, keys, values = layer.attention_inputs(x, rope.cos_sin(x[..., 0]))
    return keys.shape[1], max(keys.shape[3], values.shape[3])


def _layer(layer: HeadLayer, config: HeadConfig) -> LayerWeights:
    norms = _norm(config, layer.embed_gain), _norm(config, layer.hidden_gain)
    is_fused = config.block_config is None
    block = _block(layer, config) if is_fused else cast("TransformersLayer", layer)
    return LayerWeights(norms, _weight(config, layer.projection), block)


def _block(layer: HeadLayer, config: HeadConfig) -> BlockWeights:
    parts, biases = (split_rows(rows, config.qkv_sizes) for rows in (layer.qkv, layer.qkv_bias))
    attention = AttentionWeights(
        qkv=tuple(_weight(config, cast(Tensor, m), b) for m, b in zip(parts, biases, strict=True)),
        out=_weight(config, layer.attention_out),
        interleaved=config.rope_interleaved,
        query_gain=_gain(config, layer.query_gain),
        key_gain=_gain(config, layer.key_gain),
        scoring=Scoring(is_gated=config.attention_gate),
    )
    gate_up = tuple(_weight(config, half) for half in layer.gate_up.chunk(2))
    mlp = MlpWeights(gate_up, _weight(config, layer.down))
    norms = _norm(config, layer.attention_gain), _norm(config, layer.mlp_gain)
    return BlockWeights(norms[0], attention, norms[1], mlp)


def _gain(config: HeadConfig, gain: Tensor | None) -> Tensor | None:
    return None if gain is None else config.gain(gain.detach())


def _norm(config: HeadConfig, gain: Tensor) -> Norm:
    return Norm(_gain(config, gain), config.rms_norm_eps)


def _weight(config: HeadConfig, matrix: Tensor, bias: Tensor | None = None) -> Weight:
    """Detached, it keeps a graph's memory alive even if the parameter is given another."""
    data, scale = quantize_rows(matrix) if config.draft_int8 else (matrix.detach(), None)
    return Weight(data, scale, bias)


def _output(head: HeadParts) -> Weight:
    ids, output = head.draft_vocab, head.output
    if isinstance(output, QuantizedTensor) or not head.config.draft_int8:
        if ids is None:
            return Weight(output)
        return Weight(output.select_rows(ids) if isinstance(output, CompactTensor) else output[ids])
    if ids is None:
        ids = torch.arange(len(output), device=output.device)
    pieces = ids.split(_PIECE_ROWS)
    # What all rows have in common shifts every logit alike, and would use up int8's range.
    common = output[pieces[0]].float().mean(0) if head.config.logit_cap is None else 0.0
    values, scales = zip(*(quantize_rows(output[p] - common) for p in pieces), strict=True)
    return Weight(torch.cat(values), torch.cat(scales))
