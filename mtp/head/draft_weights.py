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
from mtp.head.layer_reader import HeadReader, block_family, drafts_eagerly
from mtp.head.rope import rope_of
from mtp.head.rounding import Rounding
from mtp_kernels import quantize_rows
from mtp_kernels.compact import CompactTensor, stored
from mtp_kernels.formats import Format
from mtp_kernels.quantized import QuantizedTensor
from mtp_kernels.settings import Norm, Scoring
from mtp_kernels.weight import Weight, split_rows

if TYPE_CHECKING:
    from mtp.head.transformers_layer import TransformersLayer

_PIECE_ROWS = 2048
_MOST_SUMMED = 1 << 20  # weights of a matrix that is read whole at each call


class HeadParts(NamedTuple):
    config: HeadConfig
    layers: Sequence[HeadLayer]
    final_gain: Tensor
    base_gain: Tensor | None
    embeddings: Tensor
    output: Tensor
    draft_vocab: Tensor | None
    draft_format: Format | None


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
        layers=[_layer(layer, config, _rounding(head)) for layer in head.layers],
        final_gain=_gain(config, head.final_gain) if config.final_norm else None,
        output=_output(head),
        token_ids=head.draft_vocab,
    )


def state_of(head: HeadParts) -> object:
    """Return a value that changes when `prepare_weights` would give something else.

    Writes under inference mode, or through `.data`, count no version. So what drafting copies is
    also told by some of its values, unless it is compact and so read-only.
    """
    config, rounds = head.config, _rounding(head).copies
    copied: list[Tensor] = [head.final_gain]
    for weight in (weight for layer in head.layers for weight in layer.parameters()):
        if (rounds or weight.ndim == 1) and not isinstance(weight, CompactTensor):
            copied += _samples(weight)
    ids, output = head.draft_vocab, head.output
    copied += [] if ids is None else [ids]
    if not isinstance(output, CompactTensor):
        if ids is not None:
            copied += [output[ids[0]], output[ids, 0]]
        elif config.draft_int8:
            copied += _edges(output)
    values = torch.cat([part.float() for part in copied]).cpu().numpy().tobytes()
    own = (t for layer in head.layers for t in (*layer.parameters(), *layer.buffers()))
    tensors = [stored(t) for t in (*own, *head[2:]) if isinstance(t, Tensor)]
    versions = [(t.data_ptr(), t.dtype, 0 if t.is_inference() else t._version) for t in tensors]
    return config, head.draft_format, versions, values


def _samples(weight: Tensor) -> list[Tensor]:
    is_small = weight.ndim > 1 and weight.numel() <= _MOST_SUMMED
    return _edges(weight) + ([weight.sum(-1).flatten()] if is_small else [])


def _edges(weight: Tensor) -> list[Tensor]:
    """Return one value of every row, column and expert."""
    corner = (0,) * (weight.ndim - 1)
    return [weight.movedim(axis, -1)[corner] for axis in range(weight.ndim)]


def _rounding(head: HeadParts) -> Rounding:
    return Rounding(head.draft_format, head.config.draft_int8)


def _cache_shape(layer: HeadLayer, rope: Rope) -> tuple[int, int]:
    config = layer.config
    if not drafts_eagerly(config):
        return config.num_key_value_heads, config.head_dim
    x = layer.projection.new_zeros(1, 1, config.hidden_size)
    _, keys, values = layer.attention_inputs(x, rope.cos_sin(x[..., 0]))
    return keys.shape[1], max(keys.shape[3], values.shape[3])


def _layer(layer: HeadLayer, config: HeadConfig, rounding: Rounding) -> LayerWeights:
    norms = _norm(config, layer.embed_gain), _norm(config, layer.hidden_gain)
    block: BlockWeights | TransformersLayer
    if config.block_config is None:
        block = _block(layer, config, rounding)
    elif family := block_family(config):
        block = HeadReader(family, config, rounding).checked_block(layer.block)
    else:
        block = cast("TransformersLayer", layer)
    return LayerWeights(norms, rounding.weight(layer.projection), block)


def _block(layer: HeadLayer, config: HeadConfig, rounding: Rounding) -> BlockWeights:
    parts, biases = (split_rows(rows, config.qkv_sizes) for rows in (layer.qkv, layer.qkv_bias))
    attention = AttentionWeights(
        qkv=tuple(rounding.weight(cast(Tensor, m), b) for m, b in zip(parts, biases, strict=True)),
        out=rounding.weight(layer.attention_out),
        interleaved=config.rope_interleaved,
        query_gain=_gain(config, layer.query_gain),
        key_gain=_gain(config, layer.key_gain),
        scoring=Scoring(is_gated=config.attention_gate),
    )
    halves = split_rows(layer.gate_up, [config.intermediate_size] * 2)
    gate_up = tuple(rounding.weight(cast(Tensor, half)) for half in halves)
    mlp = MlpWeights(gate_up, rounding.weight(layer.down))
    norms = _norm(config, layer.attention_gain), _norm(config, layer.mlp_gain)
    return BlockWeights(norms[0], attention, norms[1], mlp)


def _gain(config: HeadConfig, gain: Tensor | None) -> Tensor | None:
    return None if gain is None else config.gain(gain.detach())


def _norm(config: HeadConfig, gain: Tensor) -> Norm:
    return Norm(_gain(config, gain), config.rms_norm_eps)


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
