"""Each candidate's chance of being the base's next token, learned as decoding goes on.

The candidates at a node compete in a softmax, beside a score of 0 for "none of these". A score is
a weighted sum of the proposers' evidence, and each true token is a step of gradient descent.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_RATE = 0.01
_RATE_WHEN_BIASED = 0.5  # A head that is unlike the priors' must be learned within an answer.
_BIAS_WEIGHT = 0.07
_MEMORY = 0.97


@dataclass(frozen=True, eq=False, slots=True)
class Feature:
    """A kind of evidence, whose weight is learned."""

    prior: float
    floor: float = -math.inf


Evidence = list[tuple[Feature, float]]


@dataclass(slots=True)
class Ballot:
    """What the proposers say at one node. Each adds to it in turn, and may read the others'."""

    allowed: Callable[[list[int]], list[bool]] | None = None  # by a grammar
    evidence: dict[int, Evidence] = field(default_factory=dict)  # by token
    sources: dict[int, str] = field(default_factory=dict)
    # The tokens that a paid step has given, and the log of the probability that it left to others.
    guessed: frozenset[int] = frozenset()
    rest: float = 0.0

    def add(self, source: str, token: int, evidence: Evidence) -> None:
        if token in self.evidence:
            self.evidence[token] += evidence
            self.sources[token] = source if self.sources[token] == source else "both"
        else:
            self.evidence[token], self.sources[token] = evidence, source

    def forbidden(self, tokens: list[int]) -> set[int]:
        if self.allowed is None or not tokens:
            return set()
        verdicts = zip(tokens, self.allowed(tokens), strict=True)
        return {token for token, is_allowed in verdicts if not is_allowed}


class Candidate(NamedTuple):
    chance: float  # given that the drafts before it are accepted
    token: int
    source: str
    evidence: Evidence
    is_guessed: bool


class _Weights(dict[Feature, float]):
    def __missing__(self, feature: Feature) -> float:
        return self.setdefault(feature, feature.prior)


class Calibration:
    """Threads may share one: a lost update only delays learning."""

    def __init__(self) -> None:
        self._weights = _Weights()
        self.typical_chance = 0.5  # of a paid step's likeliest token, lately
        self._guesses = 3.0
        self._bias = 0.0  # by how much that token has lately been better than its chance

    def weigh(self, ballot: Ballot) -> list[Candidate]:
        """Return the candidates, likeliest first."""
        weights = self._weights
        odds_of = [
            math.exp(min(sum([weights[feature] * factor for feature, factor in terms]), 50))
            for terms in ballot.evidence.values()
        ]
        total = 1 + sum(odds_of)
        candidates = [
            Candidate(odds / total, token, ballot.sources[token], terms, token in ballot.guessed)
            for odds, (token, terms) in zip(odds_of, ballot.evidence.items(), strict=True)
        ]
        return sorted(candidates, key=lambda candidate: -candidate.chance)

    def learn(self, candidates: Sequence[Candidate], true_token: int) -> None:
        weights, rate = self._weights, _RATE + _RATE_WHEN_BIASED * self._bias**2
        for chance, token, _, terms, _ in candidates:
            step = rate * ((token == true_token) - chance)
            for feature, factor in terms:
                weights[feature] += step * factor / (1 + factor**2 / 4)  # Large ones overshoot.
        for feature, weight in list(weights.items()):
            if weight < feature.floor:
                weights[feature] = feature.floor
        if (first := next((c for c in candidates if c.is_guessed), None)) is not None:
            self._guesses = self._guesses * _MEMORY + 1
            is_right = first.token == true_token
            self.typical_chance += (is_right - self.typical_chance) / self._guesses
            self._bias += _BIAS_WEIGHT * (is_right - first.chance - self._bias)
