"""How many drafts to make at each batch size. Needs no vLLM."""

from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any

Schedule = Sequence[Sequence[int]]  # [lowest batch size, highest, drafts]; the last goes on above

# Tuned for SmolLM2-135M-Instruct on two cores, which are bound by arithmetic sooner than most.
CPU_SCHEDULE = ((1, 1, 3), (2, 2, 2), (3, 4, 1), (5, 5, 0))
# One more draft must gain this much: about the error of a measurement.
_MARGIN = 1.03


def with_schedule(config: Mapping[str, Any], schedule: Schedule) -> dict[str, Any]:
    return {
        **config,
        "num_speculative_tokens": max(1, *(drafts for *_, drafts in schedule)),
        "num_speculative_tokens_per_batch_size": [list(entry) for entry in schedule],
    }


def best_schedule(
    seconds: Mapping[int, Sequence[float]], tokens_per_pass: Sequence[float]
) -> list[list[int]]:
    """Choose from a step's `seconds[size][drafts]`, and what a pass yields with that many drafts.

    Times are interpolated between the sizes, which start at 1. Above them nothing is drafted.
    """
    depths = {1: _best_depth(seconds[1], tokens_per_pass)}
    for low, high in pairwise(sorted(seconds)):
        for size in range(low + 1, high + 1):
            share = (size - low) / (high - low)
            ends = zip(seconds[low], seconds[high], strict=True)
            depths[size] = _best_depth([a + share * (b - a) for a, b in ends], tokens_per_pass)
    depths[len(depths) + 1] = 0
    runs = [(list(sizes), depth) for depth, sizes in groupby(depths, depths.__getitem__)]
    return [[sizes[0], sizes[-1], depth] for sizes, depth in runs]


def _best_depth(seconds: Sequence[float], tokens_per_pass: Sequence[float]) -> int:
    rates, best = [tokens / time for tokens, time in zip(tokens_per_pass, seconds, strict=True)], 0
    for depth, rate in enumerate(rates):
        if rate > _MARGIN * rates[best]:
            best = depth
    return best
