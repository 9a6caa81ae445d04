"""The weights that drafting reads: the head's own, or smaller copies of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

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

_PIECE_ROWS = 2048


@dataclass(frozen=True)
class LayerWeights:
    embed_gain: Tensor
    hidden_gain: Tensor
    projection: Projection
    block: BlockWeights


@dataclass(frozen=True, eq=False)
class DraftWeights:
    config: HeadConfig
    rope: Rope
    embeddings: Tensor
    layers: list[LayerWeights]
    final_gain: Tensor | None
    output: Projection  # the rows of the output matrix that the head drafts from
    token_ids: Tensor | None  # of those rows, unless they are all


def prepare_weights(head: "Head") -> DraftWeights:
    config = head.config
    layers = [_layer(head.layer_at(index), config) for index in range(len(head.layers))]
    final_gain = head.final_gain if config.final_norm else None
    output = _output(head), head.draft_vocab
    return DraftWeights(config, rope_of(config), head.embeddings, layers, final_gain, *output)


def _layer(layer: HeadLayer, config: HeadConfig) -> LayerWeights:
    def projection(
        weight: Tensor, sizes: Sequence[int] = (), bias: Tensor | None = None
    ) -> Projection:
        values, scale = quantize_rows(weight) if config.draft_int8 else (weight, None)
        sizes = sizes or [len(weight)]
        biases = (None,) * len(sizes) if bias is None else tuple(bias.split_with_sizes(sizes))
        return Projection(tuple(values.split_with_sizes(sizes)), biases, scale)

    block = BlockWeights(
        attention_gain=layer.attention_gain,
        qkv=projection(layer.qkv, config.qkv_sizes, layer.qkv_bias),
        attention_out=projection(layer.attention_out),
        mlp_gain=layer.mlp_gain,
        gate_up=projection(layer.gate_up, [config.intermediate_size] * 2),
        down=projection(layer.down),
        eps=config.rms_norm_eps,
        interleaved=config.rope_interleaved,
    )
    return LayerWeights(layer.embed_gain, layer.hidden_gain, projection(layer.projection), block)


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
