"""What passes cost, as decoding measures them, and how many drafts are worth that.

The size that is sent has the most expected tokens, less those that its time would otherwise yield.
A head that doesn't pay is switched off, and tried again for a small share of the time.
"""

import math
import statistics
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from itertools import accumulate

from mtp.block.cache import bucket

_CPU_SIZES = range(16)
_GPU_SIZES = (0, 1, 3, 7, 15, 31, 63)  # With the root, the widths that have graphs.
# What a draft adds to a pass over one row, until it has been measured.
_CPU_COST_PER_DRAFT, _GPU_COST_PER_DRAFT = 0.08, 0.01
_NEIGHBOURS = 6
_SAMPLES = 7
_TRUSTED_SAMPLES = 3
# Of what a size costs over the smallest.
_DISCOUNT_IF_UNKNOWN = 0.6
_DISCOUNT_PER_IDLE_PASS = 0.0015
_MAX_DISCOUNT = 0.8
_STEP_SAMPLES, _TRUSTED_STEPS = 7, 3
_PROBING_SHARE = 0.01  # of the time, for a head that doesn't pay
_MEMORY = 0.95


class PassCosts:
    """A size counts tokens past the first, and costs are in arbitrary units.

    The cost is not smooth: four tokens can be cheaper than three. So each size has its own. Context
    length and load move all costs together, so a pass is compared only with those just before it.
    Threads may share one: a lost update only delays learning.
    """

    def __init__(self, sizes: Sequence[int], cost_per_token: float) -> None:
        """`sizes` rise from 0. A token adds `cost_per_token` of a pass, until that is measured."""
        self.sizes, self._cost_per_token = sizes, cost_per_token
        self._samples: list[list[float]] = [[] for _ in sizes]
        self._recent: list[tuple[int, float]] = []  # sizes and seconds
        self._passes = 0
        self._last_used = [0] * len(sizes)
        self._estimate()

    def expected(self, size: int) -> float:
        return self._at(self._costs, size)

    def hoped(self, size: int) -> float:
        """Discount a size that is little known or long unused, so that it gets another try."""
        return self._at(self._hoped, size)

    def seconds_per_unit(self) -> float | None:
        return self._seconds_per_unit(self._recent) if self._recent else None

    def record(self, size: int, seconds: float) -> None:
        if size <= self.sizes[-1]:
            index = bisect_left(self.sizes, size)
            size, samples = self.sizes[index], self._samples[index]
            others = [(other, took) for other, took in self._recent if other != size]
            if len(others) > 1:  # One alone may have been disturbed.
                samples.append(seconds / self._seconds_per_unit(others))
            elif not others and len(samples) < _TRUSTED_SAMPLES:
                samples.append(self._costs[index])
            del samples[:-_SAMPLES]
            self._passes += 1
            self._last_used[index] = self._passes
            self._estimate()
        self._recent = [*self._recent, (size, seconds)][-_NEIGHBOURS:]

    def _at(self, costs: list[float], size: int) -> float:
        if size <= self.sizes[-1]:
            return costs[bisect_left(self.sizes, size)]
        # Such a pass is bound by arithmetic, but for the cost of about two tokens.
        return self._costs[-1] * (size + 3) / (self.sizes[-1] + 3)

    def _seconds_per_unit(self, passes: list[tuple[int, float]]) -> float:
        return statistics.median_low(seconds / self.expected(size) for size, seconds in passes)

    def _estimate(self) -> None:
        measured = [statistics.median_low(s) if s else None for s in self._samples]
        cheapest_larger = math.inf
        for index, cost in reversed(list(enumerate(measured))):
            if cost and (len(self._samples[index]) < _TRUSTED_SAMPLES or index == 0):
                # A shape's first passes are slow, as they may compile or capture.
                measured[index] = min(cost, cheapest_larger)
            cheapest_larger = min(cheapest_larger, cost or math.inf)
        pairs = list(zip(self.sizes, measured, strict=True))
        anchor = next(((size, cost) for size, cost in pairs if cost), (0, 1.0))
        costs, hoped = [], []
        for index, (size, known) in enumerate(pairs):
            anchor = (size, known) if known else anchor
            growth = (1 + self._cost_per_token * size) / (1 + self._cost_per_token * anchor[0])
            costs.append(anchor[1] * growth)
            discount = _DISCOUNT_PER_IDLE_PASS * (self._passes - self._last_used[index])
            discount += _DISCOUNT_IF_UNKNOWN * (len(self._samples[index]) < _TRUSTED_SAMPLES)
            # At best it costs what a size well below it does.
            excess = max(costs[-1] - costs[max(index - 3, 0)], 0)
            hoped.append(costs[-1] - min(discount, _MAX_DISCOUNT) * excess)
        self._costs, self._hoped = costs, hoped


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


class Budgets:
    """One for each kind of pass, and for about each number of rows."""

    def __init__(self) -> None:
        self._costs: dict[Hashable, PassCosts] = {}
        self._budgets: dict[Hashable, Budget] = {}

    def get(
        self, target: str, sizes: Sequence[int] | None, pools_rows: bool, is_cpu: bool, rows: int
    ) -> Budget:
        """`sizes` are the only numbers of drafts that the target offers, if it has such."""
        rows, sizes = bucket(rows), sizes or (_CPU_SIZES if is_cpu else _GPU_SIZES)
        if (key := (target, sizes, rows)) not in self._budgets:
            width = 1 if pools_rows else rows  # Then all batches measure the same costs.
            per_draft = (_CPU_COST_PER_DRAFT if is_cpu else _GPU_COST_PER_DRAFT) * width**0.5
            costs = PassCosts(sizes, min(per_draft, 0.9))
            costs = self._costs.setdefault((target, sizes, width), costs)
            self._budgets[key] = Budget(costs, pools_rows, rows)
        return self._budgets[key]
