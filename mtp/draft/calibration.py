"""Each candidate's chance of being the base's next token, learned as decoding goes on.

The candidates at a node compete in a softmax, beside a score of 0 for "none of these". A score is
a weighted sum of what the head and lookup say, and each true token is a step of gradient descent.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from mtp.draft.lookup import LENGTHS, Hint, Match

Guesses = Sequence[tuple[int, float]]  # the head's best tokens and their probabilities
Name = tuple[str, object]  # of a weight

# What lookup's evidence is worth depends on whether the head agrees, disagrees or wasn't asked.
_ALONE, _AGAINST, _AGREED = "alone", "against", "agreed"
_SOURCES = {_ALONE: "lookup", _AGAINST: "lookup", _AGREED: "both"}
_FEATURES = (*LENGTHS, "share", "occurrences", "rank", "shorter", "rest")
# Where learning starts: a fit to a SmolLM2 head, on model-written prompts and on documentation.
_LOOKUP_PRIORS = {
    _ALONE: (-1.6, -0.9, 0.3, 0.9, 1.1, 3.2, 0.8, 0.4, 0.2, -0.6, 0.0),
    _AGAINST: (-1.5, -0.3, 0.8, 1.8, 2.0, 3.7, 0.9, 0.3, -0.3, -0.3, -0.9),
    _AGREED: (0.9, 1.2, 2.3, 3.4, 3.7, 5.2, 0.0, -0.1, 0.2, -0.5, 1.5),
}
# At a root, and deeper: a constant, the first guess's log odds, being first, and the gap to that.
_HEAD_PRIORS = {"head": (0.3, 0.0), "odds": (0.9, 0.8), "first": (0.0, 0.0), "gap": (0.9, 0.8)}
# A token that only a hint offers, without and with the head; then each kind for it, and for others.
_HINT_PRIORS = {
    "hint": (-2.7, -2.6),
    "hint's rest": (0.0, -0.8),
    "token": (1.7, 1.3),
    "pair": (1.6, 0.8),
    "substitute": (0.7, 1.9),
}
_FLOORS = {"odds": 0.0, "first": 0.0, "gap": 0.05}  # So the head's own order always holds.
_RATE = 0.01
_RATE_WHEN_BIASED = 0.5  # A head that is unlike the priors' must be learned within an answer.
_BIAS_WEIGHT = 0.07
_LEAST_PROBABILITY = 1e-4
_HEAD_MEMORY = 0.97


class Candidate(NamedTuple):
    chance: float  # given that the drafts before it are accepted
    token: int
    source: str
    evidence: list[tuple[Name, float]]  # the names of weights, and their factors


class Calibration:
    """Threads may share one: a lost update only delays learning."""

    def __init__(self) -> None:
        self._weights: dict[Name, float] = {}
        for priors, features in (
            (_LOOKUP_PRIORS, _FEATURES),
            (_HEAD_PRIORS | _HINT_PRIORS, (False, True)),
        ):
            for case, values in priors.items():
                self._weights |= {(case, f): v for f, v in zip(features, values, strict=True)}
        self.typical_chance = 0.5  # of the head's first guess, lately
        self._guesses = 3.0
        self._bias = 0.0  # by how much that guess has lately been better than its chance

    def weigh(
        self, guesses: Guesses, matches: Sequence[Match], hints: Sequence[Hint], depth: int
    ) -> list[Candidate]:
        """Return the candidates, likeliest first."""
        evidence: dict[int, list[tuple[Name, float]]] = {}
        sources = {}
        rest = math.log(max(1 - sum(p for _, p in guesses), _LEAST_PROBABILITY))
        deep, logs = depth > 0, [math.log(max(p, _LEAST_PROBABILITY**3)) for _, p in guesses]
        # A head with flat logits may still pick the right token, which its record shows.
        least_odds = math.log(max(self.typical_chance**3, _LEAST_PROBABILITY))
        for rank, (token, _) in enumerate(guesses):
            own = (("gap", deep), logs[rank] - logs[0]) if rank else (("first", deep), 1.0)
            odds = logs[0] - rest if rank else max(logs[0] - rest, least_odds)
            evidence[token] = [(("head", deep), 1.0), (("odds", deep), odds), own]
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
        listed = set(evidence)
        for token, kind, share in hints:
            if token not in evidence:
                evidence[token] = [
                    (("hint", bool(guesses)), 1.0),
                    (("hint's rest", True), rest / 4),
                ]
                sources[token] = "lookup"
            elif sources[token] == "head":
                sources[token] = "both"
            evidence[token].append(((kind, token in listed), math.sqrt(share)))
        weights = self._weights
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
        weights, rate = self._weights, _RATE + _RATE_WHEN_BIASED * self._bias**2
        for chance, token, _, terms in candidates:
            step = rate * ((token == true_token) - chance)
            for name, factor in terms:
                weights[name] += step * factor / (1 + factor * factor / 4)  # Large ones overshoot.
        for name in product(_FLOORS, (False, True)):
            weights[name] = max(weights[name], _FLOORS[name[0]])
        first = next((c for c in candidates if c.source != "lookup"), None)
        if first is not None:
            self._guesses = self._guesses * _HEAD_MEMORY + 1
            is_right = first.token == true_token
            self.typical_chance += (is_right - self.typical_chance) / self._guesses
            self._bias += _BIAS_WEIGHT * (is_right - first.chance - self._bias)
