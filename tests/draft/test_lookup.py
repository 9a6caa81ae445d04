from mtp.draft.lookup import Hint, Lookup, Match


def indexed(*tokens):
    lookup = Lookup()
    lookup.extend(tokens)
    return lookup


def test_the_longest_ending_comes_first_and_then_the_newest():
    lookup = indexed(1, 2, 3, 9, 2, 4, 2, 5, 2, 4, 1, 2)
    assert lookup.predict([]) == [Match(3, 2, 1.0, 1), Match(4, 1, 0.5, 4), Match(5, 1, 0.25, 4)]


def test_drafts_continue_the_text():
    lookup = indexed(1, 2, 3, 4, 7, 1)
    assert lookup.predict([2, 3]) == [Match(4, 3, 1.0, 1)]
    assert lookup.predict([8]) == []


def test_answers_to_rejected_drafts_come_back_as_hints():
    lookup = indexed(1, 2)
    lookup.recycle([((), 9), ((3,), 6), ((4,), 6), ((5,), 7), ((3, 6), 8)])
    lookup.extend([9])  # The base wrote none of the drafts.
    assert lookup.hints([]) == [Hint(6, "substitute", 2 / 3), Hint(7, "substitute", 1 / 3)]
    assert lookup.hints([6]) == [Hint(8, "token")]
    assert lookup.hints([3, 6]) == [Hint(8, "token"), Hint(8, "pair")]
