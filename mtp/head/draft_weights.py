"""The weights that drafting reads: the head's own, or smaller copies of them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from mtp.block.rope import Rope
from mtp.block.weights import BlockWeights, Projection
from mtp.head.config import HeadConfig
from mtp.head.layer import HeadLayer
from mtp.head.rope import rope_of
from mtp_kernels import quantize_rows

if TYPE_CHECKING:
    from mtp.head.module import Head
    from mtp.head.transformers_layer import TransformersLayer

_PIECE_ROWS = 2048


@dataclass(frozen=True)
class LayerWeights:
    embed_gain: Tensor
    hidden_gain: Tensor
    projection: Projection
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
    output: Projection  # the rows of the output matrix that the head drafts from
    token_ids: Tensor | None  # of those rows, unless they are all


def prepare_weights(head: "Head") -> DraftWeights:
    config, rope = head.config, rope_of(head.config)
    return DraftWeights(
        config=config,
        dtype=head.final_gain.dtype,
        rope=rope,
        cache_shape=_cache_shape(head.layer_at(0), rope),
        base_gain=head.base_gain,
        embeddings=head.embeddings,
        layers=[_layer(head.layer_at(index), config) for index in range(len(head.layers))],
        final_gain=config.gain(head.final_gain) if config.final_norm else None,
        output=_output(head),
        token_ids=head.draft_vocab,
    )


def state_of(head: "Head") -> object:
    """Return a value that changes when `prepare_weights` would give something else.

    Writes under inference mode, or through `.data`, count no version. So what drafting copies is
    also told by its values: by the sum of every row, or for the output matrix, which is too large
    to read at each call, by one value of every row and column.
    """
    config = head.config
    copied: list[Tensor] = [head.final_gain]
    for layer in map(head.layer_at, range(len(head.layers))):
        for name, own in layer.named_parameters(recurse=False):
            is_copy = config.draft_int8 or (name == "qkv" and config.attention_gate)
            copied += [own] if own.ndim == 1 else [own[0], own.sum(1)] if is_copy else []
    if (ids := head.draft_vocab) is not None:
        copied += [ids, head.output[ids[0]], head.output[ids, 0]]
    elif config.draft_int8:
        copied += [head.output[0], head.output[:, 0]]
    values = torch.cat([part.float() for part in copied]).cpu().numpy().tobytes()
    tensors = [*head.parameters(), *head.buffers()]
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
    gains = config.gain(layer.embed_gain), config.gain(layer.hidden_gain)
    is_fused = config.block_config is None
    block = _block(layer, config) if is_fused else cast("TransformersLayer", layer)
    return LayerWeights(*gains, _projection(config, (layer.projection,)), block)


def _block(layer: HeadLayer, config: HeadConfig) -> BlockWeights:
    weights = layer.split_qkv(layer.qkv)
    biases = () if layer.qkv_bias is None else layer.split_qkv(layer.qkv_bias)
    return BlockWeights(
        attention_gain=config.gain(layer.attention_gain),
        qkv=_projection(config, weights[:3], biases[:3]),
        query_gain=None if layer.query_gain is None else config.gain(layer.query_gain),
        key_gain=None if layer.key_gain is None else config.gain(layer.key_gain),
        attention_gate=_projection(config, weights[3:], biases[3:]) if weights[3:] else None,
        attention_out=_projection(config, (layer.attention_out,)),
        mlp_gain=config.gain(layer.mlp_gain),
        gate_up=_projection(config, layer.gate_up.chunk(2)),
        down=_projection(config, (layer.down,)),
        eps=config.rms_norm_eps,
        interleaved=config.rope_interleaved,
    )


def _projection(
    config: HeadConfig, weights: tuple[Tensor, ...], biases: tuple[Tensor | None, ...] = ()
) -> Projection:
    biases = biases or (None,) * len(weights)
    if not config.draft_int8:
        return Projection(weights, biases)
    values, scales = zip(*map(quantize_rows, weights), strict=True)
    return Projection(values, biases, torch.cat(scales))


def _output(head: "Head") -> Projection:
    ids = head.draft_vocab
    if not head.config.draft_int8:
        return Projection((head.output if ids is None else head.output[ids],), (None,))
    if ids is None:
        ids = torch.arange(len(head.output), device=head.output.device)
    pieces = ids.split(_PIECE_ROWS)
    # What all rows have in common shifts every logit alike, and would use up int8's range.
    common = head.output[pieces[0]].float().mean(0) if head.config.logit_cap is None else 0.0
    values, scales = zip(*(quantize_rows(head.output[p] - common) for p in pieces), strict=True)
    return Projection((torch.cat(values),), (None,), torch.cat(scales))
