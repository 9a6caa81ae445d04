"""The gated delta rule with its convolution, for texts and for trees of drafts.

A sequence has one state, which lags behind its text, and a log of its latest tokens' features.
A pass replays the logged tokens that the state lacks, so drafts need no rolling back, and a token
gets the same arithmetic whether it was a draft or not.
"""

from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp_kernels.backend import ResolvedBackend
from mtp_kernels.settings import AttentionMetadata, Norm
from mtp_kernels.torch_norm import rms_norm

L2_EPS = 1e-6  # under the root that normalises queries and keys


class Place(NamedTuple):
    """Where a part of a token's features lies. That of key head `n` is at `first + n * stride`."""

    first: int
    stride: int


class DeltaRule(NamedTuple):
    """Each key head serves a group of neighbouring value heads."""

    key_heads: int
    group: int
    key_dim: int
    value_dim: int
    places: tuple[Place, ...]  # of the parts in `sizes`
    convolution: Tensor  # [channels, taps]: all queries, then keys, then values; newest tap last
    log_rate: Tensor  # [value heads]. A state decays by exp(-exp(this) * softplus(a + step_bias)).
    step_bias: Tensor
    norm: Norm  # of each value head's result, which is then multiplied by silu(z)
    # Whether the result has every group's first head, then every second, as llama.cpp orders them.
    is_tiled: bool = False

    @property
    def sizes(self) -> tuple[int, ...]:
        return _sizes(self.group, self.key_dim, self.value_dim)

    @property
    def features(self) -> int:
        return self.key_heads * sum(self.sizes)

    @property
    def outputs(self) -> int:
        return self.key_heads * self.group * self.value_dim

    @property
    def taps(self) -> int:
        return self.convolution.shape[1]

    def columns(self) -> list[Tensor]:
        """Index the features of q, k, v, z, b and a, each in the order of its heads."""
        heads = torch.arange(self.key_heads, device=self.convolution.device)[:, None]
        return [
            (first + heads * stride + torch.arange(size, device=heads.device)).flatten()
            for (first, stride), size in zip(self.places, self.sizes, strict=True)
        ]

    def has_sizes(self) -> bool:
        heads = (self.key_heads * self.group,)
        return (
            self.convolution.shape[:1] == (self.key_heads * sum(self.sizes[:3]),)
            and self.log_rate.shape == self.step_bias.shape == heads
            and (self.norm.gain is not None and self.norm.gain.shape == (self.value_dim,))
        )


def places_for(
    key_heads: int, group: int, key_dim: int, value_dim: int, runs: tuple[int, ...]
) -> tuple[Place, ...]:
    """Lay out q, k, v, z, b and a. The parts in each of the `runs` alternate by key head."""
    sizes, places, start = _sizes(group, key_dim, value_dim), list[Place](), 0
    for count in runs:
        some = sizes[len(places) :][:count]
        places += [Place(start + first, sum(some)) for first in accumulate(some[:-1], initial=0)]
        start += key_heads * sum(some)
    return tuple(places)


def _sizes(group: int, key_dim: int, value_dim: int) -> tuple[int, ...]:
    """Of q, k, v, z, b and a, for one key head."""
    return key_dim, key_dim, group * value_dim, group * value_dim, group, group


class DeltaCache(NamedTuple):
    states: Tensor  # fp32 [batch, value heads, key_dim, value_dim]
    log: Tensor  # [batch, capacity, features]: slot `n` lies at `n % capacity`, a power of two


def run(
    backend: ResolvedBackend,
    features: Tensor,
    rule: DeltaRule,
    cache: DeltaCache,
    metadata: AttentionMetadata,
) -> Tensor:
    """Turn [batch, seq, features] into [batch, seq, outputs]. Padding gives anything finite.

    A row's tokens come before its padding, in consecutive slots, and a draft after its parent. A
    row without tokens is left alone. Otherwise `metadata.spans` gives two lengths of its text: the
    state comes in as of the first, and is left as of the second, which includes no draft. Slots
    below zero count as zeros. The log must hold the slots from `taps` before the first length up to
    the pass, and gains the pass's slots from `taps` before the second on, for which it must have
    room.
    """
    if backend == "torch":
        return _reference(features, rule, cache, metadata)
    if backend == "cpu":
        from mtp_kernels.cpu_ops import calls

        return calls.delta(features, rule, cache, metadata)
    from mtp_kernels.triton_ops.delta import launch

    return launch(features, rule, cache, metadata)


def _reference(
    features: Tensor, rule: DeltaRule, cache: DeltaCache, metadata: AttentionMetadata
) -> Tensor:
    assert metadata.spans is not None
    out, columns = features.new_zeros(*features.shape[:2], rule.outputs), rule.columns()
    for row, (start, settled) in enumerate(metadata.spans.tolist()):
        log, slots = cache.log[row], [slot for slot in metadata.slots[row].tolist() if slot >= 0]
        if not slots:
            continue
        first, tokens = slots[0], dict(zip(slots, features[row], strict=False))
        tokens |= {n: log[n % len(log)] * 1 for n in range(max(start - rule.taps, 0), first)}
        states = {start - 1: cache.states[row].clone()}
        for slot in range(start, slots[-1] + 1):
            text = _text(metadata, row, slot - first, slot)
            parent = text[-2] if len(text) > 1 else -1
            window = torch.stack([tokens[n] for n in text[-rule.taps :]]).float()
            states[slot], seen = _step(states[parent], window, rule, columns)
            if slot >= first:
                out[row, slot - first] = seen
        cache.states[row] = states[settled - 1]
        for slot in slots[max(settled - rule.taps - first, 0) :]:
            log[slot % len(log)] = tokens[slot]
    return out


def _text(metadata: AttentionMetadata, row: int, token: int, slot: int) -> list[int]:
    """List the slots of a token's text, which ends with its own."""
    if metadata.verified is None or metadata.mask is None or slot < metadata.verified[row]:
        return [*range(slot + 1)]
    verified = int(metadata.verified[row])
    return [*range(verified), *(verified + metadata.mask[row, token].nonzero()[:, 0]).tolist()]


def _step(
    state: Tensor, window: Tensor, rule: DeltaRule, columns: list[Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the state after the last token of the `window`, and that token's result."""
    taps = rule.convolution.float()[:, -len(window) :]
    mixed = F.silu((window[:, torch.cat(columns[:3])] * taps.T).sum(0))
    q, k, v = mixed.split([len(part) for part in columns[:3]])
    q, k = (t.view(-1, rule.key_dim).repeat_interleave(rule.group, 0) for t in (q, k))
    q, k = (t * (t.square().sum(1, keepdim=True) + L2_EPS).rsqrt() for t in (q, k))
    z, b, a = (window[-1, part].view(len(state), -1) for part in columns[3:])
    decay = (-rule.log_rate.float().exp()[:, None] * F.softplus(a + rule.step_bias[:, None])).exp()
    state = state * decay[..., None]
    change = (v.view_as(z) - (state * k[..., None]).sum(1)) * b.sigmoid()
    state = state + k[..., None] * change[:, None]
    seen = rms_norm((state * q[..., None]).sum(1) * rule.key_dim**-0.5, *rule.norm) * F.silu(z)
    by_group = seen.view(rule.key_heads, rule.group, -1)
    return state, (by_group.transpose(0, 1) if rule.is_tiled else by_group).flatten()
