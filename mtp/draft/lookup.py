"""Drafting from the text itself, and from the base's answers to earlier drafts."""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

_SUBSTITUTES = 3
LENGTHS = (1, 2, 3, 5, 8, 12)  # of the endings that are indexed
_RECALLED = 8  # occurrences of each
_MAX_MATCHES = 6


class Hint(NamedTuple):
    token: int
    # What the base answered with it: the last token, the last two, or another token in its place.
    kind: Literal["token", "pair", "substitute"]
    share: float = 1.0


class Recycler:
    """What the base wrote after a rejected draft often fits after the right token too."""

    def __init__(self) -> None:
        self._answers: dict[tuple[int, ...], int] = {}  # by the last one or two tokens
        # Of the last pass, by the text's length and its last token but one.
        self._substitutes: dict[tuple[int, int], list[int]] = {}

    def copy(self) -> "Recycler":
        twin = Recycler()
        twin._answers = self._answers.copy()
        return twin

    def record(self, answers: Iterable[tuple[int, Sequence[int], int]]) -> None:
        """Take each node of a pass, likeliest last: its text's length and end, and the answer."""
        self._substitutes = {}
        for length, ending, answer in answers:
            self._answers[(ending[-1],)] = self._answers[tuple(ending[-2:])] = answer
            if len(ending) > 1:
                self._substitutes.setdefault((length, ending[-2]), []).append(answer)

    def predict(self, length: int, ending: Sequence[int]) -> list[Hint]:
        hints = []
        if (token := self._answers.get(tuple(ending[-1:]))) is not None:
            hints.append(Hint(token, "token"))
        if len(ending) > 1:
            if (token := self._answers.get(tuple(ending[-2:]))) is not None:
                hints.append(Hint(token, "pair"))
            if tokens := self._substitutes.get((length, ending[-2])):
                commonest = Counter(reversed(tokens)).most_common(_SUBSTITUTES)
                hints += [Hint(token, "substitute", n / len(tokens)) for token, n in commonest]
        return hints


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
