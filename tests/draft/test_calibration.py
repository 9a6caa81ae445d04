import random

import pytest

from mtp.draft.calibration import Ballot, Calibration
from mtp.draft.lookup import Hint, Match, add_lookups
from mtp.draft.model import add_guesses

GUESSES = [(1, 0.5), (2, 0.2)]


def weigh(calibration, guesses, matches, hints=()):
    add_guesses(ballot := Ballot(), guesses, False, calibration.typical_chance)
    add_lookups(ballot, matches, hints)
    return calibration.weigh(ballot)


def chances(calibration, guesses, matches):
    return {c.token: c.chance for c in weigh(calibration, guesses, matches)}


def test_sources_and_agreement():
    calibration = Calibration()
    candidates = weigh(
        calibration, GUESSES, [Match(2, 5, 1.0, 1), Match(3, 1, 0.5, 2)], [Hint(4, "pair")]
    )
    assert {c.token: c.source for c in candidates} == {
        1: "head",
        2: "both",
        3: "lookup",
        4: "lookup",
    }
    assert sum(c.chance for c in candidates) < 1
    assert candidates[0].token == 2
    assert next(iter(chances(calibration, GUESSES, []))) == 1


@pytest.mark.parametrize("truth", [(0.7, 0.1, 0.1), (0.05, 0.02, 0.8), (0.0, 0.0, 0.0)])
def test_chances_come_to_match_what_happens(truth):
    rng, calibration, matches = random.Random(0), Calibration(), [Match(3, 3, 1.0, 1)]
    for _ in range(1500):
        (token,) = rng.choices([1, 2, 3, 9], [*truth, 1 - sum(truth)])
        calibration.learn(weigh(calibration, GUESSES, matches), token)
    learned = chances(calibration, GUESSES, matches)
    assert [learned[token] for token in (1, 2, 3)] == pytest.approx(truth, abs=0.1)
    assert calibration.typical_chance == pytest.approx(truth[0], abs=0.2)


def test_the_heads_own_order_holds_whatever_is_learned():
    calibration, flat = Calibration(), [(1, 0.011), (2, 0.01), (3, 0.009)]
    for token in [1] * 100 + [3] * 100:
        candidates = weigh(calibration, flat, [])
        assert [candidate.token for candidate in candidates] == [1, 2, 3]
        calibration.learn(candidates, token)
