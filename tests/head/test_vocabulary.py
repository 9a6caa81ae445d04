import pytest
import torch

import mtp
from mtp.head.vocabulary import by_rank, likeliest
from tests import tiny


def test_counts_the_most_frequent_tokens_and_their_coverage():
    tokenizer = tiny.byte_tokenizer()
    vocab = mtp.count_draft_vocab(tokenizer, ["aaaab", "bbcd", "", "a"], size=3)
    assert tokenizer.decode(vocab.token_ids) == "</s>ab"
    assert vocab.coverage == pytest.approx(0.8)


def test_the_first_ids_come_with_the_special_tokens(tmp_path):
    qwen = by_rank(32768, 248320)
    assert {*range(32768), *range(248044, 248077)} < set(qwen)
    assert len(qwen) < 34000
    base, _, _ = tiny.ernie_with_head(tmp_path)
    base.generation_config.eos_token_id = [2, 200, 999]
    assert mtp.load_head(base, draft_vocab=4).draft_vocab.tolist() == [0, 1, 2, 3, 200, 259]
    assert mtp.load_head(base, draft_vocab=10**12).draft_vocab is None
    for bad in (0, True, [1, 2]):
        with pytest.raises(ValueError, match="draft_vocab must be a number"):
            mtp.load_head(base, draft_vocab=bad)


def test_refuses_to_count_nothing():
    with pytest.raises(ValueError, match="hold no tokens"):
        mtp.count_draft_vocab(tiny.byte_tokenizer(), [""], size=3)


@pytest.mark.parametrize("ids", [[], [-1], [tiny.VOCAB], [0.5], [[1]]])
def test_refuses_a_bad_draft_vocabulary(ids):
    with pytest.raises(ValueError, match="token ids from 0 to 259"):
        tiny.guessable_model()[1].set_draft_vocab(ids)


def test_probabilities_rank_tokens_that_never_came_first_and_coverage_is_held_out():
    seen = torch.tensor([[0.6, 0.1, 0.0, 0.3], [0.7, 0.0, 0.1, 0.2]]).log()
    held_out = torch.tensor([[0.1, 0.7, 0.0, 0.2]]).log()
    vocab = likeliest([seen.split(1), [held_out]], 2)
    assert (vocab.token_ids.tolist(), vocab.coverage) == ([0, 3], pytest.approx(0.3))
    with pytest.raises(ValueError, match="wrote too little"):
        likeliest([[seen]], 2)
