"""A head's starting point: the best linear guess of the base's next state."""

import torch
from transformers import PreTrainedModel

from mtp.checkpoint.base import fields_from_base, shared_matrices
from mtp.head.config import STATIC_ROPE_TYPES, HeadConfig
from mtp.head.module import Head
from mtp.train.corpus import Rows

_RIDGE = 0.02


def new_head(base: PreTrainedModel) -> Head:
    """Return an untrained fp32 head shaped like one of the base's blocks."""
    embeddings, output = shared_matrices(base)
    fields = fields_from_base(base, (embeddings, output))
    rope = fields["rope_parameters"]
    if rope.get("rope_type") not in STATIC_ROPE_TYPES or rope.get("partial_rotary_factor", 1) != 1:
        del fields["rope_parameters"]  # The head learns with whichever RoPE it is given.
    wide = output.float()
    return Head(HeadConfig(**fields), wide if embeddings is output else embeddings.float(), wide)


@torch.no_grad()
def start_from_regression(head: Head, sample: list[Rows]) -> None:
    """Fit the projection by ridge regression, and make the block start as the identity."""
    layer, size = head.layer_at(0), head.config.hidden_size
    embeds = torch.cat([head.embed(rows.tokens[:, 1:]).flatten(0, 1) for rows in sample])
    hidden = torch.cat([rows.hidden[:, :-1].flatten(0, 1) for rows in sample])
    following = torch.cat([rows.hidden[:, 1:].flatten(0, 1) for rows in sample])

    # A few channels are far larger than the rest. The gains even them out, and restore them.
    channels = hidden.square().mean(0).sqrt().clamp(min=1e-6)
    layer.hidden_gain.copy_(channels.square().mean().sqrt() / channels)
    normed = [torch.rms_norm(x, [size], eps=head.config.rms_norm_eps) for x in (embeds, hidden)]
    inputs = torch.cat([normed[0], normed[1] * layer.hidden_gain], dim=1)
    gram = inputs.T @ inputs
    gram.diagonal().add_(_RIDGE * len(inputs))
    layer.projection.copy_(torch.linalg.solve(gram, inputs.T @ (following / channels)).T)
    head.final_gain.copy_(channels * (inputs @ layer.projection.T).square().mean().sqrt())
    layer.attention_out.zero_()
    layer.down.zero_()
