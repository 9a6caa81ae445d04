"""Cutting a corpus into microbatches, and serving them in a seeded order."""

import random
from array import array
from bisect import bisect_right
from itertools import accumulate, pairwise, zip_longest

import torch
from torch import Tensor

from mtp.train.corpus.shards import Microbatch, Shard
from mtp.train.objective.held_out import DRAFTS
from mtp.train.recipe import Recipe


class Loader:
    """Keeps eight bytes in memory for each microbatch: its start, and its place in the epoch."""

    def __init__(
        self, shards: list[Shard], recipe: Recipe, seed: int, device: torch.device
    ) -> None:
        self._shards, self._seed, self._device = shards, seed, device
        self._size, self._tail = recipe.microbatch_tokens, 1 + max(DRAFTS, len(recipe.step_shares))
        self._bounds = [
            array("I", cut(s.lengths()[: s.first_held_out], self._size)) for s in shards
        ]
        self._starts = [0, *accumulate(len(bounds) - 1 for bounds in self._bounds)]
        self._rewind()

    def __len__(self) -> int:
        """The number of microbatches in an epoch."""
        return self._starts[-1]

    def training(self, serial: int) -> Microbatch:
        """Return the microbatch that comes at this place, counting through all epochs."""
        epoch, place = divmod(serial, len(self))
        if epoch < self._epoch:
            self._rewind()
        while self._epoch < epoch:
            self._order = array("I", self._rng.sample(range(len(self)), len(self)))
            self._epoch += 1
        number = self._order[place]
        index = bisect_right(self._starts, number) - 1
        bounds, own = self._bounds[index], number - self._starts[index]
        return self._shards[index].read(bounds[own], bounds[own + 1], self._device, self._tail)

    def held_out(self) -> list[Microbatch]:
        """Return what is never trained on. Shards take turns, so that any first few are mixed."""
        spans = []
        for shard in self._shards:
            first = shard.first_held_out
            bounds = cut(shard.lengths()[first:], self._size)
            spans.append([(shard, first + start, first + stop) for start, stop in pairwise(bounds)])
        turns = (span for turn in zip_longest(*spans) for span in turn if span)
        return [shard.read(start, stop, self._device, self._tail) for shard, start, stop in turns]

    def token_counts(self, vocab_size: int) -> Tensor:
        counts = torch.zeros(vocab_size, dtype=torch.long)
        for shard in self._shards:
            counts += shard.tokens_to_learn().bincount(minlength=vocab_size)
        return counts

    def _rewind(self) -> None:
        self._rng, self._epoch, self._order = random.Random(self._seed), -1, array("I")


def cut(lengths: list[int], tokens: int) -> list[int]:
    """Return the bounds of groups of ascending `lengths` that each, padded, fit in `tokens`."""
    bounds = [0]
    for row, length in enumerate(lengths):
        if row - bounds[-1] >= max(1, tokens // length):
            bounds.append(row)
    return [*bounds, len(lengths)] if lengths else bounds
