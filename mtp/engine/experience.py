"""What calls with one base and one head, or none, have measured and captured."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from mtp.block.graphs import Capture, capture_for
from mtp.draft.budget import Budget
from mtp.draft.calibration import Calibration
from mtp.draft.costs import PassCosts
from mtp.draft.guesser import Guesser
from mtp.draft.step import FusedStep
from mtp.engine.scorecard import Scorecard
from mtp.head.module import Head
from mtp.target.interface import Target
from mtp.target.spare import Spare, Turn
from mtp_kernels.backend import Path

_CPU_SIZES = range(16)
_GPU_SIZES = (0, 1, 3, 7, 15, 31, 63)  # With the root, the widths that have graphs.
# What a draft adds to a pass over one row, until it has been measured.
_CPU_COST_PER_DRAFT, _GPU_COST_PER_DRAFT = 0.08, 0.01


class Experience:
    def __init__(self) -> None:
        self.greedy, self.sampled = Calibration(), Calibration()
        self.scorecard = Scorecard()
        self._costs: dict[Hashable, PassCosts] = {}
        self._budgets: dict[Hashable, Budget] = {}
        self._spare = Spare[Guesser]()

    def budget(self, target: Target, is_cpu: bool, rows: int) -> Budget:
        """Return the budget for passes over about this many rows."""
        rows = 1 << (rows - 1).bit_length()
        sizes = target.sizes or (_CPU_SIZES if is_cpu else _GPU_SIZES)
        key, pools_rows = (target.name, sizes, rows), target.skips_padding
        if key not in self._budgets:
            width = 1 if pools_rows else rows  # Then all batches measure the same costs.
            per_draft = (_CPU_COST_PER_DRAFT if is_cpu else _GPU_COST_PER_DRAFT) * width**0.5
            costs = PassCosts(sizes, min(per_draft, 0.9))
            costs = self._costs.setdefault((target.name, sizes, width), costs)
            self._budgets[key] = Budget(costs, pools_rows, rows)
        return self._budgets[key]

    @contextmanager
    def guesser(
        self, head: Head, path: Path, capture: Capture | None, batch: int, turn: Turn
    ) -> Iterator[tuple[Guesser, bool]]:
        """Lend a guesser, and say if it holds the earlier turn. A failed call returns none."""
        key = head.draft_weights(), path, batch
        guesser, is_continued = self._spare.take(key, turn)
        guesser = guesser or Guesser(FusedStep(*key), capture or capture_for(head.output.device))
        yield guesser, is_continued
        self._spare.put(key, guesser, turn, guesser.guesses_at_once)
