"""Keeping a head on its base's present matrices, as after `load_state_dict(assign=True)`."""

import warnings
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mtp.checkpoint.base import final_norm, norm_layer, shared_matrices
from mtp.errors import CheckpointError
from mtp.head.module import Head
from mtp_kernels.compact import stored


class Follower:
    """A head calls it before using the base's matrices. It doesn't keep the base alive."""

    def __init__(self, base: PreTrainedModel) -> None:
        self._base, self._addresses = weakref.ref(base), _addresses(base)

    def __call__(self, head: Head) -> None:
        base = self._base()
        if base is None or (addresses := _addresses(base)) == self._addresses:
            return
        try:
            with torch.inference_mode(False), torch.no_grad():
                _share(base, head)
        except CheckpointError as error:
            warnings.warn(
                f"The model has changed, and the head still drafts from its old matrices: {error}.",
                stacklevel=1,
            )
        self._addresses = addresses


def _addresses(base: PreTrainedModel) -> list[int]:
    layers = base.get_input_embeddings(), base.get_output_embeddings(), norm_layer(base)
    weights: list[Any] = [getattr(layer, "weight", None) for layer in layers]
    weights = [stored(weight) for weight in weights]
    return [w.data_ptr() if type(w) in (Tensor, nn.Parameter) else -1 for w in weights]


def _share(base: PreTrainedModel, head: Head) -> None:
    embeddings, output = shared_matrices(base)
    if output.shape != head.output.shape:
        raise CheckpointError("their size differs; load the head again with mtp.load_head(model)")
    is_tied, head.output = embeddings is output, output.detach().to(head.output)
    head.embeddings = head.output if is_tied else embeddings.detach().to(head.output)
    if head.base_gain is not None and (gain := final_norm(base)) is not None:
        head.base_gain = gain.detach().to(head.output)
