"""A copy of one sequence's cache, in segments that its continuations share."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor

SEGMENT = 256  # tokens

CacheEntries = Mapping[Hashable, Tensor]  # each [..., tokens, features]


@dataclass(frozen=True)
class SavedCache:
    """Nothing in it is ever changed, so threads may share one."""

    length: int
    segments: tuple[CacheEntries, ...]
    # A recurrence can go on only from a length at which its states were saved.
    checkpoints: Mapping[int, CacheEntries] | None = None

    @classmethod
    def of(cls, entries: CacheEntries, length: int, prefix: "SavedCache | None") -> Self:
        """Copy the first `length` entries, which began as those of `prefix`."""
        shared = prefix.segments[: min(prefix.length, length) // SEGMENT] if prefix else ()
        bounds = [*range(len(shared) * SEGMENT, length, SEGMENT), length]
        copied = (
            {name: values[..., start:stop, :].clone() for name, values in entries.items()}
            for start, stop in pairwise(bounds)
        )
        return cls(length, (*shared, *copied))

    def cut(self, length: int) -> Self:
        """Return the longest start of it, up to that length, that a sequence can go on from."""
        length, checkpoints = min(length, self.length), self.checkpoints
        if checkpoints is not None:
            checkpoints = {at: states for at, states in checkpoints.items() if at <= length}
            length = max(checkpoints, default=0)
        return type(self)(length, self.segments[: -(-length // SEGMENT)], checkpoints)

    def copy_to(self, entries: CacheEntries) -> None:
        for start, segment in zip(range(0, self.length, SEGMENT), self.segments, strict=True):
            count = min(SEGMENT, self.length - start)
            for name, values in segment.items():
                entries[name][..., start : start + count, :] = values[..., :count, :]

    def joined(self) -> CacheEntries:
        return {
            name: torch.cat([segment[name] for segment in self.segments], -2)[..., : self.length, :]
            for name in self.segments[0]
        }

    def parts(self) -> Iterator[CacheEntries]:
        yield from self.segments
        yield from (self.checkpoints or {}).values()
