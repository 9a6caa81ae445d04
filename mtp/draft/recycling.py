"""Drafting from the base's own answers to earlier drafts, the rejected ones included."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

_SUBSTITUTES = 3


class Hint(NamedTuple):
    token: int
    # What the base answered with it: the last token, the last two, or another token in its place.
    kind: Literal["token", "pair", "substitute"]
    share: float = 1.0


class Recycler:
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
