"""Attention that copies from the start: it finds the current token earlier on, and reads the next.

Gradient descent finds this circuit slowly in one layer, because an entry's key has to tell the
token before its own, of which the base's state holds only traces. Linear algebra finds it at once.
"""

import torch
from torch import Tensor

from mtp.head.layer import HeadLayer

_FAST_PAIRS = 4  # RoPE turns these of a head's dimensions too fast for them to match by content.
_CODE_SHARE = 0.21  # of the block's input, at most
_CODE_SCALE = 0.7
_SHARPNESS = 0.17
_OUTPUT_SCALE = 0.2
_WHITENING_FLOOR = 0.02
_RIDGE = 0.003


def ridge(inputs: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """Return the weight [out, in] that best maps rows of `inputs` to rows of `targets`."""
    gram = inputs.T @ inputs
    gram.diagonal().add_(penalty * gram.diagonal().mean())
    weight: Tensor = torch.linalg.solve(gram, inputs.T @ targets).T
    return weight


def start_copying(
    layer: HeadLayer, inputs: Tensor, embeds: Tensor, earlier: Tensor, readout: Tensor
) -> None:
    """Make the first query head of each key/value group copy.

    For a sample of entries, `inputs` [n, 2H] is what the projection takes, `embeds` [n, H] their
    tokens' normed embeddings and `earlier` those of the tokens before. Rows of `readout` turn the
    block's output into the logits of typical tokens.
    """
    config = layer.config
    size, groups, head_dim = config.hidden_size, config.num_key_value_heads, config.head_dim
    width = max(1, min(head_dim - 2 * _FAST_PAIRS, int(_CODE_SHARE * size)))
    code_size = max(width, min(int(_CODE_SHARE * size), groups * width))
    inputs_centred, embeds, earlier = (x - x.mean(0) for x in (inputs, embeds, earlier))
    to_key, to_query = _correlated_directions(inputs_centred, earlier, code_size)
    keys, queries = inputs_centred @ to_key, embeds @ to_query

    # The keys' code takes the place of the directions that move the logits least.
    directions = torch.linalg.eigh(readout.T.cov(correction=0)).eigenvectors
    quiet, scale = directions[:, :code_size], _rms(inputs @ layer.projection.T)
    code = _CODE_SCALE * scale * ridge(inputs, keys, _RIDGE)
    layer.projection.add_(quiet @ (code - quiet.T @ layer.projection))
    x = torch.rms_norm(inputs @ layer.projection.T, [size], eps=config.rms_norm_eps)

    # The values carry a token's embedding, along the directions that move the logits most.
    loud = directions.flip(1)[:, torch.arange(groups * head_dim) % size]
    values = embeds @ loud
    targets = torch.cat([queries, keys, values / _rms(values)], dim=1)
    fitted = ridge(x, targets, _RIDGE).split([code_size, code_size, groups * head_dim])
    q, k, v = layer.qkv.split(config.qkv_sizes)
    v.copy_(fitted[2])
    written = (_OUTPUT_SCALE * scale * _rms(values) / _rms(embeds)) * loud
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


def _correlated_directions(first: Tensor, second: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the leading canonical directions of two centred samples, each [features, count]."""
    left, right = _whitening(first), _whitening(second)
    correlation = left.T @ (first.T @ second / len(first)) @ right
    u, _, vh = torch.linalg.svd(correlation, full_matrices=False)
    return left @ u[:, :count], right @ vh[:count].T


def _whitening(sample: Tensor) -> Tensor:
    covariance = sample.T @ sample / len(sample)
    # The sample is normed, and so the least floor matters only if it doesn't vary at all.
    covariance.diagonal().add_((_WHITENING_FLOOR * covariance.diagonal().mean()).clamp(min=1e-6))
    variances, directions = torch.linalg.eigh(covariance)
    whitening: Tensor = directions * variances.rsqrt()
    return whitening


def _rms(x: Tensor) -> Tensor:
    return x.square().mean().sqrt().clamp(min=1e-12)
