"""Drafting from the text itself, and from the base's answers to earlier drafts."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from mtp.draft.calibration import Ballot, Feature
from mtp.draft.proposer import Branch, Expansion, Text

_SUBSTITUTES = 3
LENGTHS = (1, 2, 3, 5, 8, 12)  # of the endings that are indexed
_RECALLED = 8  # occurrences of each
_MAX_MATCHES = 6

# The priors are a fit to SmolLM2 with a head, on model-written prompts and on documentation. What a
# match is worth depends on whether a model wasn't asked, disagrees or agrees.
_ALONE, _AGAINST, _AGREED = (
    dict(
        zip(
            (*LENGTHS, "share", "occurrences", "rank", "shorter", "rest"),
            map(Feature, priors),
            strict=True,
        )
    )
    for priors in (
        (-1.6, -0.9, 0.3, 0.9, 1.1, 3.2, 0.8, 0.4, 0.2, -0.6, 0.0),
        (-1.5, -0.3, 0.8, 1.8, 2.0, 3.7, 0.9, 0.3, -0.3, -0.3, -0.9),
        (0.9, 1.2, 2.3, 3.4, 3.7, 5.2, 0.0, -0.1, 0.2, -0.5, 1.5),
    )
)
# A token that only a hint offers, without and with a model; then each kind for it, and for others.
_HINT, _HINTS_REST = (Feature(-2.7), Feature(-2.6)), Feature(-0.8)
_HINT_KINDS = {
    "token": (Feature(1.7), Feature(1.3)),
    "pair": (Feature(1.6), Feature(0.8)),
    "substitute": (Feature(0.7), Feature(1.9)),
}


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

    def catch_up(self, text: Sequence[int]) -> None:
        if self.length < len(text):
            self.extend(text[self.length :])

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


class LookupProposer:
    """Offers what each sequence's own index holds, which costs no step."""

    step_depth = 0

    def start_round(self) -> None:
        pass

    def can_expand(self, row: int, branch: Branch) -> bool:
        return False

    def expand(self, expansion: Expansion) -> float:
        return 0.0

    def propose(self, row: int, text: Text, branch: Branch, ballot: Ballot) -> None:
        lookup = text.lookup
        assert lookup is not None
        lookup.catch_up(text.tokens)
        matches, hints = lookup.predict(branch), lookup.hints(branch)
        offered = [*{match.token for match in matches} | {hint.token for hint in hints}]
        if forbidden := ballot.forbidden(offered):
            matches = [match for match in matches if match.token not in forbidden]
            hints = [hint for hint in hints if hint.token not in forbidden]
        add_lookups(ballot, matches, hints)


def add_lookups(ballot: Ballot, matches: Sequence[Match], hints: Sequence[Hint]) -> None:
    guessed, rest = ballot.guessed, ballot.rest / 4
    for rank, (token, length, share, occurrences) in enumerate(matches):
        case = _AGREED if token in guessed else _AGAINST if guessed else _ALONE
        evidence = [
            (case[length], 1.0),
            (case["share"], math.log(share)),
            (case["occurrences"], math.log(occurrences)),
            (case["rank"], rank > 0),
            (case["shorter"], length < matches[0].length),
            (case["rest"], rest),
        ]
        ballot.add("lookup", token, evidence)
    listed = set(ballot.evidence)
    for token, kind, share in hints:
        if token not in ballot.evidence:
            ballot.add("lookup", token, [(_HINT[bool(guessed)], 1.0), (_HINTS_REST, rest)])
        ballot.add("lookup", token, [(_HINT_KINDS[kind][token in listed], math.sqrt(share))])
