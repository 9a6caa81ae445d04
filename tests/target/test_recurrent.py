"""The general target on convolutional or recurrent states, rolled back by every amount."""

import io
import random
from functools import cache

import pytest
import torch
from torch.testing import assert_close

from bench.tiny_classes import VOCAB, build
from mtp.target.interface import Tree, prefill
from mtp.target.recurrent import MAX_LEAD, RecurrentStates
from mtp.target.selection import Targets
from tests import bases, tiny
from tests.generation.test_against_plain import cache_of, padded

DRAFTS = 3
RECURRENT = ["Qwen3_5", "Qwen3Next", "Mamba", "Mamba2", "FalconH1", "NemotronH"]
KINDS = ["Lfm2", *(pytest.param(name, marks=bases.needs_recurrent_history) for name in RECURRENT)]


@cache
def model(kind):
    settings = {"layer_types": ["conv", "full_attention"] * 2} if kind == "Lfm2" else {}
    return bases.hooked(build(f"{kind}ForCausalLM", **settings))


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_each_row_goes_on_from_what_it_accepted(kind):
    """The reference reads each row's whole text alone, with no cache."""
    base, rng, lengths = model(kind), random.Random(0), [2, 7, 5]
    inputs = padded(lengths)
    texts = [ids[-n:].tolist() for ids, n in zip(inputs["input_ids"], lengths, strict=True)]
    prompt = bases.prompt_batch(*inputs.values(), base=base)
    # For each row: the tokens that it sends, and then those that it keeps or, below 0, takes back.
    rounds = [
        [(DRAFTS + 1, (row + turn) % (DRAFTS + 1) + 1) for row in range(3)] for turn in range(4)
    ]
    rounds += [[(1, 1), (0, 0), (1, 0)], [(4, 4), (3, 3), (0, 0)], [(0, -3), (2, -1), (1, 1)]]
    prefill(target := bases.opened(Targets(), base, prompt))
    for plan in [*rounds, [(2, 2)] * 3]:
        chains = [[rng.randrange(VOCAB) for _ in range(sent)] for sent, _ in plan]
        trees = {row: Tree(c, list(range(-1, len(c) - 1))) for row, c in enumerate(chains) if c}
        for row, output in target.forward(trees, {}).items():
            expected = base(torch.tensor([texts[row] + chains[row]]), use_cache=False).logits[0]
            assert_close(output.logits, expected[len(texts[row]) :], atol=1e-4, rtol=1e-4)
        kept = dict(enumerate(count for _, count in plan))
        for row, text in enumerate(texts):
            text[:] = (text + chains[row])[: len(text) + kept[row]]
        target.commit(
            {n: range(k) for n, k in kept.items()}, {n: max(-k, 0) for n, k in kept.items()}
        )


@bases.needs_recurrent_history
def test_the_states_held_do_not_grow_with_the_text(monkeypatch):
    base, head = tiny.guessable_model("qwen3_5_text", **bases.QWEN_HYBRID)
    bases.hooked(base)
    held, bytes_each, keep = [], [], RecurrentStates.keep

    def counting(states, *arguments):
        keep(states, *arguments)
        leads = list(map(states.lead, range(3)))
        held.append(max(leads))
        torch.save(states, file := io.BytesIO())  # A view brings all of its storage.
        bytes_each.append(file.tell() / (3 + sum(leads)))

    inputs = padded([3, 9, 4]) | {"max_new_tokens": 60}
    bases.generate(None, base, head, **inputs | {"max_new_tokens": 1})
    monkeypatch.setattr(RecurrentStates, "keep", counting)
    out = bases.generate(None, base, head, size=DRAFTS, **inputs)
    assert torch.equal(out.sequences, base.generate(**inputs))
    assert out.stats.tokens_per_pass > 1.3
    assert 0 < max(held) <= MAX_LEAD + DRAFTS + 1
    assert max(bytes_each) < 1.2 * min(bytes_each)


@pytest.mark.parametrize("kind", KINDS[:2] + KINDS[5:6])
def test_a_conversation_continues_from_a_state(kind):
    base, options = model(kind), {"max_new_tokens": 9, "eos_token_id": None}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    first = bases.generate(None, base, None, tiny.random_ids(1, 6), **options)
    ids = torch.cat([first.sequences, tiny.random_ids(1, 3)], 1)
    second = bases.generate(None, base, None, ids, past_key_values=first.cache, **options)
    assert_close(second.logits, base.generate(ids, **options).logits, atol=1e-4, rtol=1e-4)
    third = base.generate(second.sequences, past_key_values=second.cache, **options)
    expected = base.generate(second.sequences, **options)
    assert_close(third.logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert cache_of(third).get_seq_length() == cache_of(expected).get_seq_length()
    assert second.stats.plain_reason == ""
