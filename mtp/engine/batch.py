"""The requests that share a target's passes."""

from dataclasses import dataclass, field

from mtp.draft.model import ModelProposer
from mtp.engine.request import Request
from mtp.engine.sequence import Sequence
from mtp.target.interface import Target


@dataclass(eq=False)
class Batch:
    """A sequence has the same row in the target and in the proposer."""

    target: Target
    proposer: ModelProposer | None
    requests: dict[Request, list[int]] = field(default_factory=dict)  # with their rows
    sequences: dict[int, Sequence] = field(default_factory=dict)  # by row
    highest_row: int = 0  # that it has ever used
