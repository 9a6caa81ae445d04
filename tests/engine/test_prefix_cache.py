"""What the prefix cache spares, what it must not change, and what it holds."""

import copy

import pytest
import torch
from torch.testing import assert_close

import mtp
from mtp.draft.tree import Drafting
from mtp.engine.engine import Engine
from mtp.engine.prefix_cache import PrefixCache
from mtp.engine.runtime import Runtime
from tests import bases, tiny
from tests.engine.test_conversations import Work, pair  # noqa: F401
from tests.engine.test_engine import ask, finish, ids
from tests.generation.test_against_plain import padded

LOGITS = {"max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}


def turn(engine, prompt, **settings):
    (request,) = finish(engine, ask(prompt, **settings))
    return request.stats.cached_tokens, prompt + request.samplers[0].tokens


@pytest.mark.parametrize("weights", ["quantised", "float32", "bfloat16"])
def test_reuse_changes_no_bit(weights):
    if weights == "quantised":
        base, _ = bases.quantized_base("qwen3", 3)
        base.config.max_position_embeddings = 1024
    else:
        base = tiny.guessable_model(max_position_embeddings=1024)[0].to(getattr(torch, weights))
    cached, fresh = (Engine(base, Drafting(None), cache) for cache in (PrefixCache(), None))
    text, reused = [], []
    for kept, more in [(0, 300), (None, 5), (None, 250), (256, 1), (100, 0), (None, 9)]:
        prompt = text[:kept] + ids(more + 1, len(reused))[:more]
        ours, theirs = (finish(e, ask(prompt, logprobs=5))[0] for e in (cached, fresh))
        assert ours.samplers[0].logprobs == theirs.samplers[0].logprobs
        reused.append(ours.stats.cached_tokens)
        text = prompt + ours.samplers[0].tokens
    assert reused == [0, 307, 320, 256, 99, 107]


@pytest.mark.parametrize("runtime", [Runtime, bases.graphed_runtime], ids=["eager", "graphs"])
def test_alternating_conversations_come_back_with_the_heads_cache_and_lookup(
    pair,  # noqa: F811
    runtime,
    monkeypatch,
):
    (base, head), work = pair, Work(monkeypatch)
    engine = Engine(base, Drafting(head, 3), PrefixCache(), 4, runtime())
    texts = [turn(engine, ids(3) + ids(90, seed))[1] for seed in (1, 2)]
    for text in texts:
        work.reset()
        assert turn(engine, text + ids(5))[0] == len(text) - 1
        assert max(work.counts.values()) < 30
        carried = work.guesses[0]
        work.reset()
        turn(Engine(base, Drafting(head, 3), runtime=runtime()), text + ids(5))
        assert min(work.counts.values()) > 100
        assert_close(carried, work.guesses[0], atol=1e-3, rtol=1e-3)


def test_the_least_recently_used_text_goes_and_a_shared_start_is_held_once():
    base, cache = tiny.guessable_model(max_position_embeddings=1024)[0], PrefixCache()
    engine = Engine(base, Drafting(None), cache)
    first, second, third = (ids(100, seed) for seed in (1, 2, 3))
    turn(engine, first)
    cache.limit = 2.5 * cache.nbytes
    reused = [turn(engine, text)[0] > 50 for text in (second, first, third, first, second)]
    assert reused == [False, True, False, True, False]
    assert turn(engine, ids(900))[0] < 50 < turn(engine, ids(900))[0] < 899  # Only its start fits.
    assert cache.nbytes <= cache.limit

    engine = Engine(base, Drafting(None, lookup=False), cache := PrefixCache())
    turn(engine, ids(512) + first[:9])
    once = cache.nbytes
    turn(engine, ids(512) + second[:9])
    assert 2 * once - cache.nbytes == 512 * 2 * 2 * 32 * 4  # layers, keys and values, channels


def test_it_pins_no_dropped_text_and_tiny_texts_push_out_no_long_one():
    engine = Engine(tiny.guessable_model()[0], Drafting(None), cache := PrefixCache())
    turn(engine, ids(200))
    turn(engine, ids(200)[:20] + ids(5, 1))
    assert all(p.states.untyped_storage().nbytes() == p.states.nbytes for p in cache._prefixes)
    finish(engine, *(ask([token], max_tokens=1) for token in range(3, 150)))
    assert len(cache._prefixes) == 64
    assert turn(engine, ids(200))[0] == 199


@pytest.mark.parametrize("name", ["llama", "olmo"])
def test_enable_reuses_only_when_asked_and_while_the_model_is_the_same(name):
    base, head = tiny.guessable_model(name)

    def cached_tokens(model=base, **inputs):
        inputs = (inputs or {"input_ids": tiny.random_ids(1, 40)}) | LOGITS
        expected = type(model).generate(model, **inputs)
        out = model.generate(**inputs)
        assert_close(out.logits, expected.logits, atol=1e-4, rtol=1e-4)
        ours, theirs = (o.past_key_values.layers[1].keys[-1] for o in (out, expected))
        assert_close(ours[:, -9:], theirs[:, -9:], atol=1e-4, rtol=1e-4)
        assert ours.shape == theirs.shape
        return model.generate.stats.cached_tokens

    mtp.enable(base, head)
    assert [cached_tokens(), cached_tokens()] == [0, 0]
    mtp.enable(base, head, prefix_cache=True)
    assert [cached_tokens(), cached_tokens(), cached_tokens(copy.deepcopy(base))] == [0, 39, 0]
    shifted = {"input_ids": tiny.random_ids(1, 40), "position_ids": torch.arange(3, 43)[None]}
    assert [cached_tokens(**shifted), cached_tokens(**shifted), cached_tokens()] == [0, 0, 39]
    assert [cached_tokens(**padded([20, 9])) for _ in range(2)][1] == (27 if name == "llama" else 0)
    with torch.no_grad():
        base.model.layers[0].mlp.up_proj.weight.mul_(2)
    assert [cached_tokens(), cached_tokens()] == [0, 39]
    layer = base.model.layers[0].mlp.up_proj
    for _ in range(8):  # The new one often has the old one's address.
        shape, layer.weight = layer.weight.shape, None
        layer.weight = torch.nn.Parameter(torch.empty(shape).normal_(0, 0.02))
        assert cached_tokens() == 0
    base.model.rotary_emb.inv_freq.mul_(0.25)
    assert [cached_tokens(), cached_tokens()] == [0, 39]
    bases.hooked(base)  # A hook may do anything, and not the same at each call.
    assert [cached_tokens(), cached_tokens()] == [0, 0]
    with pytest.raises(ValueError, match="number of bytes"):
        mtp.enable(base, head, prefix_cache="2 GB")


def test_an_edit_to_a_callers_cache_never_reaches_another_call():
    base, head = tiny.guessable_model()
    mtp.enable(base, head, prefix_cache=True)
    first = base.generate(tiny.random_ids(1, 20), **LOGITS)
    first.past_key_values.layers[0].values.data.zero_()
    text = base.generate(first.sequences, past_key_values=first.past_key_values, **LOGITS).sequences
    expected = type(base).generate(base, text, **LOGITS)
    assert_close(base.generate(text, **LOGITS).logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert base.generate.stats.cached_tokens == 25
