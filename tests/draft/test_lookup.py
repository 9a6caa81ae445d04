from mtp.draft.lookup import Lookup, Match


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
