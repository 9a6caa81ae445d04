import random
from types import SimpleNamespace

import pytest
import torch

from mtp.draft.unread import older_entries, unread_entries


def text(length, observed=0, earlier=0):
    """State `i` is that number, and the token after it is `i + earlier`."""
    states = [*torch.arange(length)[:, None]]
    return SimpleNamespace(tokens=[*range(earlier + length)], states=states, observed=observed)


@pytest.mark.parametrize("seed", range(10))
def test_every_entry_is_read_once_in_order_and_in_a_small_piece(seed):
    rng = random.Random(seed)
    batch = rng.choice([1, 5, 32])
    numbers = rng.sample(range(batch), rng.randint(1, min(batch, 3)))
    lengths = {n: rng.choice([1, 33, 1000, 2100]) for n in numbers}
    rows = {n: text(length, rng.randrange(length), n % 3) for n, length in lengths.items()}
    expected = {n: [*range(row.observed, len(row.states))] for n, row in rows.items()}
    read = {n: [] for n in rows}
    for tokens, hidden, positions in [*older_entries(rows, batch), unread_entries(rows, batch)]:
        assert tokens.numel() <= 1024
        for n, place in (positions >= 0).nonzero().tolist():
            assert tokens[n, place] - n % 3 == hidden[n, place, 0] == positions[n, place]
            read[n].append(int(positions[n, place]))
    assert read == expected
    assert {n: row.observed for n, row in rows.items()} == lengths


def test_other_rows_make_a_long_prompts_pieces_no_smaller():
    pieces = older_entries({0: text(2000), 31: text(3)}, 32)
    assert [piece.tokens.shape for piece in pieces] == [(1, 1024), (1, 975)]
