"""Drafting from the text itself: what followed these tokens before?"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

from mtp.draft.recycling import Hint, Recycler

LENGTHS = (1, 2, 3, 5, 8, 12)  # of the endings that are indexed
_RECALLED = 8  # occurrences of each
_MAX_MATCHES = 6


class Match(NamedTuple):
    token: int
    length: int  # of the longest ending that it has followed
    share: float  # of that ending's recent occurrences
    occurrences: int


class Lookup:
    """An index of a growing text, with constant cost per token."""

    def __init__(self) -> None:
        self._tail: tuple[int, ...] = ()
        self.length = 0  # of the text
        self.size = 0  # the tokens that it has indexed, with those that were taken back
        self._recycler = Recycler()
        # Newest first. Keyed by hash to save memory: a collision can only cost one draft.
        self._followers: dict[int, tuple[int, ...]] = {}

    def copy(self) -> "Lookup":
        twin = copy.copy(self)
        twin._followers, twin._recycler = self._followers.copy(), self._recycler.copy()
        return twin

    def rewind(self, text: Sequence[int], length: int) -> None:
        """Go back to that length of the text. What followed stays, and can only cost a draft."""
        if length < self.length:
            self.length, self._tail = length, tuple(text[max(length - LENGTHS[-1], 0) : length])

    def extend(self, tokens: Sequence[int]) -> None:
        self.length, self.size = self.length + len(tokens), self.size + len(tokens)
        followers, tail = self._followers, self._tail
        for token in tokens:
            own = (token,)
            for length in LENGTHS:
                if length <= len(tail):
                    key = hash(tail[-length:])
                    followers[key] = (own + followers.get(key, ()))[:_RECALLED]
            tail = (tail + own)[-LENGTHS[-1] :]
        self._tail = tail

    def predict(self, drafts: Sequence[int]) -> list[Match]:
        """List what has followed the endings of the text and `drafts`: longest and newest first."""
        ending, found = (*self._tail, *drafts), []
        for length in LENGTHS:
            tokens = self._followers.get(hash(ending[-length:])) if length <= len(ending) else None
            if tokens is None:
                break
            found.append((length, tokens))
        matches: dict[int, Match] = {}
        for length, tokens in reversed(found):
            for token in tokens:
                if token not in matches and len(matches) < _MAX_MATCHES:
                    count = len(tokens)
                    matches[token] = Match(token, length, tokens.count(token) / count, count)
        return list(matches.values())

    def recycle(self, answers: Sequence[tuple[Sequence[int], int]]) -> None:
        """Take the base's best token after each of some drafts, which come likeliest first."""
        self._recycler.record((*self._end(drafts), token) for drafts, token in reversed(answers))

    def hints(self, drafts: Sequence[int]) -> list[Hint]:
        """List what the base has answered to endings like that of the text and `drafts`."""
        return self._recycler.predict(*self._end(drafts))

    def _end(self, drafts: Sequence[int]) -> tuple[int, tuple[int, ...]]:
        return self.length + len(drafts), (*self._tail[-2:], *drafts[-2:])
