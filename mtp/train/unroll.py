"""Several draft steps from many positions at once, attending exactly as `Drafter` does."""

import torch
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
        self._x, self._q, self._keys, self._values = self._enter(tokens[:, 1:], hidden[:, :-1])
        self._own: list[tuple[Tensor, Tensor]] = []
        self._output: Tensor | None = None
        # Of the last step, on the entries: [batch, kv_heads, group, n, entries].
        self.attention = hidden.new_empty(0)
        self.starts = torch.arange(tokens.shape[1] - 1, device=tokens.device).expand(
            len(tokens), -1
        )

    def step(self, keep: Tensor) -> Tensor:
        """Drop all chains but `keep` [batch, n], and return their next output [batch, n, H]."""

        def kept(heads_first: Tensor) -> Tensor:
            return take(heads_first.transpose(1, 2), keep).transpose(1, 2)

        self.starts, self._positions = take(self.starts, keep), take(self._positions, keep)
        if self._output is None:
            x, q = take(self._x, keep), kept(self._q)
        else:
            self._positions = self._positions + 1
            drafts = take(self._tokens, self.starts + len(self._own) + 2)
            x, q, key, value = self._enter(drafts, take(self._output, keep))
            self._own = [*((kept(k), kept(v)) for k, v in self._own), (key, value)]
        self._output = self._head.apply_final_norm(
            self._head.layer_at(0).finish(x, self._attend(q))
        )
        return self._output

    def precedents(self) -> Tensor:
        """Mark the visible entries [batch, n, entries] at which the last step's two tokens stood.

        Those are the token that it took and the one that it should draft.
        """
        tokens, taken = self._tokens, self.starts + len(self._own) + 1
        visible = torch.arange(tokens.shape[1] - 1, device=tokens.device) <= self.starts[..., None]
        first = tokens[:, None, :-1] == take(tokens, taken)[..., None]
        return visible & first & (tokens[:, None, 1:] == take(tokens, taken + 1)[..., None])

    def _enter(self, tokens: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        layer = self._head.layer_at(0)
        x = layer.project(self._head.embed(tokens), hidden, self._positions, "torch")
        return x, *layer.attention_inputs(x, rope_of(self._head.config).cos_sin(self._positions))

    def _attend(self, q: Tensor) -> Tensor:
        _, kv_heads, length, size = self._keys.shape
        q = q.unflatten(1, (kv_heads, -1)) * size**-0.5  # [batch, kv_heads, group, n, head_dim]
        later = torch.arange(length, device=q.device) > self.starts[:, None, None, :, None]
        scores = torch.einsum("bkgnd,bktd->bkgnt", q, self._keys)
        scores = scores + torch.where(later, -torch.inf, 0.0)  # Adding has a free backward pass.
        own = [(q * key[:, :, None]).sum(-1, keepdim=True) for key, _ in self._own]
        weights = (torch.cat([scores, *own], dim=-1) if own else scores).softmax(-1)
        self.attention = weights[..., :length]
        attended = torch.einsum("bkgnt,bktd->bkgnd", self.attention, self._values)
        for index, (_, value) in enumerate(self._own, start=length):
            attended = attended + weights[..., index, None] * value[:, :, None]
        return attended.flatten(1, 2)
