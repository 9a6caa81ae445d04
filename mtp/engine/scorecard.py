"""Noticing that a head does far worse than it did when it was trained."""

import warnings

_LEAST_GUESSES = 96
# Of the recorded rate. That is over all positions, and a round mostly starts after a hard one.
_FAR_LESS = 0.4


class Scorecard:
    """Counts a head's first guesses in greedy decoding, and speaks at most once."""

    def __init__(self) -> None:
        self._guesses = self._right = 0
        self._has_spoken = False

    def record(self, was_right: bool) -> None:
        self._guesses += 1
        self._right += was_right

    def review(self, recorded: float) -> None:
        is_poor = self._right < _FAR_LESS * recorded * self._guesses
        if is_poor and self._guesses >= _LEAST_GUESSES and not self._has_spoken:
            self._has_spoken = True
            warnings.warn(
                f"The head's first guess is right {self._right / self._guesses:.0%} of the time "
                f"here, against {recorded:.0%} when it was trained. The text is unaffected. To "
                "adapt it, run `mtp train MODEL --init HEAD --data YOUR_PROMPTS --out DIR`.",
                stacklevel=1,
            )
