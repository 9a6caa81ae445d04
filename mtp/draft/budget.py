"""How many drafts, and steps of the head, are worth their measured cost."""

import statistics
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from mtp.draft.costs import PassCosts

_STEP_SAMPLES, _TRUSTED_STEPS = 7, 3
_PROBING_SHARE = 0.01  # of the time, for a head that doesn't pay
_MEMORY = 0.95


class Budget:
    """Prices time in the tokens that it has been yielding, for batches of about one size."""

    def __init__(self, costs: PassCosts, pools_rows: bool, rows: int) -> None:
        """With `pools_rows` a pass costs by all its tokens, and otherwise by its widest row's."""
        self._costs, self.pools_rows = costs, pools_rows
        self._step_seconds: list[float] = []
        self._passes_without_head = 0
        self._tokens, self._units = float(rows), costs.expected(pools_rows * (rows - 1))
        self._rounds = 0
        self.start_round(rows)

    def start_round(self, rows: int, prompt_tokens: int = 0) -> None:
        """Set the prices for a pass with that many trees, beside that much of other prompts."""
        rows += prompt_tokens
        costs, sizes = self._costs, self._costs.sizes
        self._roots, rate = self.pools_rows * (rows - 1), self._tokens / self._units
        self._options = [0, *(size - self._roots for size in sizes if size > self._roots)]
        if self._roots:
            self._options += range(self._options[-1] + 1, 4 * rows, 1 + rows // 8)
        self._prices = [rate * costs.hoped(self._roots + drafts) for drafts in self._options]
        unit, step = costs.seconds_per_unit(), 0.0
        if unit and len(self._step_seconds) >= _TRUSTED_STEPS:
            # A median, as some steps include reading a prompt or capturing a graph.
            step = statistics.median_low(self._step_seconds) / unit
        self.step_price = rate * step
        self.is_probe_due = self._passes_without_head * _PROBING_SHARE * self._units >= step

    def best(self, gains: Sequence[float]) -> tuple[int, float]:
        """Choose how many drafts to send, given the tokens to expect of each, most first.

        Also returns their worth: those tokens, less what the pass's time would yield elsewhere.
        """
        sums, count = [0.0, *accumulate(gains)], len(gains)
        options = self._options[: bisect_left(self._options, count) + 1]
        pairs = zip(options, self._prices, strict=False)
        worth, fewest = max([(sums[min(size, count)] - price, -size) for size, price in pairs])
        return min(-fewest, count), worth

    def record_step(self, seconds: float) -> None:
        """Note the time that one step of the head took."""
        self._step_seconds = [*self._step_seconds, seconds][-_STEP_SAMPLES:]
        self._passes_without_head = 0

    def record_round(
        self, drafts: Sequence[int], pass_seconds: float, seconds: float, tokens: int
    ) -> None:
        """Note a round in which rows had these numbers of drafts, and which gave `tokens`."""
        if pass_seconds <= 0:
            return
        size = self._roots + sum(drafts) if self.pools_rows else max(drafts)
        self._costs.record(size, pass_seconds)
        self._passes_without_head += 1
        self._rounds += 1
        weight = max(1 - _MEMORY, 1 / (self._rounds + 2))
        units = self._costs.expected(size) * min(seconds / pass_seconds, 2)
        self._tokens += weight * (tokens - self._tokens)
        self._units += weight * (units - self._units)
