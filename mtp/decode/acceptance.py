"""How likely a draft is to be accepted, learned from the drafts like it."""

from typing import NamedTuple

from mtp.decode.lookup import MATCH_PRIORS, Match

_CONFIDENCE_BINS = 10
_PRIOR_WEIGHT = 6.0
_MEMORY = 0.99
_HEAD_MEMORY = 0.97


class Candidate(NamedTuple):
    token: int
    chance: float  # given that the drafts before it are accepted
    kind: tuple[str, int, int]  # its source, the head's confidence bin, the match's length


class AcceptanceRecord:
    def __init__(self) -> None:
        self._counts: dict[tuple[str, int, int], tuple[float, float]] = {}
        self.typical_chance = 0.55  # of the head's recent drafts
        self._head_drafts = _PRIOR_WEIGHT

    def candidates(self, guess: tuple[int, float] | None, match: Match | None) -> list[Candidate]:
        """Weigh the head's token and confidence against a match; return the likelier first."""
        token, head = guess or (-1, 0.0)
        text = MATCH_PRIORS[match.length] if match else 0.0
        if guess and match and token == match.token:
            priors = [("both", token, 1 - (1 - head) * (1 - text))]
        else:  # At most one of them is right.
            priors = [("head", token, head * (1 - text) / (1 - head * text))] if guess else []
            if match:
                priors.append(("lookup", match.token, text * (1 - head) / (1 - head * text)))
        level = min(int(head * _CONFIDENCE_BINS), _CONFIDENCE_BINS - 1) if guess else -1
        found = []
        for source, token, prior in priors:
            kind = (source, level, match.length if match else 0)
            right, seen = self._counts.get(kind, (0.0, 0.0))
            chance = (right + _PRIOR_WEIGHT * prior) / (seen + _PRIOR_WEIGHT)
            found.append(Candidate(token, chance, kind))
        return sorted(found, key=lambda candidate: -candidate.chance)

    def record(self, candidate: Candidate, true_token: int) -> None:
        right, seen = self._counts.get(candidate.kind, (0.0, 0.0))
        was_right = candidate.token == true_token
        self._counts[candidate.kind] = (right * _MEMORY + was_right, seen * _MEMORY + 1)
        if candidate.kind[0] != "lookup":
            self._head_drafts = self._head_drafts * _HEAD_MEMORY + 1
            self.typical_chance += (was_right - self.typical_chance) / self._head_drafts
