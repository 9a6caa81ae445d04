"""The matrices that drafting reads: the head's own, or smaller copies of them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mtp.head.layer import HeadLayer
from mtp.head.module import Head
from mtp_kernels import quantize_rows

_PIECE_ROWS = 2048


@dataclass(frozen=True)
class Matrix:
    values: Tensor
    scale: Tensor | None = None  # one per row, if the values are int8


@dataclass(frozen=True)
class LayerMatrices:
    projection: Matrix
    qkv: Matrix
    attention_out: Matrix
    gate_up: Matrix
    down: Matrix


def layer_matrices(layer: HeadLayer, int8: bool) -> LayerMatrices:
    weights = (layer.projection, layer.qkv, layer.attention_out, layer.gate_up, layer.down)
    return LayerMatrices(*(Matrix(*quantize_rows(w)) if int8 else Matrix(w) for w in weights))


def output_matrix(head: Head) -> Matrix:
    """Return the rows of the output matrix that the head drafts from."""
    ids = head.draft_vocab
    if not head.config.draft_int8:
        return Matrix(head.output if ids is None else head.output[ids])
    if ids is None:
        ids = torch.arange(len(head.output), device=head.output.device)
    pieces = ids.split(_PIECE_ROWS)
    # What all rows have in common shifts every logit alike, and would use up int8's range.
    common = head.output[pieces[0]].float().mean(0) if head.config.logit_cap is None else 0.0
    values, scales = zip(*(quantize_rows(head.output[p] - common) for p in pieces), strict=True)
    return Matrix(torch.cat(values), torch.cat(scales))
