"""The budget against simulated machines, so that no test reads a clock."""

import random

import pytest

from mtp.draft.budget import Budget, PassCosts

SMOOTH = [40 + depth for depth in range(7)]
STEP_AT_FOUR_TOKENS = [53, 62, 65, 93, 100, 107, 114]
DIP_AT_FOUR_TOKENS = [40, 55, 70, 45, 70, 80, 90]


def rate(costs, chance, depth):
    return sum(chance**i for i in range(depth + 1)) / costs[depth]


@pytest.mark.parametrize("costs", [SMOOTH, STEP_AT_FOUR_TOKENS, DIP_AT_FOUR_TOKENS])
@pytest.mark.parametrize("chance", [0.0, 0.4, 0.7])
def test_comes_close_to_the_best_fixed_depth(costs, chance):
    rng, budget, chosen = random.Random(0), Budget(PassCosts(range(16), 0.11), True, 1), []
    for count in range(600):
        budget.start_round(1)
        depth, _ = budget.best([chance**n for n in range(1, 7)])
        tokens = 1
        while tokens <= depth and rng.random() < chance:
            tokens += 1
        drift = 1 + count % 150 / 150  # Contexts grow, and new texts start short.
        noise = rng.uniform(0.97, 1.03) * (4 if rng.random() < 0.03 else 1)
        seconds = costs[depth] * drift * noise
        budget.record_round([depth], seconds, seconds, tokens)
        chosen.append(depth)
    reached = sum(rate(costs, chance, depth) for depth in chosen[100:]) / 500
    assert reached > 0.95 * max(rate(costs, chance, depth) for depth in range(7))


def test_a_pass_that_is_padded_to_a_bucket_is_filled():
    budget = Budget(PassCosts((0, 1, 3, 7), 0.01), False, 1)
    for size in [0, 1, 3, 7] * 6:
        budget.record_round([size], 10 + size, 10 + size, 2)
    budget.start_round(1)
    assert budget.best([0.9, 0.8, 0.01, 0.01, 0.01])[0] == 3
    assert budget.best([0.9, 0.8])[0] == 2
    assert budget.best([0.001] * 9)[0] == 0


@pytest.mark.parametrize(("rows", "sent"), [(2, 4), (32, 0)])
def test_drafts_are_free_in_a_small_batch_and_dear_in_a_large_one(rows, sent):
    """On this machine, a pass costs the same up to six tokens, and then by the token."""
    costs = PassCosts(range(16), 0.08)
    for size in [*range(16)] * 4:
        costs.record(size, max(size + 1, 6))
    budget = Budget(costs, True, rows)
    budget.record_round([0] * rows, max(rows, 6), max(rows, 6), rows)
    budget.start_round(rows)
    assert budget.best([0.25] * 40)[0] == sent
