from mtp.decode.acceptance import AcceptanceRecord
from mtp.decode.lookup import Lookup, Match


def test_prefers_the_longest_match_and_then_the_latest():
    lookup = Lookup()
    lookup.extend([1, 2, 3, 4, 9, 3, 5, 7])
    assert lookup.predict([]) is None
    assert lookup.predict([3]) == Match(token=5, length=1)
    assert lookup.predict([1, 2, 3]) == Match(token=4, length=3)


def test_learns_which_source_to_believe():
    record, guess, match = AcceptanceRecord(), (7, 0.8), Match(token=9, length=1)
    assert [c.token for c in record.candidates(guess, match)] == [7, 9]
    for _ in range(10):
        for candidate in record.candidates(guess, match):
            record.record(candidate, true_token=9)
    assert [c.token for c in record.candidates(guess, match)] == [9, 7]
