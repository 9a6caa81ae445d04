"""Requests that join and leave at any step, against each decoded plainly and alone."""

import gc
import random
import weakref
from functools import cache

import pytest
import torch
from torch.testing import assert_close
from transformers import RepetitionPenaltyLogitsProcessor

from mtp.draft.tree import Drafting
from mtp.engine.engine import Engine
from mtp.engine.prefix_cache import PrefixCache
from mtp.engine.request import Request
from mtp.engine.runtime import Runtime
from mtp.engine.sampler import Sampler, SamplingParams
from mtp.target.fused import FusedTarget
from tests import bases, tiny

MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "olmo": {},
    "qwen3_5_text": bases.QWEN_HYBRID,
    "qwen3_5_text, general": bases.QWEN_HYBRID | {"hidden_act": "gelu"},
}
WAYS = [
    ("llama", Runtime),
    ("mistral", Runtime),
    ("llama", lambda: Runtime("torch")),
    ("llama", bases.graphed_runtime),
    ("olmo", Runtime),
    ("qwen3_5_text", Runtime),
    ("qwen3_5_text", bases.graphed_runtime),
    pytest.param("qwen3_5_text, general", Runtime, marks=bases.needs_recurrent_history),
]
SETTINGS = [
    {},
    {"temperature": 0.2, "top_k": 5},
    {"temperature": 0.7, "top_p": 0.6},
    {"temperature": 0.4, "min_p": 0.2},
    {"temperature": 1.0},
    {"repetition_penalty": 1.4},
]


@cache
def model(name):
    return tiny.guessable_model(name.removesuffix(", general"), **MODELS[name])


def ask(prompt, count=1, max_tokens=8, **settings):
    params = SamplingParams(max_tokens, **settings)
    return Request.of_tokens(prompt, [Sampler(params) for _ in range(count)])


def ids(count, seed=0):
    return tiny.random_ids(count, seed=seed).tolist()


def finish(engine, *requests):
    for request in requests:
        engine.add(request)
    while engine.has_work:
        engine.step()
    return requests


