"""How many drafts are worth checking, from the measured cost of a pass."""

import math
import statistics
from collections.abc import Sequence

MAX_DRAFTS = 15
_NEIGHBOURS = 6
_SAMPLES = 7
_TRUSTED_SAMPLES = 3
_DISCOUNT_IF_UNKNOWN = 0.15
_DISCOUNT_PER_IDLE_PASS = 0.0007
_MAX_DISCOUNT = 0.6
_HEAD_MARGIN = 1.5  # A right draft must also pay for its place in the pass.
_PROBING_SHARE = 0.01  # of the time, for a head that doesn't pay


class DepthControl:
    """Picks the depth that gives the most tokens per second.

    A pass's cost is not smooth in its size: four tokens can be cheaper than three. So each depth
    has its own cost. Context length and load move all costs together, so a pass is compared only
    with the passes just before it.
    Threads may share one: a lost update only delays learning.
    """

    def __init__(self, cost_per_draft: float) -> None:
        """`cost_per_draft` is the share that a draft adds to a pass, until that is measured."""
        self._cost_per_draft = cost_per_draft
        self._samples: list[list[float]] = [[] for _ in range(MAX_DRAFTS + 1)]
        self._costs = self._estimate_costs()
        self._recent: list[tuple[int, float]] = []  # depths and seconds
        self._draft_seconds: list[float] = []
        self._passes_without_head = 0
        self._tokens, self._units = 1.0, 1.0  # running means over recent passes
        self._passes = 0
        self._last_used = [0] * (MAX_DRAFTS + 1)

    def best_depth(self, chances: Sequence[float]) -> int:
        """Choose how many of the drafts to send, given each one's chance of acceptance."""
        values = self._values(chances)
        return values.index(max(values))

    def worth_starting(self, typical: float) -> bool:
        """Say whether to run the head at all. One that doesn't pay is still tried now and then."""
        is_due = self._passes_without_head * _PROBING_SHARE >= self._draft_cost()
        return is_due or typical > _HEAD_MARGIN * self._draft_price()

    def worth_drafting(self, chances: Sequence[float], typical: float, limit: int) -> bool:
        """Say whether more steps of the head, each right with chance `typical`, would pay."""
        done = len(chances)
        values = self._values([*chances, *[typical] * (limit - done)])
        price = self._draft_price()
        hoped = [value - price * extra for extra, value in enumerate(values[done + 1 :], 1)]
        return bool(hoped) and max(hoped) > max(values[: done + 1])

    def best_chain(self, typical: float, lengths: Sequence[int]) -> int:
        """Choose how many steps to run where that must be settled before the first."""
        price = self._draft_price()
        return max(lengths, key=lambda k: max(self._values([typical] * k)) - price * k)

    def record_draft(self, seconds: float) -> None:
        """Note the time that one step of the head took."""
        self._draft_seconds = [*self._draft_seconds, seconds][-_SAMPLES:]
        self._passes_without_head = 0

    def record_pass(self, depth: int, seconds: float, tokens: int) -> None:
        """Note that checking `depth` drafts took `seconds` and gave `tokens`."""
        if depth > MAX_DRAFTS:
            return
        samples = self._samples[depth]
        others = [(d, took) for d, took in self._recent if d != depth]
        if len(others) > 1:  # One alone may have been disturbed.
            samples.append(seconds / self._seconds_per_unit(others))
        elif not others and len(samples) < _TRUSTED_SAMPLES:
            samples.append(self._costs[depth])
        del samples[:-_SAMPLES]
        self._recent = [*self._recent, (depth, seconds)][-_NEIGHBOURS:]
        self._passes += 1
        self._passes_without_head += 1
        self._last_used[depth] = self._passes
        self._costs = self._estimate_costs()
        self._tokens += 0.05 * (tokens - self._tokens)
        self._units += 0.05 * (self._costs[depth] - self._units)

    def _seconds_per_unit(self, passes: list[tuple[int, float]]) -> float:
        return statistics.median_low(seconds / self._costs[depth] for depth, seconds in passes)

    def _draft_cost(self) -> float:
        """Return the units of time that one step of the head takes."""
        seconds = sorted(self._draft_seconds)
        if not self._recent or len(seconds) < _TRUSTED_SAMPLES:
            return 0.0
        # A low quantile, as early steps include compiling and capturing.
        return seconds[len(seconds) // 4] / self._seconds_per_unit(self._recent)

    def _draft_price(self) -> float:
        """Return the tokens that one step of the head costs."""
        return self._price() * self._draft_cost()

    def _price(self) -> float:
        """Return the tokens that a unit of time yields on average."""
        return self._tokens / self._units

    def _values(self, chances: Sequence[float]) -> list[float]:
        """For each depth, the tokens to expect less those that its time would yield elsewhere."""
        price, reach, expected = self._price(), 1.0, 0.0
        costs = [self._hoped_cost(depth) for depth in range(len(chances) + 1)]
        values = [-price * costs[0]]
        for chance, cost in zip(chances, costs[1:], strict=True):
            reach *= chance
            expected += reach
            values.append(expected - price * cost)
        return values

    def _hoped_cost(self, depth: int) -> float:
        """Discount a depth that is little known or long unused, so that it gets another try."""
        discount = _DISCOUNT_PER_IDLE_PASS * (self._passes - self._last_used[depth])
        if len(self._samples[depth]) < _TRUSTED_SAMPLES:
            discount += _DISCOUNT_IF_UNKNOWN
        cost = self._costs[depth]
        # Hope alone must not make hopeless drafts look better than none.
        floor = min(cost, (3 * self._costs[0] + cost) / 4) if depth else 0.0
        return max(cost * (1 - min(discount, _MAX_DISCOUNT)), floor)

    def _estimate_costs(self) -> list[float]:
        measured = [statistics.median_low(s) if s else None for s in self._samples]
        cheapest_deeper = math.inf
        for depth, cost in reversed(list(enumerate(measured))):
            if cost and len(self._samples[depth]) < _TRUSTED_SAMPLES:
                # A shape's first passes are slow, as they also try out matrix products.
                measured[depth] = min(cost, cheapest_deeper)
            cheapest_deeper = min(cheapest_deeper, cost or math.inf)
        anchor = next(((d, cost) for d, cost in enumerate(measured) if cost), (0, 1.0))
        costs = []
        for depth, known in enumerate(measured):
            anchor = (depth, known) if known else anchor
            growth = (1 + self._cost_per_draft * depth) / (1 + self._cost_per_draft * anchor[0])
            costs.append(anchor[1] * growth)
        return costs
