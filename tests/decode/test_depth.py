"""The depth control against simulated machines, so that no test reads a clock."""

import random

import pytest

from mtp.decode.depth import DepthControl

SMOOTH = [40 + depth for depth in range(7)]
STEP_AT_FOUR_TOKENS = [53, 62, 65, 93, 100, 107, 114]
DIP_AT_FOUR_TOKENS = [40, 55, 70, 45, 70, 80, 90]


def rate(costs, chance, depth):
    return sum(chance**i for i in range(depth + 1)) / costs[depth]


@pytest.mark.parametrize("costs", [SMOOTH, STEP_AT_FOUR_TOKENS, DIP_AT_FOUR_TOKENS])
@pytest.mark.parametrize("chance", [0.0, 0.4, 0.7])
def test_comes_close_to_the_best_fixed_depth(costs, chance):
    rng, control, chosen = random.Random(0), DepthControl(0.11), []
    for count in range(600):
        depth = control.best_depth([chance] * 6)
        tokens = 1
        while tokens <= depth and rng.random() < chance:
            tokens += 1
        drift = 1 + count % 150 / 150  # Contexts grow, and new texts start short.
        noise = rng.uniform(0.97, 1.03) * (4 if rng.random() < 0.03 else 1)
        control.record_pass(depth, costs[depth] * drift * noise, tokens)
        chosen.append(depth)
    reached = sum(rate(costs, chance, depth) for depth in chosen[100:]) / 500
    assert reached > 0.95 * max(rate(costs, chance, depth) for depth in range(7))


def test_stops_drafting_behind_an_unlikely_draft():
    control = DepthControl(0.11)
    for depth in [*range(7)] * 3:
        control.record_pass(depth, SMOOTH[depth], 2)
    for _ in range(3):
        control.record_draft(2.0)
    assert control.worth_drafting([0.9], typical=0.5, limit=6)
    assert not control.worth_drafting([0.05], typical=0.5, limit=6)
    assert control.best_chain(0.05, (1, 2, 4, 6)) == 1
    assert control.best_chain(0.95, (1, 2, 4, 6)) == 6
