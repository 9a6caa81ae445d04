"""`mtp.decoder` in the places where people call `generate`."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import (
    DynamicCache,
    GenerationConfig,
    GenerationMixin,
    TextIteratorStreamer,
    pipeline,
)

import mtp
from tests import tiny
from tests.generation.test_against_plain import cache_of, padded

PROMPT = tiny.random_ids(1, 9)


@pytest.fixture
def pair():
    return tiny.guessable_model()


class Collector(list):
    def put(self, ids):
        self.append(ids.tolist())

    def end(self):
        self.append("end")


def test_a_reader_in_another_thread_gets_the_whole_text(pair):
    base, head = pair
    tokenizer, texts = tiny.byte_tokenizer(), []
    for more in ({}, {"custom_generate": mtp.decoder(head)}):
        streamer = TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=60)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(base.generate, PROMPT, max_new_tokens=20, streamer=streamer, **more)
            texts.append("".join(streamer))
    assert texts[0] == texts[1] != ""


@pytest.mark.parametrize("lengths", [[7], [3, 7]], ids=["one", "two"])
def test_a_streamer_gets_plain_decodings_calls(pair, lengths):
    plain, ours, inputs = Collector(), Collector(), padded(lengths) | {"max_new_tokens": 12}
    pair[0].generate(**inputs, streamer=plain)
    pair[0].generate(**inputs, streamer=ours, custom_generate=mtp.decoder(pair[1], 3))
    assert ours == plain


def test_one_row_streams_a_pass_at_a_time(pair):
    streamer = Collector()
    out = mtp.generate(*pair, PROMPT, 3, max_new_tokens=30, streamer=streamer)
    assert streamer.pop() == "end"
    assert [token for (piece,) in streamer for token in piece] == out.sequences[0].tolist()
    assert len(streamer) == 1 + out.stats.passes < 31


@pytest.mark.parametrize("way", ["drop-in", "argument", "given config", "model's config"])
def test_stop_strings(pair, way):
    base, head = pair
    tokenizer = tiny.byte_tokenizer()
    text = tokenizer.decode(base.generate(PROMPT, max_new_tokens=30)[0, 15:])
    stops = [next(character for character in text if character.isascii() and character.isalnum())]
    options = {"stop_strings": stops, "max_new_tokens": 30}
    expected = base.generate(PROMPT, tokenizer=tokenizer, **options)
    assert expected.shape[1] < 39
    if way == "given config":
        options = {"generation_config": GenerationConfig(**options)}
    elif way == "model's config":
        base.generation_config.update(**options)
        options = {}
    options["tokenizer"] = tokenizer
    if way == "drop-in":
        sequences = base.generate(PROMPT, custom_generate=mtp.decoder(head, 3), **options)
    else:
        sequences = mtp.generate(base, head, PROMPT, 3, **options).sequences
    assert torch.equal(sequences, expected)


def test_works_in_a_pipeline(pair):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.pad_token, tokenizer.padding_side = "<pad>", "left"
    write = pipeline("text-generation", pair[0], tokenizer=tokenizer, device="cpu")
    prompts = ["Hello there", "Hi"]
    options = {"max_new_tokens": 16, "do_sample": False, "batch_size": 2, "stop_sequence": "e"}
    expected = write(prompts, **options)
    drafting = mtp.decoder(pair[1], 3)
    assert write(prompts, custom_generate=drafting, **options) == expected
    assert drafting.stats.tokens_per_pass > 1


@pytest.mark.parametrize("lengths", [[9], [4, 9]], ids=["one", "two"])
@pytest.mark.parametrize("settings", [{}, {"sliding_window": 5}], ids=["full", "sliding"])
def test_a_conversation_continues_from_its_cache(lengths, settings):
    base, head = tiny.guessable_model("mistral", **{"sliding_window": None} | settings)
    options = {"max_new_tokens": 10, "return_dict_in_generate": True}
    inputs, drafting = padded(lengths), mtp.decoder(head, 3)
    first = base.generate(**inputs, **options, custom_generate=drafting)
    ids = torch.cat([first.sequences, tiny.random_ids(len(lengths), 3)], 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 13), value=1)
    options = {"attention_mask": mask, "max_new_tokens": 10}
    expected = base.generate(ids, **options)
    for more in ({}, {"custom_generate": drafting}):
        cache = copy.deepcopy(cache_of(first))
        assert torch.equal(base.generate(ids, past_key_values=cache, **options, **more), expected)
        assert cache.get_seq_length() == expected.shape[1] - 1


@pytest.mark.parametrize(
    "options",
    [
        {"past_key_values": DynamicCache},
        {"cache_implementation": "dynamic"},
        {"prefill_chunk_size": 4},
        {"position_ids": torch.arange(9)[None] * 3},
        {"inputs_embeds": tiny.random_hidden(1, 9), "inputs": None},
        {"output_hidden_states": True},  # Without return_dict_in_generate, nothing returns them.
    ],
    ids=lambda options: next(iter(options)),
)
def test_other_ways_to_give_a_prompt(pair, options):
    def run(**more):
        made = {name: value() if callable(value) else value for name, value in options.items()}
        return pair[0].generate(**{"inputs": PROMPT} | made, max_new_tokens=12, **more)

    assert torch.equal(run(custom_generate=mtp.decoder(pair[1], 3)), run())


def test_an_interrupted_call_ends_the_stream_and_spoils_nothing(pair):
    base, head = pair
    before = mtp.generate(*pair, PROMPT, 3, False, max_new_tokens=30)

    def interrupt(input_ids, scores):
        if input_ids.shape[1] > 20:
            raise KeyboardInterrupt
        return torch.tensor([False])

    streamer, cache = Collector(), DynamicCache()
    options = {"streamer": streamer, "past_key_values": cache, "stopping_criteria": [interrupt]}
    with pytest.raises(KeyboardInterrupt):
        base.generate(PROMPT, max_new_tokens=30, custom_generate=mtp.decoder(head), **options)
    assert (streamer[-1], cache.get_seq_length()) == ("end", 0)
    after = mtp.generate(*pair, PROMPT, 3, False, max_new_tokens=30)
    assert torch.equal(after.sequences, before.sequences)
    assert after.stats == before.stats


def test_an_error_ends_the_stream(pair):
    streamer, drafting = Collector(), mtp.decoder(pair[1])
    with pytest.raises(ValueError, match="pass it as `tokenizer`"):
        pair[0].generate(PROMPT, stop_strings="x", streamer=streamer, custom_generate=drafting)
    assert streamer[-1] == "end"
    with pytest.raises(RuntimeError, match="custom_generate"):
        drafting(pair[0], PROMPT)


def test_works_under_a_tracing_library(pair, monkeypatch):
    generate, plain, ours = GenerationMixin.generate, Collector(), Collector()
    pair[0].generate(PROMPT, max_new_tokens=9, streamer=plain)
    monkeypatch.setattr(GenerationMixin, "generate", lambda *a, **k: generate(*a, **k))
    pair[0].generate(PROMPT, max_new_tokens=9, streamer=ours, custom_generate=mtp.decoder(pair[1]))
    assert ours == plain


def test_can_be_pickled(pair):
    drafting = mtp.decoder(pair[1], 3, lookup=False)
    expected = pair[0].generate(PROMPT, max_new_tokens=20, custom_generate=drafting)
    twin = pickle.loads(pickle.dumps(drafting))
    assert torch.equal(pair[0].generate(PROMPT, max_new_tokens=20, custom_generate=twin), expected)
    assert twin.stats == drafting.stats
    assert twin.stats.tokens_per_pass > 1.3
