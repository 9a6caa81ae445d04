"""The gated delta rule, against its definition in fp64."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mtp_kernels import delta
from mtp_kernels.delta import DeltaCache, DeltaRule, places_for
from mtp_kernels.settings import AttentionMetadata, Norm


def random_rule(rng):
    heads, group, key_dim, value_dim = sizes = (
        *rng.sample([1, 2, 3], 2),
        *rng.sample([5, 16, 70], 2),
    )
    return DeltaRule(
        *sizes,
        places_for(*sizes, rng.choice([(1,) * 6, (4, 2), (1, 1, 1, 1, 2)])),
        torch.randn(heads * (2 * key_dim + group * value_dim), rng.randint(1, 4)),
        torch.randn(heads * group) - 2,
        torch.randn(heads * group),
        Norm(torch.rand(value_dim) + 0.5, 1e-3),
        is_tiled=rng.random() < 0.5,
    )


def whole_text(features, rule):
    """The paper's recurrence, S' = a S (I - b k k') + b v k', with no state carried over."""
    q, k, v, z, b, a = (features.double()[:, columns] for columns in rule.columns())
    mixed = F.pad(torch.cat([q, k, v], 1).T, (rule.taps - 1, 0))
    mixed = F.silu(F.conv1d(mixed, rule.convolution.double()[:, None], groups=len(mixed))).T
    q, k, v = mixed.split([q.shape[1], k.shape[1], v.shape[1]], 1)
    q, k = (t.unflatten(1, (rule.key_heads, -1)).repeat_interleave(rule.group, 1) for t in (q, k))
    q, k = (t / (t.square().sum(2, keepdim=True) + 1e-6).sqrt() for t in (q, k))
    v, z = (t.unflatten(1, (-1, rule.value_dim)) for t in (v, z))
    decays = (-rule.log_rate.exp() * F.softplus(a + rule.step_bias)).exp()[..., None, None]
    state, seen = torch.zeros(v.shape[1], rule.value_dim, rule.key_dim, dtype=torch.float64), []
    for query, key, value, decay, rate in zip(
        q, k, v, decays, b.sigmoid()[..., None, None], strict=True
    ):
        erasure = torch.eye(rule.key_dim) - rate * key[..., None] * key[:, None]
        state = decay * state @ erasure + rate * value[..., None] * key[:, None]
        seen.append((state @ query[..., None])[..., 0] / rule.key_dim**0.5)
    out = F.rms_norm(torch.stack(seen), (rule.value_dim,), rule.norm.gain.double(), 1e-3) * F.silu(
        z
    )
    out = out.unflatten(1, (rule.key_heads, -1))
    return (out.transpose(1, 2) if rule.is_tiled else out).flatten(1).float()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("path", ["cpu", "torch"])
def test_ragged_chunks_with_any_lag_give_the_whole_texts_results(path, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    rule, batch = random_rule(rng), 3
    texts = torch.randn(batch, 150, rule.features)
    states = torch.zeros(batch, rule.key_heads * rule.group, rule.key_dim, rule.value_dim)
    cache = DeltaCache(states, torch.full((batch, 16, rule.features), torch.nan))
    expected, lengths, starts = [whole_text(text, rule) for text in texts], [0] * batch, [0] * batch
    for _ in range(5):
        counts = [rng.choice([0, 1, 2, 30]) for _ in texts]
        slots = torch.tensor(lengths)[:, None] + torch.arange(30)
        features = texts[torch.arange(batch)[:, None], slots]
        slots = slots.where(torch.arange(30) < torch.tensor(counts)[:, None], -1)
        ends = [length + count for length, count in zip(lengths, counts, strict=True)]
        settled = [
            max(a, b - rng.randint(0, 12)) if n else a
            for a, b, n in zip(starts, ends, counts, strict=True)
        ]
        metadata = AttentionMetadata(slots, slots, slots, spans=torch.tensor([starts, settled]).T)
        out = delta.run(path, features, rule, cache, metadata)
        assert out.isfinite().all()
        for row, count in enumerate(counts):
            assert_close(
                out[row, :count], expected[row][lengths[row] : ends[row]], atol=2e-5, rtol=1e-4
            )
        lengths, starts = ends, settled
