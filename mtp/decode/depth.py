"""How many drafts are worth checking, from the measured cost of a pass."""

import statistics
from collections.abc import Sequence

MAX_DRAFTS = 15
_NEIGHBOURS = 3
_SAMPLES = 7
_TRUSTED_SAMPLES = 3
_GUESSED_COST_PER_DRAFT = 0.04
_DISCOUNT_IF_UNKNOWN = 0.15
_DISCOUNT_PER_IDLE_PASS = 0.0007
_MAX_DISCOUNT = 0.6


class DepthControl:
    """Picks the depth that gives the most tokens per second.

    A pass's cost is not smooth in its size: four tokens can be cheaper than three. So each depth
    has its own cost. Context length and load move all costs together, so a pass is compared only
    with the passes just before it.
    Threads may share one: a lost update only delays learning.
    """

    def __init__(self) -> None:
        self._samples: list[list[float]] = [[] for _ in range(MAX_DRAFTS + 1)]
        self._costs = self._estimate_costs()
        self._recent: list[tuple[int, float]] = []  # depths and seconds
        self._draft_seconds = 0.0
        self._tokens, self._units = 1.0, 1.0  # running means over recent passes
        self._passes = 0
        self._last_used = [0] * (MAX_DRAFTS + 1)

    def best_depth(self, chances: Sequence[float]) -> int:
        """Choose how many of the drafts to send, given each one's chance of acceptance."""
        values = self._values(chances)
        return values.index(max(values))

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
        # The first may include a compilation, so a faster step replaces the estimate at once.
        usual = min(self._draft_seconds or seconds, 2 * seconds)
        self._draft_seconds = usual + 0.1 * (min(seconds, 2 * usual) - usual)

    def record_pass(self, depth: int, seconds: float, tokens: int) -> None:
        """Note that checking `depth` drafts took `seconds` and gave `tokens`."""
        if depth > MAX_DRAFTS:
            return
        samples = self._samples[depth]
        others = [(d, took) for d, took in self._recent if d != depth]
        if others:
            samples.append(seconds / self._seconds_per_unit(others))
        elif len(samples) < _TRUSTED_SAMPLES:
            samples.append(self._costs[depth])
        del samples[:-_SAMPLES]
        self._recent = [*self._recent, (depth, seconds)][-_NEIGHBOURS:]
        self._passes += 1
        self._last_used[depth] = self._passes
        self._costs = self._estimate_costs()
        self._tokens += 0.05 * (tokens - self._tokens)
        self._units += 0.05 * (self._costs[depth] - self._units)

    def _seconds_per_unit(self, passes: list[tuple[int, float]]) -> float:
        return statistics.median_low(seconds / self._costs[depth] for depth, seconds in passes)

    def _draft_price(self) -> float:
        """Return the tokens that one step of the head costs."""
        if not self._recent:
            return 0.0
        return self._price() * self._draft_seconds / self._seconds_per_unit(self._recent)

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
        return self._costs[depth] * (1 - min(discount, _MAX_DISCOUNT))

    def _estimate_costs(self) -> list[float]:
        measured = [statistics.median_low(s) if s else None for s in self._samples]
        first = next(((d, cost) for d, cost in enumerate(measured) if cost), (0, 1.0))
        cost = first[1] / (1 + _GUESSED_COST_PER_DRAFT) ** (first[0] + 1)
        costs = []
        for known in measured:
            cost = known or cost * (1 + _GUESSED_COST_PER_DRAFT)
            costs.append(cost)
        return costs
