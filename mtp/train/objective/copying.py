"""Attention that copies from the start: it finds the current token earlier on, and reads the next.

Gradient descent finds this circuit slowly in one layer, because an entry's key has to tell the
token before its own, of which the base's state holds only traces. Linear algebra finds it at once.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from mtp.head.layer import HeadLayer
from mtp.train.objective.algebra import eigh, mean_square, means, ridge, singular_vectors

Entries = Callable[[], Iterator[tuple[Tensor, Tensor]]]

_FAST_PAIRS = 4  # RoPE turns these of a head's dimensions too fast for them to match by content.
_CODE_SHARE = 0.21  # of the block's input, at most
_CODE_SCALE = 0.7
_SHARPNESS = 0.17
_OUTPUT_SCALE = 0.2
_WHITENING_FLOOR = 0.02
_RIDGE = 0.003


def start_copying(layer: HeadLayer, entries: Entries, gram: Tensor, readout: Tensor) -> None:
    """Make the first query head of each key/value group copy.

    `entries` goes through a sample. It yields what the projection takes [n, 2H], which starts with
    the tokens' normed embeddings, and those of the tokens before [n, H]. `gram` is the first's
    mean `x.T @ x`. Rows of `readout` turn the block's output into the logits of typical tokens.
    """
    config = layer.config
    size, groups, head_dim = config.hidden_size, config.num_key_value_heads, config.head_dim
    width = max(1, min(head_dim - 2 * _FAST_PAIRS, int(_CODE_SHARE * size)))
    code_size = max(width, min(int(_CODE_SHARE * size), groups * width))
    mean, earlier_mean, cross, earlier_gram = means(
        (len(x), [x.sum(0), y.sum(0), x.T @ y, y.T @ y]) for x, y in entries()
    )
    covariance = gram - mean.outer(mean)
    left, right = (
        _whitening(covariance),
        _whitening(earlier_gram - earlier_mean.outer(earlier_mean)),
    )
    # The leading canonical directions of an entry and the token before it.
    u, v = singular_vectors(left.T @ (cross - mean.outer(earlier_mean)) @ right)
    to_key, to_query = left @ u[:, :code_size], right @ v[:, :code_size]
    del left, right, u, v, cross, earlier_gram

    # The keys' code takes the place of the directions that move the logits least.
    directions = eigh(readout.T.cov(correction=0))[1]
    quiet, scale = directions[:, :code_size], mean_square(layer.projection, gram).sqrt()
    code = _CODE_SCALE * scale * ridge(gram, covariance @ to_key, _RIDGE)
    layer.projection.add_(quiet @ (code - quiet.T @ layer.projection))
    pairs = (
        (torch.rms_norm(x @ layer.projection.T, [size], eps=config.rms_norm_eps), x - mean)
        for x, _ in entries()
    )
    block_gram, to_inputs = means((len(x), [x.T @ x, x.T @ y]) for x, y in pairs)

    # The values carry a token's embedding, along the directions that move the logits most.
    loud = directions.flip(1)[:, torch.arange(groups * head_dim) % size]
    to_embeds, embeds = to_inputs[:, :size], covariance[:size, :size]
    values = mean_square(loud.T, embeds).sqrt()
    targets = torch.cat([to_embeds @ to_query, to_inputs @ to_key, to_embeds @ loud / values], 1)
    fitted = ridge(block_gram, targets, _RIDGE).split([code_size, code_size, groups * head_dim])
    q, k, v = layer.qkv.split(config.qkv_sizes)
    v.copy_(fitted[2])
    spread = embeds.diagonal().mean().clamp(min=1e-24).sqrt()
    written = (_OUTPUT_SCALE * scale * values / spread) * loud
    layer.attention_out.view(size, groups, -1)[..., :head_dim] = written.view(size, groups, -1)

    # All groups match on the best of the code and share out the rest, best where RoPE is slowest.
    own = min(width, (code_size - width) // max(1, groups - 1))
    shared, group = width - own, torch.arange(groups)[:, None]
    place = torch.arange(width).flip(0)
    chosen = place.where(place < shared, shared + group + groups * (place - shared))
    gain = (_SHARPNESS * head_dim**0.5) ** 0.5
    copying = q.view(groups, -1, size)[:, :head_dim].mul_(0.1)
    copying[:, -width:] = gain * fitted[0][chosen]
    k.view(groups, head_dim, size)[:, -width:] = gain * fitted[1][chosen]


def copying_loss(attention: Tensor, matches: Tensor) -> Tensor:
    """Reward attending to where the text went on in the same way before.

    `attention` [batch, groups, n, entries] is the copying heads', and `matches` [batch, n, entries]
    marks such entries. Returns [batch, n], which is zero where there is none.
    """
    found = (attention * matches[:, None]).sum(-1)
    return -(found + 1e-6).log().mean(1) * matches.any(-1)


def _whitening(covariance: Tensor) -> Tensor:
    variances, directions = eigh(covariance)
    # The sample is normed, and so the least floor matters only if it doesn't vary at all.
    floor = (_WHITENING_FLOOR * variances.mean()).clamp(min=1e-4)
    return directions * (variances.clamp(min=0) + floor).rsqrt()
