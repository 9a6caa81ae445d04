"""A Grammar as a logits processor of `generate`."""

import json
import re

import jsonschema
import pytest
import torch

import mtp
from mtp.draft.tree import Drafting
from mtp.engine.engine import Engine
from tests import tiny
from tests.engine.test_engine import ask, finish
from tests.gguf_files import tiny_model, tokenizer_metadata, write_gguf
from tests.grammars import PERSON, merging_tokenizer


@pytest.fixture(scope="module")
def tokenizer():
    return merging_tokenizer()


@pytest.fixture(scope="module")
def models(tokenizer):
    return tiny.guessable_model(vocab_size=len(tokenizer) + 20, eos_token_id=2, pad_token_id=0)


@pytest.fixture
def write(models, tokenizer):
    def write(grammar, prompts, **options):
        """Return the whole rows, and each answer up to its end token, which it must have."""
        if not isinstance(prompts, torch.Tensor):
            prompts = tokenizer(prompts, padding=True, return_tensors="pt").input_ids
        torch.manual_seed(0)
        options = {"max_new_tokens": 80, "attention_mask": prompts.ne(0).long()} | options
        rows = models[0].generate(prompts, logits_processor=[grammar], **options)
        answers = rows[:, prompts.shape[1] :].tolist()
        return rows, [tokenizer.decode(a[: a.index(2)]) if 2 in a else None for a in answers]

    return write


def assert_people(texts):
    for text in texts:
        jsonschema.validate(json.loads(text), PERSON)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "num_return_sequences": 3, "top_p": 0.9},
        {"num_beams": 3, "num_return_sequences": 3},
        {"num_beams": 3, "do_sample": True},
    ],
    ids=str,
)
def test_batches(write, tokenizer, options):
    _, texts = write(mtp.Grammar(tokenizer, PERSON), ["a", "a longer one?", "{"], **options)
    assert_people(texts)
    if "top_p" in options:
        assert len(set(map(len, texts))) > 1  # Some rows ran on after their ends.


def test_beams_find_every_text_of_a_small_language(write, tokenizer):
    grammar = mtp.Grammar(tokenizer, regex="x|yz|wvu")
    _, texts = write(grammar, ["a"], num_beams=4, num_return_sequences=3)
    assert sorted(texts) == ["wvu", "x", "yz"]


def test_a_row_that_a_stop_string_ends_leaves_the_others_held(write, tokenizer):
    options = {"do_sample": True, "num_return_sequences": 8, "tokenizer": tokenizer}
    _, texts = write(mtp.Grammar(tokenizer, regex="[ab]c{5}"), ["x"], stop_strings="a", **options)
    assert set(texts) == {None, "bccccc"}


def test_one_object_serves_call_after_call(write, tokenizer):
    grammar = mtp.Grammar(tokenizer, PERSON)
    first, _ = write(grammar, ["a"])
    turn = torch.tensor([[3, 70]])
    for prompts in [first, first[:, :1], first, first.repeat(2, 1), torch.cat([first, turn], 1)]:
        rows, texts = write(grammar, prompts)
        assert_people(texts)
        assert rows.equal(write(mtp.Grammar(tokenizer, PERSON), prompts)[0])


def test_a_cut_answer_goes_on(write, tokenizer):
    grammar = mtp.Grammar(tokenizer, PERSON)
    whole, _ = write(grammar, ["a"])
    cut, _ = write(grammar, ["a"], max_new_tokens=6)
    assert write(grammar, cut)[0].equal(whole)


def test_drafts_change_nothing(write, models, tokenizer):
    grammar, (base, head) = mtp.Grammar(tokenizer, PERSON), models
    plain, _ = write(grammar, ["a"])
    again = torch.cat([plain, plain[:, :1]], 1)
    assert write(grammar, again, prompt_lookup_num_tokens=5)[0].equal(write(grammar, again)[0])
    assistant, _ = tiny.guessable_model(vocab_size=base.config.vocab_size, num_hidden_layers=1)
    assert write(grammar, ["a"], assistant_model=assistant)[0].equal(plain)
    ours = mtp.generate(base, head, plain[:, :1], logits_processor=[grammar], max_new_tokens=80)
    assert ours.sequences.equal(plain)


def test_a_setting_that_leaves_no_token_is_named(write, tokenizer):
    with pytest.raises(ValueError, match="min_new_tokens"):
        write(mtp.Grammar(tokenizer, regex="a"), ["a"], min_new_tokens=5)


@pytest.mark.parametrize("kind", ["byte-level", "sentencepiece"])
def test_a_ggufs_tokenizer(tmp_path, kind):
    metadata = tokenizer_metadata(tiny.byte_tokenizer(), 288)
    if kind == "sentencepiece":
        pieces = ["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "▁", "a", "▁a"]
        keys = {"model": "llama", "tokens": pieces, "scores": [0.0] * len(pieces)}
        keys |= {"token_type": [2, 3, 3, *[6] * 256, 1, 1, 1], "eos_token_id": 2}
        metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    write_gguf(tmp_path / "a.gguf", tiny_model(vocab_size=288), "F32", metadata=metadata)
    model, tokenizer = mtp.load(tmp_path / "a.gguf", device="cpu")
    regex, ids = r"a a é \d{3}", torch.tensor([[1, 50]])
    rows = model.generate(
        ids, logits_processor=[mtp.Grammar(tokenizer, regex=regex)], max_new_tokens=20
    )
    assert re.fullmatch(regex + "</s>", tokenizer.decode(rows[0, 2:]))


@pytest.mark.parametrize("options", [{}, {"do_sample": True}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("prompts", [["Who?"], ["Who?", "And who else?"]], ids=["one", "batch"])
def test_drafts_follow_the_grammar_and_forced_tokens_are_never_rejected(
    write, models, tokenizer, prompts, options
):
    grammar, decoder = (
        mtp.Grammar(tokenizer, json_schema=PERSON),
        mtp.decoder(models[1], tree_size=6),
    )
    rows, texts = write(grammar, prompts, custom_generate=decoder, **options)
    assert rows.equal(write(grammar, prompts, **options)[0])
    assert_people(texts)
    stats = decoder.stats
    assert stats.accepted_by_source["grammar"] == stats.drafted_by_source["grammar"] > 5

    # With two tokens to choose from, two drafts hold the right one only if both are allowed.
    grammar = mtp.Grammar(tokenizer, regex="[#%]{30}")
    decoder = mtp.decoder(None, tree_size=2)
    write(grammar, ["#a#b#c%d%e%f##%%#"], custom_generate=decoder, **options)
    assert decoder.stats.accepted[0] > 0.6 * decoder.stats.drafted[0]


def test_a_sampler_under_a_constraint_writes_what_generate_does(write, models, tokenizer):
    grammar, prompt = mtp.Grammar(tokenizer, json_schema=PERSON), tokenizer.encode("Who?")
    for temperature in (0.0, 1.0):
        settings = {"temperature": temperature, "seed": 0, "stop_token_ids": frozenset([2])}
        request = ask(prompt, max_tokens=80, constraint=grammar.constraint(), **settings)
        finish(Engine(models[0], Drafting(models[1], 4)), request)
        rows, _ = write(grammar, ["Who?"], do_sample=temperature > 0, top_k=0)
        assert prompt + request.samplers[0].tokens == rows[0].tolist()
        assert request.stats.accepted_by_source["grammar"] > 5
