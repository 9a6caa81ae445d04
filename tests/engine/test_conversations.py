"""A cache that comes back brings our own cache, the head's and lookup with it."""

import copy
import gc
import weakref

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache, StaticCache

from mtp.draft import stepwise
from mtp.draft.lookup import Lookup
from mtp.draft.stepwise import StepProposer
from mtp.engine.runtime import Runtime
from mtp.target.fused import FusedTarget
from mtp.train.start import new_head
from tests import bases, tiny
from tests.generation.test_against_plain import padded

OPTIONS = {"max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True}


class Work:
    """Counts what a call reads again, and keeps the head's first guesses."""

    def __init__(self, patch):
        self.reset()
        self._spy(patch, Lookup, "extend", lambda a, _: self._add("indexed", len(a[1])))
        self._spy(patch, stepwise, "unread_entries", lambda _, e: self._add("head", e[0].shape[1]))
        self._spy(patch, StepProposer, "start", lambda a, _: self.guesses.append(a[0].known[0, ()]))

    def reset(self):
        self.counts, self.guesses = dict.fromkeys(("indexed", "head"), 0), []

    def _add(self, name, count):
        self.counts[name] += count

    def _spy(self, patch, owner, name, note):
        method = getattr(owner, name)

        def spying(*arguments):
            result = method(*arguments)
            note(arguments, result)
            return result

        patch.setattr(owner, name, spying)


@pytest.fixture
def pair():
    base = tiny.guessable_model()[0]
    head = new_head(base)
    for parameter in head.layers.parameters():  # Its guesses then depend on the whole text.
        parameter.data += 0.1 * torch.randn_like(parameter)
    return base, head


def second_turn(runtime, pair, work, between=lambda cache: None, lengths=(60,), cropped=0):
    inputs, cache = padded(lengths), DynamicCache()
    first = bases.generate(runtime, *pair, size=3, past_key_values=cache, **inputs, **OPTIONS)
    if cropped:
        cache.crop(-cropped)
    between(cache)
    ids = first.sequences[:, : first.sequences.shape[1] - cropped - bool(cropped)]
    ids = torch.cat([ids, tiny.random_ids(len(ids), 5, seed=9)], 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, ids.shape[1] - 60), value=1)
    options, plain_cache = OPTIONS | {"attention_mask": mask}, copy.deepcopy(cache)
    work.reset()
    out = bases.generate(runtime, *pair, ids, 3, past_key_values=cache, **options)
    expected = pair[0].generate(ids, past_key_values=plain_cache, **options)
    assert_close(out.logits, expected.logits, atol=1e-4, rtol=1e-4)
    return ids, options


@pytest.mark.parametrize("way", ["fused", "graphs", "general"])
@pytest.mark.parametrize(("lengths", "cropped"), [([60], 0), ([60], 7), ([60, 31], 0)], ids=str)
def test_a_later_turn_reads_only_what_is_new(pair, way, lengths, cropped, monkeypatch):
    runtime, work = bases.graphed_runtime() if way == "graphs" else Runtime(), Work(monkeypatch)
    if way == "general":
        bases.hooked(pair[0])
    ids, options = second_turn(runtime, pair, work, lengths=lengths, cropped=cropped)
    assert work.counts["indexed"] <= (5 + 10 + 12) * len(lengths)
    assert work.counts["head"] < 30
    carried = work.guesses[0]
    work.reset()
    bases.generate(Runtime(), *pair, ids, 3, **options)
    assert_close(carried, work.guesses[0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("change", ["edit", "edit .data", "replace", "another call"])
@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("runtime", [Runtime, bases.graphed_runtime], ids=["eager", "graphs"])
def test_what_happens_between_turns_is_followed(pair, change, is_inference, runtime, monkeypatch):
    runtime, work = runtime(), Work(monkeypatch)

    def between(cache):
        if change == "edit":
            cache.layers[1].values[:, :, :30] = 0
        elif change == "edit .data":
            cache.layers[1].values.data[:, :, :30] = 0
        elif change == "replace":
            cache.layers[0].keys = cache.layers[0].keys * 2
        else:
            bases.generate(runtime, *pair, tiny.random_ids(1, 70, seed=4), 3, max_new_tokens=5)

    with torch.inference_mode(is_inference):
        second_turn(runtime, pair, work, between)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@torch.inference_mode()
def test_a_static_cache_that_is_refilled_leaks_nothing(pair, dtype):
    base, first, second = pair[0].to(dtype), *tiny.random_ids(2, 20)[:, None]
    cache = StaticCache(base.config, 60)
    bases.generate(None, base, None, first, past_key_values=cache, **OPTIONS)
    cache.reset()
    base(second[:, :15], past_key_values=cache)
    out, expected = (
        bases.generate(runtime, base, None, second, past_key_values=given, **OPTIONS)
        for runtime, given in ((None, cache), (Runtime(), copy.deepcopy(cache)))
    )
    assert_close(out.logits, expected.logits, atol=0.02, rtol=0.02)


@pytest.mark.parametrize("ending", ["the cache goes", "another is filled"])
def test_our_copy_of_a_16_bit_cache_is_freed(pair, ending, monkeypatch):
    base, runtime, copies, save = pair[0].bfloat16(), Runtime(), [], FusedTarget.save
    monkeypatch.setattr(
        FusedTarget, "save", lambda *a: copies.append(weakref.ref(saved := save(*a))) or saved
    )
    outs = [bases.generate(runtime, base, None, tiny.random_ids(1, 9), **OPTIONS)]
    gc.collect()
    assert copies[0]() is not None
    if ending == "the cache goes":
        outs.clear()
    else:
        bases.generate(runtime, base, None, tiny.random_ids(1, 9), **OPTIONS)
    gc.collect()
    assert copies[0]() is None


def test_a_half_precision_conversation_has_the_fp32_models_logits(pair):
    base, cache, ids = pair[0].bfloat16(), DynamicCache(), tiny.random_ids(1, 9)
    for _ in range(2):
        prompt = torch.cat([ids, tiny.random_ids(1, 3)], 1)
        out = bases.generate(None, base, None, prompt, past_key_values=cache, **OPTIONS)
        ids = out.sequences
    assert_close(out.logits, base.float().generate(prompt, **OPTIONS).logits, atol=1e-4, rtol=1e-4)
