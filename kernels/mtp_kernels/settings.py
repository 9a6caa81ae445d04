"""The arguments that travel together, from a model's code or a public operation to a back end."""

from typing import NamedTuple

from torch import Tensor

Caches = tuple[Tensor, Tensor]  # keys and values, each [batch, kv_heads, capacity, head_dim]


class Norm(NamedTuple):
    """An RMSNorm, or without a gain, none."""

    gain: Tensor | None = None
    eps: float = 0.0


class Rotation(NamedTuple):
    """What becomes of each head of queries and keys: an RMSNorm if it has a gain, then RoPE."""

    cos_sin: Tensor
    interleaved: bool
    query_gain: Tensor | None = None
    key_gain: Tensor | None = None
    is_gated: bool = False  # Each head of queries is followed by its gates, which stay as they are.


class Scoring(NamedTuple):
    """How queries meet keys."""

    window: int | None = None
    scale: float | None = None  # by default, one over the root of a head's size
    is_gated: bool = False  # See `Rotation`. A head's result is multiplied by its gates' sigmoids.


class AttentionMetadata(NamedTuple):
    """Where tokens stand. The first three are int64 [batch, seq], and equal in a plain text."""

    slots: Tensor  # where a token is written, or -1 for nowhere
    positions: Tensor  # for RoPE
    indices: Tensor  # in the row's text, or -1 at padding: a token sees no verified slot past it
    verified: Tensor | None = None  # [batch]: the slots that hold text; by default, all
    mask: Tensor | None = None  # [batch, seq, drafts]: which later slots a token sees
    spans: Tensor | None = None  # int64 [batch, 2], for recurrent layers: see `delta.run`

    @classmethod
    def of_text(cls, indices: Tensor) -> "AttentionMetadata":
        return cls(indices, indices, indices)


class Ranking(NamedTuple):
    """As `norm_topk` takes them."""

    k: int
    logit_scale: float = 1.0
    logit_cap: float | None = None
    temperature: float = 1.0
    token_ids: Tensor | None = None
