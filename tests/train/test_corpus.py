import math
import random

import pytest
import torch
from torch.testing import assert_close

from mtp.train.author import CACHE_SHARE, Author
from mtp.train.corpus import Shard, Text, write_shard
from mtp.train.dialogue import Dialogues
from mtp.train.jobs import scripted_jobs
from mtp.train.pieces import PIECE_TOKENS, Pieces
from tests import tiny
from tests.train.runs import CPU


def write(base, tokenizer, seed=0, memory=math.inf, length=160):
    author = Author(base, memory)
    (job,) = scripted_jobs(author, Dialogues(tokenizer, author.end_ids), [(4, length)], seed)
    texts = job.write(math.inf)
    tokens, written = (torch.tensor([vars(t)[key] for t in texts]) for key in ("tokens", "written"))
    return tokens, written, torch.stack([text.hidden for text in texts]).float()


@pytest.mark.parametrize("chat", [True, False])
def test_keeps_the_bases_states_and_its_own_choices(chat):
    base, tokenizer = tiny.guessable_model(eos_token_id=2)[0], tiny.byte_tokenizer(chat)
    tokens, written, hidden = write(base, tokenizer)
    assert_close(hidden, base.model(tokens).last_hidden_state, atol=1e-3, rtol=2**-7)
    likely = base(tokens).logits[:, :-1].topk(100).indices
    assert (likely == tokens[:, 1:, None]).any(-1)[written[:, 1:]].all()
    assert 0.2 < written.float().mean() < 1
    assert len(tokens.unique(dim=0)) == 4
    given = [tokenizer.decode(t[~w]) for t, w in zip(tokens, written, strict=True)]
    assert all(text.startswith("<turn>u" if chat else "<s>") for text in given)
    assert any("</s><turn>a" in text for text in given) == chat


def test_the_seed_decides_the_text():
    base, tokenizer = tiny.guessable_model()[0], tiny.byte_tokenizer()
    first, again, other = (write(base, tokenizer, seed, length=32)[0] for seed in [0, 0, 1])
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_batch_is_split_until_its_cache_fits():
    base, batches = tiny.guessable_model()[0], set()
    base.model.embed_tokens.register_forward_hook(lambda _, ids, __: batches.add(len(ids[0])))
    row = 32 * 2 * 2 * 32 * 4  # tokens, layers, keys and values, channels, bytes
    tokens, *_ = write(base, tiny.byte_tokenizer(), memory=3 * row / CACHE_SHARE, length=32)
    assert (len(tokens), max(batches)) == (4, 2)


@pytest.mark.parametrize("template", ["{{ messages[-1].content }}", "{{ raise_exception('no') }}"])
def test_names_a_template_for_single_turns(template):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match="three turns"):
        write(tiny.guessable_model()[0], tokenizer)


def test_names_a_base_that_overflows():
    base, _ = tiny.guessable_model()
    base.model.norm.weight.data.fill_(torch.inf)
    with pytest.raises(FloatingPointError, match="bfloat16"):
        write(base, tiny.byte_tokenizer())
    with pytest.raises(FloatingPointError, match="bfloat16"):
        Author(base, math.inf).prefill(tiny.random_ids(1, 4))


def test_each_text_is_held_out_or_comes_once_in_each_epoch(tmp_path):
    rng, shards = random.Random(0), []
    for index in range(8):
        lengths = [rng.randint(3, 400) for _ in range(20)]
        numbered = enumerate(lengths, 20 * index)
        texts = [Text([number] * n, [True] * n, torch.ones(n, 1)) for number, n in numbered]
        write_shard(tmp_path / str(index), texts, with_states=True)
        shards.append(Shard(tmp_path / str(index)))
    pieces = Pieces(shards, 0, CPU)

    def numbers(all_rows):
        assert all(rows.written.sum() <= PIECE_TOKENS for rows in all_rows)
        return [number for rows in all_rows for number in rows.tokens[:, 0].tolist()]

    second, first = (
        numbers([pieces.training(epoch * len(pieces) + i) for i in range(len(pieces))])
        for epoch in (1, 0)
    )
    held_out = numbers(pieces.held_out())
    assert held_out
    assert first != second
    assert sorted(first + held_out) == sorted(second + held_out) == list(range(160))
