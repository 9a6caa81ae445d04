"""The states and logs of gated delta layers. `mtp_kernels.delta` explains the two."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mtp.block.cache import KeyValueCache, bucket
from mtp.block.saved import CacheEntries
from mtp_kernels.delta import DeltaCache, DeltaRule

_LEAST_CAPACITY = 32


class RecurrentCache:
    """Has the rows of a `KeyValueCache`, whose version also changes when these buffers move."""

    def __init__(self, layers: int, rule: DeltaRule, beside: KeyValueCache, like: Tensor) -> None:
        self._taps, self._beside = rule.taps, beside
        shape = rule.key_heads * rule.group, rule.key_dim, rule.value_dim
        self.states = like.new_empty(layers, 0, *shape, dtype=torch.float32)
        self.log = like.new_empty(layers, 0, _LEAST_CAPACITY, rule.features)
        self.settled: dict[int, int] = {}  # the length of each row's text that its states hold

    def layer(self, index: int, rows: slice) -> DeltaCache:
        return DeltaCache(self.states[index, rows], self.log[index, rows])

    def clear(self, row: int) -> None:
        """Start a text."""
        self._reserve(0)
        self.states[:, row], self.log[:, row], self.settled[row] = 0, 0, 0

    def advance(self, row: int, certain: int, stop: int) -> tuple[int, int]:
        """Return the span of a pass up to the slot `stop`. The first `certain` tokens will stay."""
        start = self.settled[row]
        self.settled[row] = settled = max(start, certain)
        self._reserve(stop - settled + self._taps)
        return start, settled

    def move(self, moves: Sequence[tuple[int, int, int]]) -> None:
        """As `KeyValueCache.move` does."""
        if moves:
            rows, *slots = torch.tensor(moves).to(self.log.device, non_blocking=True).T
            sources, targets = (slot % self.log.shape[2] for slot in slots)
            self.log[:, rows, targets] = self.log[:, rows, sources]

    def copy(self, row: int, to: int) -> None:
        self.states[:, to], self.log[:, to] = self.states[:, row], self.log[:, row]
        self.settled[to] = self.settled[row]

    def save(self, row: int, length: int) -> dict[int, CacheEntries]:
        """Return a checkpoint under each length, up to that one, that it can go on from."""
        start = self.settled[row]
        entries: CacheEntries = {
            "states": self.states[:, row].clone(),
            "log": self.log[:, row, self.places(start, length)],
            "start": torch.tensor(start, device="cpu"),
        }
        return dict.fromkeys(range(max(start, 1), length + 1), entries)

    def load(self, row: int, checkpoint: CacheEntries) -> None:
        start, log = int(checkpoint["start"]), checkpoint["log"]
        self._reserve(log.shape[1])
        self.states[:, row], self.settled[row] = checkpoint["states"], start
        self.log[:, row, self.places(start, start + log.shape[1] - self._taps)] = log

    def places(self, start: int, stop: int) -> Tensor:
        """Index the log for those slots, after the ones that the convolution reads before them."""
        return torch.arange(start - self._taps, stop, device=self.log.device) % self.log.shape[2]

    def _reserve(self, slots: int) -> None:
        (_, rows, capacity, _), wanted = self.log.shape, self._beside.rows
        if wanted > rows:
            self.states, self.log = (_with_rows(part, wanted) for part in (self.states, self.log))
        if slots > capacity:
            # Both capacities are powers of two, so every slot finds its entry in some repeat.
            self.log = self.log.repeat(1, 1, bucket(slots) // capacity, 1)
        self._beside.version += wanted > rows or slots > capacity


def _with_rows(old: Tensor, rows: int) -> Tensor:
    new = old.new_empty(len(old), rows, *old.shape[2:])
    new[:, : old.shape[1]] = old
    return new
