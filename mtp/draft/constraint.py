"""What decoding asks of a grammar."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class Constraint(Protocol):
    """Follows one sequence. `tokens` is its answer so far and then any drafts, on any branch.

    A method raises `ValueError` if the grammar is too large to follow there.
    """

    def mask(self, tokens: Sequence[int], scores: Tensor) -> Tensor:
        """Return a copy of `scores` [vocabulary] in which no forbidden token can be chosen."""

    def allowed(self, tokens: Sequence[int], candidates: Sequence[int]) -> list[bool]: ...

    def forced(self, tokens: Sequence[int]) -> int | None:
        """Return the only token that can follow, if there is one and that is cheap to know."""
