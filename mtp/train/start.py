"""A head's starting point: the best linear guess of the base's next state, and copying."""

from dataclasses import replace

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from mtp.checkpoint.base import fields_from_base, shared_matrices
from mtp.checkpoint.settings import block_fields
from mtp.head.config import HeadConfig
from mtp.head.module import Head
from mtp.train.copying import ridge, start_copying
from mtp.train.corpus import Rows

# So large that most of a key doesn't turn within a prompt, and matches by content at any distance.
ROPE_THETA = 1e12
_FROM_WEIGHTS = ("embedding_scale", "base_model", "base_fingerprint")
_RIDGE = 0.02


def head_config(base_config: PreTrainedConfig, vocab_size: int, hidden_size: int) -> HeadConfig:
    """Return the shape of a new head for a base with this text config."""
    fields = block_fields(base_config, vocab_size, hidden_size)
    fields["rope_parameters"] = {"rope_type": "default", "rope_theta": ROPE_THETA}
    return HeadConfig(**fields)


def new_head(base: PreTrainedModel) -> Head:
    """Return an untrained fp32 head for the base."""
    embeddings, output = shared_matrices(base)
    shape = head_config(base.config.get_text_config(), *output.shape)
    fields = fields_from_base(base, (embeddings, output))
    config = replace(shape, **{name: fields[name] for name in _FROM_WEIGHTS})
    wide = output.float()
    return Head(config, wide if embeddings is output else embeddings.float(), wide)


@torch.no_grad()
def start_from_regression(head: Head, sample: list[Rows]) -> None:
    """Fit the projection by ridge regression, and start the block with copying alone."""
    layer, size = head.layer_at(0), head.config.hidden_size
    embeds = torch.cat([head.embed(rows.tokens[:, 1:]).flatten(0, 1) for rows in sample])
    hidden = torch.cat([rows.hidden[:, :-1].flatten(0, 1) for rows in sample])
    following = torch.cat([rows.hidden[:, 1:].flatten(0, 1) for rows in sample])

    # A few channels are far larger than the rest. The gains even them out, and restore them.
    channels = hidden.square().mean(0).sqrt().clamp(min=1e-6)
    layer.hidden_gain.copy_(channels.square().mean().sqrt() / channels)
    normed = [torch.rms_norm(x, [size], eps=head.config.rms_norm_eps) for x in (embeds, hidden)]
    inputs = torch.cat([normed[0], normed[1] * layer.hidden_gain], dim=1)
    layer.projection.copy_(ridge(inputs, following / channels, _RIDGE))
    head.final_gain.copy_(channels * (inputs @ layer.projection.T).square().mean().sqrt())
    layer.attention_out.zero_()
    layer.down.zero_()

    before = torch.cat([rows.tokens[:, :-1].flatten() for rows in sample])
    earlier = torch.rms_norm(head.embed(before), [size], eps=head.config.rms_norm_eps)
    start_copying(layer, inputs, normed[0], earlier, head.output[before.unique()] * head.final_gain)
