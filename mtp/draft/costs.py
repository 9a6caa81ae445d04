"""What a pass of the base costs by its size, measured on the passes that decoding makes."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Sequence

_NEIGHBOURS = 6
_SAMPLES = 7
_TRUSTED_SAMPLES = 3
# Of what a size costs over the smallest.
_DISCOUNT_IF_UNKNOWN = 0.6
_DISCOUNT_PER_IDLE_PASS = 0.0015
_MAX_DISCOUNT = 0.8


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
