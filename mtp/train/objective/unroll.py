"""Several draft steps from many positions at once, attending exactly as `Drafter` does."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp.head.module import Head
from mtp.head.rope import rope_of


def take(values: Tensor, index: Tensor) -> Tensor:
    """Index each row of `values` [batch, seq, ...] by its own row of `index` [batch, n]."""
    return values[torch.arange(len(values), device=index.device)[:, None], index]


class Chains:
    """Chains of drafts over a text, with its true tokens standing in for accepted drafts.

    The chain that starts at entry `i` sees entries `0..i`, which came from the base's states,
    and its own earlier steps. Chains don't see each other, so any of them can be dropped.
    """

    def __init__(self, head: Head, tokens: Tensor, hidden: Tensor, positions: Tensor) -> None:
        """`tokens` and `positions` are [batch, seq]; `hidden` is the base's [batch, seq, H]."""
        self._head, self._tokens = head, tokens
        self._positions = positions[:, :-1]
        entries = self._enter(tokens[:, 1:], head.from_base(hidden[:, :-1]))
        self._x, self._q, self._keys, self._values = entries
        self._own: list[tuple[Tensor, Tensor]] = []
        self._output: Tensor | None = None
        self._entries = torch.arange(tokens.shape[1] - 1, device=tokens.device)
        self.starts = self._entries.expand(len(tokens), -1)

    def step(self, keep: Tensor) -> Tensor:
        """Drop all chains but `keep` [batch, n], and return their next output [batch, n, H]."""

        def kept(heads_first: Tensor) -> Tensor:
            return take(heads_first.transpose(1, 2), keep).transpose(1, 2)

        self.starts, self._positions = take(self.starts, keep), take(self._positions, keep)
        if self._output is None:
            x, self._q = take(self._x, keep), kept(self._q)
        else:
            self._positions = self._positions + 1
            drafts = take(self._tokens, self.starts + len(self._own) + 2)
            x, self._q, key, value = self._enter(drafts, take(self._output, keep))
            self._own = [*((kept(k), kept(v)) for k, v in self._own), (key, value)]
        layer = self._head.layer_at(0)
        self._output = self._head.apply_final_norm(layer.finish(x, self._attend()))
        return self._output

    def first_heads_attention(self) -> Tensor:
        """Return the last step's attention on the entries, [batch, kv_heads, n, entries].

        It is that of each group's first query head.
        """
        q = self._q[:, :: self._q.shape[1] // self._keys.shape[1]] * self._q.shape[-1] ** -0.5
        # Adding has a free backward pass.
        scores = q @ self._keys.mT + torch.where(self._visible()[:, None], 0.0, -torch.inf)
        own = [(q * key).sum(-1, keepdim=True) for key, _ in self._own]
        weights = (torch.cat([scores, *own], dim=-1) if own else scores).softmax(-1)
        return weights[..., : len(self._entries)]

    def precedents(self) -> Tensor:
        """Mark the visible entries [batch, n, entries] at which the last step's two tokens stood.

        Those are the token that it took and the one that it should draft.
        """
        tokens, taken = self._tokens, self.starts + len(self._own) + 1
        first = tokens[:, None, :-1] == take(tokens, taken)[..., None]
        second = tokens[:, None, 1:] == take(tokens, taken + 1)[..., None]
        return self._visible() & first & second

    def _visible(self) -> Tensor:
        return self._entries <= self.starts[..., None]

    def _enter(self, tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        layer = self._head.layer_at(0)
        x = layer.project(self._head.embed(tokens).to(hidden), hidden, self._positions, "torch")
        return x, *layer.attention_inputs(x, rope_of(self._head.config).cos_sin(self._positions))

    def _attend(self) -> Tensor:
        """A chain's own steps are further keys, which the mask shows to that chain alone."""
        batch, count = self.starts.shape
        alone = torch.eye(count, dtype=torch.bool, device=self.starts.device).expand(batch, -1, -1)
        mask = torch.cat([self._visible(), *[alone] * len(self._own)], dim=-1)
        parts = zip((self._keys, self._values), *self._own, strict=True)
        keys, values = (torch.cat(part, dim=2) for part in parts)
        # With a mask, a GPU's fused kernels take no grouped heads, so a group becomes more queries.
        heads, group = self._q.shape[1], self._q.shape[1] // keys.shape[1]
        queries = self._q.reshape(batch, -1, group * count, self._q.shape[-1])
        out = F.scaled_dot_product_attention(
            queries, keys, values, mask.repeat(1, group, 1)[:, None]
        )
        return out.reshape(batch, heads, count, -1).to(self._x)
