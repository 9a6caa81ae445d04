"""What a tree asks of any source of drafts, and what such a source may know of a sequence."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from torch import Tensor

from mtp.draft.calibration import Ballot, Calibration
from mtp.draft.constraint import Constraint

if TYPE_CHECKING:
    from mtp.draft.lookup import Lookup

Branch = tuple[int, ...]  # the drafts from a tree's root to a node


class Guide(Protocol):
    """What drafts can know of how a sequence's tokens will be chosen."""

    constraint: Constraint | None
    temperature: float  # that does roughly what its sampling does, or 0 if that is greedy
    weight: float  # what an accepted draft is worth, in tokens
    needs_logits: bool  # for its next token, which may be given

    @property
    def revocable(self) -> int:
        """How many of its last tokens may yet be taken back."""

    @property
    def tokens(self) -> list[int]:
        """The answer so far."""

    def noise(self, depth: int) -> Tensor:
        """Return the exponential noise [vocabulary] of the draw that many after the next."""


class Text(Protocol):
    """A sequence. The base has read all of its tokens but the last, which is its tree's root."""

    tokens: list[int]
    # The base's, as `ModelOutput` has them. The last gave the newest token, and so on backwards.
    # They may begin later than the tokens do.
    states: list[Tensor]
    # How many of them a draft model holds, each with the right token after it. It raises this,
    # and the sequence lowers it when tokens are taken back.
    observed: int
    lookup: "Lookup | None"
    calibration: Calibration

    @property
    def guide(self) -> Guide: ...


class Expansion(NamedTuple):
    """Nodes of one depth, below which a tree wants candidates."""

    texts: Mapping[int, Text]  # by row, of those nodes
    nodes: Sequence[tuple[int, Branch]]
    width: int  # the most nodes in a row's level
    # For a proposer that must settle at the roots how many steps it runs: the number that pays.
    steps: Callable[[], int]


class Proposer(Protocol):
    """Offers candidates at the nodes of one batch's trees: for nothing, or after a paid step."""

    @property
    def step_depth(self) -> int:
        """For how many levels a step gives candidates."""

    def start_round(self) -> None: ...

    def can_expand(self, row: int, branch: Branch) -> bool:
        """Say whether a step could give candidates to follow that node."""

    def expand(self, expansion: Expansion) -> float:
        """Run a step, or several. Return the seconds of one."""

    def propose(self, row: int, text: Text, branch: Branch, ballot: Ballot) -> None:
        """Add what is known to follow a node."""
