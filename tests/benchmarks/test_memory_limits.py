import pytest

from bench.memory import Run, checks, prompt_products
from tests import tiny

PLAIN = Run(2.0, 1000, 50), Run(10.0, 1300, 350)
SHORT = Run(1.0, 1100, 30, 0.1, 0.3, 0.7, 1e9, 20)
LONG = Run(5.0, 1350, 250, 0.2, 4.0, 1.0, 14e9, 20)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({}, None),
        ({"megabytes": 1621}, "MB over plain decoding, longer prompt"),
        ({"own_seconds": 1.1}, "Growth of the time that we add"),
        ({"call_megabytes": 401}, "Growth of the memory that our call takes"),
        ({"prompt_seconds": 5.1}, "Growth of the prompt's time per token"),
        ({"later_seconds": 7.1}, "Growth of the time after the prompt"),
    ],
)
def test_each_limit(change, fault):
    results = checks((PLAIN[0], SHORT), (PLAIN[1], LONG._replace(**change)))
    assert [name for name, value, limit in results if value > limit] == [fault] * bool(fault)


def test_a_window_makes_the_arithmetic_linear():
    def second_difference(window):
        base = tiny.guessable_model("mistral", sliding_window=window)[0]
        first, second, third = (prompt_products(base, length) for length in (10, 11, 12))
        return third - 2 * second + first

    assert second_difference(4) == 0
    assert second_difference(None) == 2 * tiny.HIDDEN * tiny.SHAPE["num_hidden_layers"]
