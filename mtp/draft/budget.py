"""How many drafts, and steps of the head, are worth their measured cost."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

_NEIGHBOURS = 6
_SAMPLES = 7
_TRUSTED_SAMPLES = 3
_DISCOUNT_IF_UNKNOWN = 0.15
_DISCOUNT_PER_IDLE_PASS = 0.0007
_MAX_DISCOUNT = 0.6
_PROBING_SHARE = 0.01  # of the time, for a head that doesn't pay


class Budget:
    """Picks the size of tree that gives the most tokens per second.

    A pass's cost is not smooth in its size: four tokens can be cheaper than three. So each size
    has its own cost. Context length and load move all costs together, so a pass is compared only
    with the passes just before it.
    Threads may share one: a lost update only delays learning.
    """

    def __init__(self, sizes: Sequence[int], cost_per_draft: float) -> None:
        """`sizes` rise from 0. A draft adds `cost_per_draft` of a pass, until that is measured."""
        self.sizes, self._cost_per_draft = sizes, cost_per_draft
        self._samples: list[list[float]] = [[] for _ in sizes]
        self._costs = self._estimate_costs()
        self._recent: list[tuple[int, float]] = []  # indices of sizes, and seconds
        self._step_seconds: list[float] = []
        self._passes_without_head = 0
        self._tokens, self._units = 1.0, 1.0  # running means over recent rounds
        self._passes = 0
        self._last_used = [0] * len(sizes)
        self._set_prices()

    def best(self, gains: Sequence[float]) -> tuple[int, float]:
        """Choose how many drafts to send, given the tokens to expect of each, most first.

        Also returns their worth: those tokens, less what the pass's time would yield elsewhere.
        """
        sums = [0.0, *accumulate(gains)]
        options = zip(
            self.sizes[: bisect_left(self.sizes, len(gains)) + 1], self._prices, strict=False
        )
        worth, size = max((sums[min(n, len(gains))] - price, -n) for n, price in options)
        return min(-size, len(gains)), worth

    @property
    def is_probe_due(self) -> bool:
        """Whether to run the head even if it doesn't seem to pay."""
        return self._passes_without_head * _PROBING_SHARE >= self._step_cost

    def record_step(self, seconds: float) -> None:
        """Note the time that one step of the head took."""
        self._step_seconds = [*self._step_seconds, seconds][-_SAMPLES:]
        self._passes_without_head = 0

    def record_pass(self, size: int, seconds: float, round_seconds: float, tokens: float) -> None:
        """Note that checking `size` drafts took `seconds`, in a round that gave `tokens`."""
        if size > self.sizes[-1] or seconds <= 0:
            return
        index = bisect_left(self.sizes, size)
        samples = self._samples[index]
        others = [(other, took) for other, took in self._recent if other != index]
        if len(others) > 1:  # One alone may have been disturbed.
            samples.append(seconds / self._seconds_per_unit(others))
        elif not others and len(samples) < _TRUSTED_SAMPLES:
            samples.append(self._costs[index])
        del samples[:-_SAMPLES]
        self._recent = [*self._recent, (index, seconds)][-_NEIGHBOURS:]
        self._passes += 1
        self._passes_without_head += 1
        self._last_used[index] = self._passes
        self._costs = self._estimate_costs()
        self._tokens += 0.05 * (tokens - self._tokens)
        self._units += 0.05 * (self._costs[index] * min(round_seconds / seconds, 2) - self._units)
        self._set_prices()

    def _set_prices(self) -> None:
        """Turn costs into the tokens that their time yields on average."""
        rate, seconds = self._tokens / self._units, sorted(self._step_seconds)
        self._prices = [rate * self._hoped_cost(index) for index in range(len(self.sizes))]
        self._step_cost = 0.0
        if self._recent and len(seconds) >= _TRUSTED_SAMPLES:
            # A low quantile, as early steps include reading prompts and capturing graphs.
            self._step_cost = seconds[len(seconds) // 4] / self._seconds_per_unit(self._recent)
        self.step_price = rate * self._step_cost

    def _seconds_per_unit(self, passes: list[tuple[int, float]]) -> float:
        return statistics.median_low(seconds / self._costs[index] for index, seconds in passes)

    def _hoped_cost(self, index: int) -> float:
        """Discount a size that is little known or long unused, so that it gets another try."""
        discount = _DISCOUNT_PER_IDLE_PASS * (self._passes - self._last_used[index])
        if len(self._samples[index]) < _TRUSTED_SAMPLES:
            discount += _DISCOUNT_IF_UNKNOWN
        cost = self._costs[index]
        # Hope alone must not make hopeless drafts look better than none.
        floor = min(cost, (3 * self._costs[0] + cost) / 4) if index else 0.0
        return max(cost * (1 - min(discount, _MAX_DISCOUNT)), floor)

    def _estimate_costs(self) -> list[float]:
        measured = [statistics.median_low(s) if s else None for s in self._samples]
        cheapest_larger = math.inf
        for index, cost in reversed(list(enumerate(measured))):
            if cost and len(self._samples[index]) < _TRUSTED_SAMPLES:
                # A shape's first passes are slow, as they may compile or capture.
                measured[index] = min(cost, cheapest_larger)
            cheapest_larger = min(cheapest_larger, cost or math.inf)
        pairs = list(zip(self.sizes, measured, strict=True))
        anchor = next(((size, cost) for size, cost in pairs if cost), (0, 1.0))
        costs = []
        for size, known in pairs:
            anchor = (size, known) if known else anchor
            growth = (1 + self._cost_per_draft * size) / (1 + self._cost_per_draft * anchor[0])
            costs.append(anchor[1] * growth)
        return costs
