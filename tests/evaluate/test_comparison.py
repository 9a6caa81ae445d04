import pytest

from mtp.evaluate.comparison import Comparison
from mtp.evaluate.methods import Method, Trial
from mtp.evaluate.names import MethodName
from mtp.evaluate.prompts import Batch
from mtp.evaluate.summary import summarise

BATCHES = [Batch(category, (n,), ([n],)) for n, category in enumerate("aab")]


def scripted(name, seconds, calls=None, token=5):
    """Writes 6 tokens in 3 passes, taking `seconds[n]` on prompt `n`."""

    def decode(rows, _):
        if calls is not None:
            calls.append(name)
        number = rows[0][0]
        return Trial([[token if number == 1 else 5] * 6], seconds[number], number, 3)

    return Method(MethodName.parse(name), decode)


def summary(*methods, is_greedy=True):
    comparison = Comparison(list(methods), {}, 0)
    list(comparison.run(BATCHES))
    names = [method.name for method in comparison.methods]
    return summarise(comparison.runs, names, is_greedy), comparison.skipped


def test_each_method_goes_first_in_each_category():
    calls = []
    methods = [scripted(name, [1], calls) for name in ("plain", "ours")]
    list(Comparison(methods, {}, 0).run([Batch(category, (0,), ([0],)) for category in "abab"]))
    assert "".join(name[0] for name in calls) == "po" + "op" + "op" + "po"


def test_the_figures():
    methods = (
        scripted("plain", [4, 8, 6]),
        scripted("ours", [1, 4, 4], token=7),
        scripted("lookup:2", [5, 5, 5]),
        scripted("lookup:9", [1, 1, 10]),
    )
    report, _ = summary(*methods)
    ours = report["overall"]["methods"]["ours"]
    assert ours["tokens_per_second"] == ours["tokens_per_pass"] == 2
    assert ours["first_token_seconds"] == 1
    assert ours["differing_prompts"] == [1]
    # One resample in 27 holds only the best prompt, and one only the worst.
    assert ours["speed_up"] == {"ratio": 2, "interval": pytest.approx([1.5, 4])}
    alone = report["categories"]["b"]["methods"]["ours"]
    assert alone["speed_up"] == {"ratio": 1.5, "interval": None}
    (peer,) = report["overall"]["against_peers"]
    assert (peer["peer"], peer["ratio"]) == ("lookup:9", pytest.approx(12 / 9))
    sampled, _ = summary(*methods, is_greedy=False)
    assert sampled["overall"]["methods"]["ours"]["differing_prompts"] == [1]
    assert sampled["overall"]["methods"]["lookup:2"]["differing_prompts"] is None


def test_the_rate_after_the_first_token():
    def method(name, seconds, first_seconds, first_tokens=None):
        def decode(rows, _):
            tokens = 1 if rows[0][0] == 2 else 7  # The last prompt's text ends at once.
            return Trial(
                [[5] * tokens],
                seconds,
                first_seconds,
                1,
                {},
                first_tokens and min(first_tokens, tokens),
            )

        return Method(MethodName.parse(name), decode)

    ours = method("plain", 7, 1), method("ours", 2, 1), method("ours:0", 3, 1)
    report, _ = summary(*ours, method("lookup:2", 4, 1), method("lookup:9", 5, 4, first_tokens=4))
    later = {name: f["after_first_token"] for name, f in report["overall"]["methods"].items()}
    assert [rate["tokens_per_second"] for rate in later.values()] == [1, 6, 3, 2, 3]
    assert later["ours"]["speed_up"] == {"ratio": 6, "interval": [6, 6]}
    (peer,), (own,) = report["overall"]["against_peers"], report["overall"]["against_no_drafts"]
    assert (peer["peer"], peer["ratio"]) == ("lookup:2", 2)
    assert peer["after_first_token"] == {"peer": "lookup:9", "ratio": 2, "interval": [2, 2]}
    assert (own["peer"], own["ratio"], own["after_first_token"]["ratio"]) == ("ours:0", 1.5, 2)
    ended = report["categories"]["b"]
    assert set(ended["methods"]["ours"]["after_first_token"].values()) == {None}
    assert ended["against_peers"][0]["after_first_token"] is None


def test_a_peer_that_fails_midway_is_named_and_a_failure_of_ours_is_raised():
    report, skipped = summary(scripted("plain", [1, 1, 1]), scripted("lookup:2", [1]))
    assert list(report["overall"]["methods"]) == ["plain"]
    assert skipped == {"lookup:2": "list index out of range"}
    with pytest.raises(IndexError):
        summary(scripted("plain", [1, 1, 1]), scripted("ours", [1]))


@pytest.mark.parametrize("name", ["ours:1025", "tree:256", "lookup:3:1000000000"])
def test_a_count_past_its_limit_is_refused(name):
    with pytest.raises(ValueError, match="takes numbers up to"):
        MethodName.parse(name)
