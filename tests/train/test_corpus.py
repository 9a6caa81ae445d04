import pytest
import torch
from torch.testing import assert_close

from mtp.train.corpus import write_corpus
from tests import tiny


def write(base, tokenizer, folder, seed=0):
    return write_corpus(base, tokenizer, folder, [(4, 160)], seed, lambda _: None)[0]


@pytest.mark.parametrize("chat", [True, False])
def test_stores_the_bases_states_and_its_own_choices(tmp_path, chat):
    base, _ = tiny.guessable_model(eos_token_id=2)
    rows = write(base, tiny.byte_tokenizer(chat), tmp_path).read(0, 4, torch.device("cpu"))
    assert_close(rows.hidden, base.model(rows.tokens).last_hidden_state, atol=1e-3, rtol=2**-7)
    likely = base(rows.tokens).logits[:, :-1].topk(100).indices
    was_likely = (likely == rows.tokens[:, 1:, None]).any(-1)
    assert was_likely[rows.written[:, 1:]].all()
    assert 0.2 < rows.written.float().mean() < 1
    assert len(rows.tokens.unique(dim=0)) == 4


def test_follows_the_chat_template(tmp_path):
    tokenizer = tiny.byte_tokenizer()
    shard = write(tiny.guessable_model(eos_token_id=2)[0], tokenizer, tmp_path)
    given = [tokenizer.decode(t[~w]) for t, w in zip(shard.tokens, shard.written, strict=True)]
    assert all(text.startswith("<turn>u") for text in given)
    assert any("</s><turn>a" in text for text in given)


def test_the_seed_decides_the_text(tmp_path):
    base, tokenizer = tiny.guessable_model()[0], tiny.byte_tokenizer()
    first, again, other = (
        write(base, tokenizer, tmp_path / str(index), seed).tokens
        for index, seed in enumerate([0, 0, 1])
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("template", ["{{ messages[-1].content }}", "{{ raise_exception('no') }}"])
def test_names_a_template_for_single_turns(tmp_path, template):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = template
    with pytest.raises(ValueError, match="three turns"):
        write(tiny.guessable_model()[0], tokenizer, tmp_path)


def test_names_a_base_that_overflows(tmp_path):
    base, _ = tiny.guessable_model()
    base.model.norm.weight.data.fill_(torch.inf)
    with pytest.raises(FloatingPointError, match="bfloat16"):
        write(base, tiny.byte_tokenizer(), tmp_path)
