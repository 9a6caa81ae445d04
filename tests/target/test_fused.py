"""The fused target through `mtp.generate`, against the general one and plain decoding."""

import copy
import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

import mtp
from tests import bases, tiny
from tests.checkpoint import mimo
from tests.generation.test_against_plain import cache_of, padded

RETURNS = {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}


@pytest.mark.parametrize("family", bases.FUSED_FAMILIES)
@pytest.mark.parametrize("seed", range(10, 12))
def test_text_and_logits_are_the_general_targets(family, seed):
    base = bases.random_base(family, seed)
    options = padded([[9], [3, 30, 12]][seed % 2], seed) | RETURNS | {"max_new_tokens": 24}
    fused = mtp.generate(base, None, tree_size=5, **options)
    assert (fused.stats.target, fused.stats.target_reason) == ("fused", "")
    assert fused.sequences.tolist() == base.generate(**options).sequences.tolist()
    if family in bases.RECURRENT_FAMILIES and not bases.RECORDS_RECURRENCES:
        return
    general = mtp.generate(bases.hooked(base), None, tree_size=5, **options)
    assert general.stats.target == "general"
    assert fused.sequences.tolist() == general.sequences.tolist()
    assert_close(fused.logits, general.logits, atol=2e-4, rtol=2e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_16_bit_weights_give_the_fp32_models_results(family, dtype):
    base, head = (module.to(dtype) for module in tiny.guessable_model(family))
    options = padded([4, 9]) | RETURNS | {"max_new_tokens": 30}
    out = mtp.generate(base, head, **options)
    expected = copy.deepcopy(base).float().generate(**options)
    assert out.stats.target == "fused"
    assert torch.equal(out.sequences, expected.sequences)
    assert_close(out.logits, expected.logits, atol=1e-4, rtol=1e-4)
    ours, plain = out.cache.layers[1].keys, cache_of(expected).layers[1].keys
    assert_close(ours[1], plain[1].to(dtype))


def test_a_prompt_of_several_pieces_and_a_cache_that_grows():
    base, head = tiny.guessable_model()
    options = padded([450, 20]) | {"max_new_tokens": 480, "pad_token_id": 0}
    out = mtp.generate(base, head, **options)
    assert out.stats.target == "fused"
    logits = base(out.sequences[:1]).logits[0, 449:-1]
    assert torch.equal(logits.argmax(-1), out.sequences[0, 450:])


def test_mimos_own_classes_are_qwen2s(tmp_path):
    mimo.save(tmp_path)
    base = tiny.load_base(tmp_path, trust_remote_code=True)
    ids = tiny.random_ids(1, 6)
    out = mtp.generate(base, mtp.load_head(base), ids, max_new_tokens=12)
    assert (type(base).__name__, out.stats.target) == ("MiMoForCausalLM", "fused")
    assert torch.equal(out.sequences, base.generate(ids, max_new_tokens=12))


@pytest.mark.parametrize(
    ("settings", "change", "reason"),
    [
        ({"sliding_window": 4}, {"attention_mask": torch.tensor([[1, 1, 0, 1, 1]])}, "window"),
        ({}, {"position_ids": torch.arange(5)[None] * 10**6}, "position_ids"),
    ],
)
def test_a_request_can_need_the_general_target(settings, change, reason):
    base, head = tiny.guessable_model("mistral", **settings)
    options = {"input_ids": tiny.random_ids(1, 5), "max_new_tokens": 10} | change
    out = mtp.generate(base, head, **options)
    assert reason in out.stats.target_reason
    assert torch.equal(out.sequences, base.generate(**options))


def test_without_a_head_lookup_still_saves_passes():
    base, _ = tiny.guessable_model()
    prompt = base.generate(tiny.random_ids(1, 9), max_new_tokens=200)
    expected = base.generate(prompt, max_new_tokens=60)
    out = mtp.generate(base, None, prompt, tree_size=4, max_new_tokens=60)
    assert torch.equal(out.sequences, expected)
    assert out.stats.accepted_by_source["lookup"] == sum(out.stats.accepted) > 15
    drop_in = base.generate(prompt, max_new_tokens=60, custom_generate=mtp.decoder(None))
    assert torch.equal(drop_in, expected)
    assert mtp.generate(base, None, prompt, lookup=False, max_new_tokens=9).stats.passes == 9


@pytest.mark.parametrize("target", ["fused", "general"])
def test_a_used_base_and_its_weights_are_freed(target):
    base, head = tiny.guessable_model()
    mtp.generate(bases.on_target(target, base), head, tiny.random_ids(1, 5), max_new_tokens=6)
    alive = weakref.ref(base), weakref.ref(base.model.layers[0].mlp.up_proj.weight)
    del base
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


@pytest.mark.parametrize("target", ["fused", "general"])
@pytest.mark.parametrize("lengths", [[9], [4, 9]], ids=["one", "two"])
def test_a_draft_that_overflows_spoils_nothing(target, lengths):
    base, head = tiny.guessable_model()
    head.embeddings, options = head.embeddings.clone(), padded(lengths) | {"max_new_tokens": 20}
    expected = bases.on_target(target, base).generate(**options, pad_token_id=0)
    mtp.generate(base, head, **options)  # The checks' own tokens must not overflow.
    is_unused = ~torch.isin(torch.arange(tiny.VOCAB), expected) & (torch.arange(tiny.VOCAB) > 0)
    base.model.embed_tokens.weight.data[is_unused] = torch.inf
    out = mtp.generate(base, head, tree_size=6, **options)
    assert (out.stats.target, out.sequences.tolist()) == (target, expected.tolist())


def test_a_window_that_only_the_cache_knows_of():
    base, head = tiny.guessable_model(sliding_window=10)
    options = {"max_new_tokens": 20} | RETURNS
    out = mtp.generate(base, head, tiny.random_ids(1, 14), 4, **options)
    assert sum(out.stats.accepted) > 0
    assert_close(out.logits, base.generate(tiny.random_ids(1, 14), **options).logits)


def test_inputs_of_another_base_are_refused():
    base, _ = tiny.guessable_model()
    for width in (8, 100):
        with pytest.raises(ValueError, match=r"inputs_embeds must be \[batch, seq, 64\]"):
            mtp.generate(base, None, inputs_embeds=torch.ones(1, 200, width), max_new_tokens=3)
    other, _ = tiny.guessable_model(num_hidden_layers=1)
    first = other.generate(tiny.random_ids(1, 5), max_new_tokens=2, return_dict_in_generate=True)
    with pytest.raises(ValueError, match="cache is of another model"):
        mtp.generate(base, None, first.sequences, past_key_values=cache_of(first), max_new_tokens=2)