def plainly(base, prompt, count, seed=0, **settings):
    torch.manual_seed(seed)
    sampling = {"do_sample": True, "top_k": 0} if "temperature" in settings else {}
    given = torch.tensor([prompt])
    options = sampling | settings | {"attention_mask": torch.ones_like(given), "pad_token_id": 0}
    return base.generate(given, max_new_tokens=count, **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize(("name", "runtime"), WAYS)
@pytest.mark.parametrize("seed", range(3))
def test_each_request_gets_the_text_that_it_gets_alone(name, runtime, seed):
    rng, (base, head) = random.Random(seed), model(name)
    drafting = Drafting(head, rng.choice([None, 4]))
    engine = Engine(base, drafting, PrefixCache(), rng.choice([3, 5]), runtime())
    texts, cases, reported = [ids(70, 1), ids(70, 1), ids(20, 2), []], {}, set()
    finish(engine, ask(texts[0]))
    while len(cases) < 10 or engine.has_work:
        if len(cases) < 10 and rng.random() < 0.4:
            prompt = rng.choice(texts)[:150] + ids(rng.choice([1, 3, 60]), len(cases))
            settings, count = dict(rng.choice(SETTINGS)), rng.choice([1, 7, 20])
            plain = plainly(base, prompt, count, len(cases), **settings, eos_token_id=[5, 9])
            if penalty := settings.pop("repetition_penalty", None):
                settings["processors"] = [RepetitionPenaltyLogitsProcessor(penalty)]
            settings |= {"seed": len(cases), "stop_token_ids": frozenset([5, 9])}
            request = ask(prompt, rng.choice([1, 1, 2]), count, **settings)
            cases[request] = plain
            texts.append(prompt + plain)
            engine.add(request)
        if (live := [r for r in cases if not r.is_finished]) and rng.random() < 0.04:
            engine.abort(left := rng.choice(live))
            reported.add(left)
            cases[left] = cases[left][: len(left.samplers[0].tokens)]
            del left.samplers[1:]
        reported.update(request for request in engine.step() if request.is_finished)
    assert reported == cases.keys()
    for request, plain in cases.items():
        assert request.error is None
        assert [sampler.tokens for sampler in request.samplers] == [plain] * len(request.samplers)
    assert sum(request.stats.cached_tokens for request in cases) > 0
    assert sum(sum(request.stats.accepted) for request in cases) > 0


def test_company_changes_neither_a_bit_nor_what_a_sequence_accepts():
    base, head = model("llama")

    def run(together):
        engine = Engine(
            base, Drafting(head, 3, False, False), None, 4 if together else 1, Runtime()
        )
        requests = [ask(ids(n, n), max_tokens=24, logprobs=3) for n in (5, 200, 30, 90, 2)]
        return [(r.samplers[0].logprobs, r.stats.passes) for r in finish(engine, *requests)]

    assert run(together=True) == run(together=False)


def test_logprobs_are_the_bases_own():
    base, head = model("llama")
    request = ask(ids(9), temperature=0.3, seed=1, logprobs=2)
    (sampler,) = finish(Engine(base, Drafting(head)), request)[0].samplers
    expected = base(torch.tensor([ids(9) + sampler.tokens])).logits[0, 8:-1].log_softmax(-1)
    for token, (chosen, top), row in zip(sampler.tokens, sampler.logprobs, expected, strict=True):
        assert_close(chosen, row[token].item(), atol=1e-4, rtol=0)
        assert [other for other, _ in top] == row.topk(2).indices.tolist()


def test_drafts_see_the_noise_of_each_sequence_with_or_without_a_seed():
    base, head = model("llama")
    requests = [ask(ids(5), max_tokens=80, temperature=1.0, seed=seed) for seed in (None, 1, None)]
    finish(Engine(base, Drafting(head, 1, lookup=False), None, 4), *requests, ask(ids(3)))
    assert len({tuple(request.samplers[0].tokens) for request in requests}) == 3
    assert all(r.stats.accepted[0] > 0.3 * r.stats.drafted[0] for r in requests)


def test_a_short_request_shares_passes_with_a_long_prompt_and_ends_first(monkeypatch):
    engine, passes, forward = (
        Engine(model("llama")[0], Drafting(None), None, 4),
        [],
        FusedTarget.forward,
    )
    finish(engine, ask(ids(3)))
    monkeypatch.setattr(FusedTarget, "forward", lambda *a: passes.append(a[1:]) or forward(*a))
    engine.add(long := ask(ids(230)))
    engine.step()
    engine.add(short := ask(ids(20, 1), max_tokens=6))
    while not short.is_finished:
        engine.step()
    assert not long.samplers[0].tokens
    assert all(trees and 0 < sum(chunks.values()) < 16 for trees, chunks in passes[2:])
    engine.abort(long)
    assert not engine.has_work


def test_the_queue_keeps_its_order_and_its_limits():
    engine = Engine(model("llama")[0], Drafting(None, 0), None, 2)
    requests = [ask(ids(3), count) for count in (1, 2, 1)]
    for request in requests:
        engine.add(request)
    engine.step()
    assert (engine.running, engine.waiting) == (1, 2)
    with pytest.raises(ValueError, match="the limit is 2"):
        engine.add(ask(ids(3), 3))
    with pytest.raises(ValueError, match="tokens at most"):
        engine.add(ask(ids(3), max_tokens=engine.max_length))
    engine.abort(requests[0])
    assert engine.step() == requests[1:2]
    assert requests[0].is_finished


@pytest.mark.parametrize("name", ["llama", "olmo"])
def test_a_request_that_fails_costs_the_others_nothing(name):
    def failing(ids, scores):
        return scores[:, 1 // (12 - ids.shape[1]) * 0 :]

    class TooLarge:
        def forced(self, tokens, *_):
            if len(tokens) > 1:
                raise ValueError

        def allowed(self, tokens, candidates):
            return [self.forced(tokens) is None] * len(candidates)

    base, head = model(name)
    good, *bad = finish(
        Engine(base, Drafting(head, 3), PrefixCache(), 5),
        ask(ids(9), max_tokens=20),
        ask(ids(9), constraint=TooLarge()),
        ask(ids(9), processors=[failing]),
        ask([tiny.VOCAB]),
        ask(ids(9), processors=[lambda _, scores: scores - torch.inf]),
    )
    assert [type(r.error) for r in bad] == [
        ValueError,
        ZeroDivisionError,
        IndexError,
        FloatingPointError,
    ]
    assert good.samplers[0].tokens == plainly(base, ids(9), 20)


@pytest.mark.parametrize("name", ["llama", "olmo"])
def test_an_engine_holds_nothing_of_a_request_that_has_ended(name):
    base, head = model(name)
    engine = Engine(base, Drafting(head), PrefixCache(), 4)
    held = [weakref.ref(r.sequences[0]) for r in finish(engine, ask(ids(9)), ask(ids(5), 2))]
    gc.collect()
    assert [sequence() for sequence in held] == [None, None]
