"""A new head's first weights: the best linear guess of the base's next state, and copying."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from mtp.head.layer import HeadLayer
from mtp.head.module import Head
from mtp.train.corpus.shards import Microbatch
from mtp.train.objective.algebra import mean_square, means, ridge
from mtp.train.objective.copying import start_copying

_RIDGE = 0.02


@torch.no_grad()
def start_from_regression(head: Head, sample: list[Microbatch], copying: bool = True) -> None:
    """Fit the projection by ridge regression, and start the block with copying alone.

    Only the sample's moments are kept, which at a 7B shape is a tenth of its features.
    """
    layer, size = cast(HeadLayer, head.layers[0]), head.config.hidden_size

    def normed(x: Tensor) -> Tensor:
        return torch.rms_norm(x.flatten(0, 1).float(), [size], eps=head.config.rms_norm_eps)

    # A few channels are far larger than the rest. The gains even them out, and restore them.
    states = (batch.hidden[:, :-1].flatten(0, 1) for batch in sample)
    (squares,) = means((len(x), [x.square().sum(0)]) for x in states)
    channels = squares.sqrt().clamp(min=1e-6)
    layer.hidden_gain.copy_(channels.square().mean().sqrt() / channels)

    def entries() -> Iterator[tuple[Tensor, Tensor]]:
        """Yield what the projection takes, and the normed embeddings of the tokens before."""
        for batch in sample:
            embeds, hidden = head.embed(batch.tokens), normed(batch.hidden[:, :-1])
            inputs = torch.cat([normed(embeds[:, 1:]), hidden * layer.hidden_gain], dim=1)
            yield inputs, normed(embeds[:, :-1])

    following = (batch.hidden[:, 1:].flatten(0, 1) / channels for batch in sample)
    pairs = zip(entries(), following, strict=True)
    gram, cross = means((len(x), [x.T @ x, x.T @ y]) for (x, _), y in pairs)
    layer.projection.copy_(ridge(gram, cross, _RIDGE))
    head.final_gain.copy_(channels * mean_square(layer.projection, gram).sqrt())
    layer.attention_out.zero_()
    layer.down.zero_()
    if copying:
        seen = torch.cat([batch.tokens[:, :-1].flatten() for batch in sample]).unique()
        start_copying(layer, entries, gram, head.output[seen].float() * head.final_gain)
