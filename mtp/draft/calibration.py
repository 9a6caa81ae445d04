"""Each candidate's chance of being the base's next token, learned as decoding goes on.

The candidates at a node compete in a softmax, beside a score of 0 for "none of these". A score is
a weighted sum of what the head and lookup say, and each true token is a step of gradient descent.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from mtp.draft.lookup import LENGTHS, Match

Guesses = Sequence[tuple[int, float]]  # the head's best tokens and their probabilities

# What lookup's evidence is worth depends on whether the head agrees, disagrees or wasn't asked.
_ALONE, _AGAINST, _AGREED = "alone", "against", "agreed"
_SOURCES = {_ALONE: "lookup", _AGAINST: "lookup", _AGREED: "both"}
_PRIORS = {
    **{("odds", deep): 1.0 for deep in (False, True)},
    **{("head", deep): 0.0 for deep in (False, True)},
    **{
        (case, name): 0.0
        for case in _SOURCES
        for name in ("share", "occurrences", "rank", "shorter", "rest")
    },
    **{(case, n): 0.0 for case in _SOURCES for n in LENGTHS},
}
_RATE = 0.01
_LEAST_SLOPE = 0.05  # The head's own order always holds.
_LEAST_PROBABILITY = 1e-4
_HEAD_MEMORY = 0.97


class Candidate(NamedTuple):
    chance: float  # given that the drafts before it are accepted
    token: int
    source: str
    evidence: list[tuple[tuple[str, object], float]]  # the names of weights, and their factors


class Calibration:
    """Threads may share one: a lost update only delays learning."""

    def __init__(self) -> None:
        self.weights: dict[tuple[str, object], float] = dict(_PRIORS)
        self.typical_chance = 0.5  # of the head's first guess, lately
        self._guesses = 6.0

    def weigh(self, guesses: Guesses, matches: Sequence[Match], depth: int) -> list[Candidate]:
        """Return the candidates, likeliest first."""
        evidence: dict[int, list[tuple[tuple[str, object], float]]] = {}
        sources = {}
        rest = math.log(max(1 - sum(p for _, p in guesses), _LEAST_PROBABILITY))
        for token, probability in guesses:
            odds = math.log(max(probability, _LEAST_PROBABILITY**3)) - rest
            evidence[token] = [(("odds", depth > 0), odds), (("head", depth > 0), 1.0)]
            sources[token] = "head"
        for rank, (token, length, share, occurrences) in enumerate(matches):
            case = _AGREED if token in evidence else _AGAINST if guesses else _ALONE
            sources[token] = _SOURCES[case]
            evidence.setdefault(token, []).extend(
                (
                    ((case, length), 1.0),
                    ((case, "share"), math.log(share)),
                    ((case, "occurrences"), math.log(occurrences)),
                    ((case, "rank"), rank > 0),
                    ((case, "shorter"), length < matches[0].length),
                    ((case, "rest"), rest / 4),
                )
            )
        weights = self.weights
        odds_of = [
            math.exp(min(sum([weights[name] * factor for name, factor in terms]), 50))
            for terms in evidence.values()
        ]
        total = 1 + sum(odds_of)
        candidates = [
            Candidate(odds / total, token, sources[token], terms)
            for odds, (token, terms) in zip(odds_of, evidence.items(), strict=True)
        ]
        return sorted(candidates, key=lambda candidate: -candidate.chance)

    def learn(self, candidates: Sequence[Candidate], true_token: int) -> None:
        weights = self.weights
        for chance, token, _, terms in candidates:
            step = _RATE * ((token == true_token) - chance)
            for name, factor in terms:
                weights[name] += step * factor
        for deep in (False, True):
            weights["odds", deep] = max(weights["odds", deep], _LEAST_SLOPE)
        first = next((c.token for c in candidates if c.source != "lookup"), None)
        if first is not None:
            self._guesses = self._guesses * _HEAD_MEMORY + 1
            self.typical_chance += ((first == true_token) - self.typical_chance) / self._guesses
