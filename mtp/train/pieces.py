"""Cutting a corpus into pieces, holding a few out, and serving the rest in a seeded order."""

import random
from array import array
from bisect import bisect_right
from itertools import accumulate

import torch
from torch import Tensor

from mtp.train.corpus import Rows, Shard

# A batch is made of several small pieces, so that it mixes shards and its logits stay small.
PIECE_TOKENS = 768
_HELD_OUT_SHARDS = 6
_HELD_OUT_PIECES = 2  # of each of those

Span = tuple[int, int]


class Pieces:
    """Keeps four bytes in memory for each piece: its place in the current epoch."""

    def __init__(self, shards: list[Shard], seed: int, device: torch.device) -> None:
        self._shards, self._seed, self._device = shards, seed, device
        self._ends = list(accumulate(len(self._split(i)[0]) for i in range(len(shards))))
        self._rewind()

    def __len__(self) -> int:
        """The number of pieces in an epoch."""
        return self._ends[-1]

    def training(self, serial: int) -> Rows:
        """Return the piece that comes at this place, counting through all epochs."""
        epoch, place = divmod(serial, len(self))
        if epoch < self._epoch:
            self._rewind()
        while self._epoch < epoch:
            self._order = array("I", self._rng.sample(range(len(self)), len(self)))
            self._epoch += 1
        number = self._order[place]
        index = bisect_right(self._ends, number)
        span = self._split(index)[0][number - self._ends[index]]  # Counts from the shard's end.
        return self._shards[index].read(*span, self._device)

    def held_out(self) -> list[Rows]:
        """Return the pieces that are never trained on: one of each shard, and then the others."""
        spans = [self._split(i)[1] for i in range(min(_HELD_OUT_SHARDS, len(self._shards)))]
        return [
            shard.read(*held[place], self._device)
            for place in range(_HELD_OUT_PIECES)
            for shard, held in zip(self._shards, spans, strict=False)
            if place < len(held)
        ]

    def token_counts(self, vocab_size: int) -> Tensor:
        counts = torch.zeros(vocab_size, dtype=torch.long)
        for shard in self._shards:
            counts += shard.written_tokens().bincount(minlength=vocab_size)
        return counts

    def _rewind(self) -> None:
        self._rng, self._epoch, self._order = random.Random(self._seed), -1, array("I")

    def _split(self, index: int) -> tuple[list[Span], list[Span]]:
        lengths = self._shards[index].lengths()
        spans = _cut(lengths)
        held = min(_HELD_OUT_PIECES, len(spans) // 2) if index < _HELD_OUT_SHARDS else 0
        # Texts are sorted by length, so those in the middle are the typical ones.
        first = 0 if lengths[0] == lengths[-1] else (len(spans) - held) // 2
        return spans[:first] + spans[first + held :], spans[first : first + held]


def _cut(lengths: list[int]) -> list[Span]:
    """Group ascending lengths so that each group, padded, fits a piece."""
    starts = [0]
    for row, length in enumerate(lengths):
        if row - starts[-1] >= max(1, min(PIECE_TOKENS // length, len(lengths) // 2)):
            starts.append(row)
    return list(zip(starts, [*starts[1:], len(lengths)], strict=True))
