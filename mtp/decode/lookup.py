"""Drafting from the text itself: what followed these tokens the last time?"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

# Match lengths, longest first, and how often to expect each to be right until it has a record.
MATCH_PRIORS = {12: 0.85, 8: 0.75, 5: 0.6, 3: 0.45, 2: 0.3, 1: 0.15}
_LONGEST = max(MATCH_PRIORS)


class Match(NamedTuple):
    token: int
    length: int


class Lookup:
    """An index of a growing text, with constant cost per token."""

    def __init__(self) -> None:
        self._tail: tuple[int, ...] = ()
        # Keyed by hash to save memory: a collision can only cost one draft.
        self._followers: dict[int, int] = {}

    def extend(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            for length in MATCH_PRIORS:
                if length <= len(self._tail):
                    self._followers[hash(self._tail[-length:])] = token
            self._tail = (*self._tail, token)[-_LONGEST:]

    def predict(self, drafts: Sequence[int]) -> Match | None:
        """Find the longest ending of the text and `drafts` that the text held before."""
        ending = (*self._tail, *drafts)
        for length in MATCH_PRIORS:
            token = self._followers.get(hash(ending[-length:])) if length <= len(ending) else None
            if token is not None:
                return Match(token, length)
        return None
