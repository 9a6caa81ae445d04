"""Quantised bases on the fused target, against their twins in floats."""

import statistics
from dataclasses import replace

import pytest
import torch

import mtp
from bench.random_gguf import SHAPES, write_random_gguf
from mtp.block.families import FAMILIES
from mtp.model.linear import QuantizedLinear
from mtp.target.checks import relative_error
from mtp.target.selection import Targets
from mtp_kernels.formats import FORMATS
from mtp_kernels.quantize import quantize_blocks
from tests import bases, tiny
from tests.target.test_trees import follow_random_trees

RETURNS = {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}


def guessable(name):
    """Return a quantised base, and a head that shares its matrices and often guesses right."""
    base, floats = tiny.guessable_model()
    for path, module in list(base.named_modules()):
        if isinstance(module, torch.nn.Linear):
            base.set_submodule(path, QuantizedLinear(quantize_blocks(module.weight, FORMATS[name])))
    table = base.model.embed_tokens
    table.weight = torch.nn.Parameter(quantize_blocks(table.weight, FORMATS[name]), False)
    head = mtp.Head(floats.config, table.weight, base.lm_head.weight)
    head.load_state_dict(floats.state_dict())
    return base, head


@pytest.mark.parametrize("family", bases.FUSED_FAMILIES)
@pytest.mark.parametrize("seed", range(2))
def test_logits_are_the_dequantised_models_but_for_rounding(family, seed):
    base, twin = bases.quantized_base(family, seed)
    out = mtp.generate(base, None, tiny.random_ids(1, 9), tree_size=4, max_new_tokens=9, **RETURNS)
    assert (out.stats.target, out.stats.target_reason) == ("fused", "")
    expected = twin(out.sequences[:, :-1]).logits[0, 8:].detach()
    assert relative_error(base(out.sequences[:, :-1]).logits[0, 8:].detach(), expected) < 0.04
    error, limit = relative_error(torch.cat(out.logits), expected), 0.04
    if family not in bases.DENSE_FAMILIES:
        # Rounding sends the odd token to another expert, and a recurrence magnifies it, also in
        # transformers' layers around the same products.
        with torch.no_grad():
            rounded = base(out.sequences[:, :-1]).logits[0, 8:]
        error, usual = (
            statistics.median(map(relative_error, logits, expected))
            for logits in (torch.cat(out.logits), rounded)
        )
        limit = min(max(limit, 1.5 * usual), 0.1)
    assert 1e-4 < error < limit


@pytest.mark.slow
def test_the_triton_kernels_compute_the_dequantised_model(triton_device):
    base, twin = (model.to(triton_device) for model in bases.quantized_base("qwen3", 0))
    targets = Targets("triton", tiny.replaying_capture if triton_device == "cpu" else None)
    follow_random_trees(base, targets, "fused", 1, rounds=1, most=3, reference=twin)


@pytest.mark.parametrize("vocabulary", [None, range(3, 200)])
@pytest.mark.parametrize("int8", [False, True])
def test_a_head_drafts_from_quantised_matrices_as_from_their_values(vocabulary, int8):
    base, head = guessable("Q5_0")
    twin = mtp.Head(head.config, head.embeddings.dequantize(), head.output.dequantize())
    twin.load_state_dict(head.state_dict())
    head.set_draft_vocab(vocabulary)
    head.set_draft_int8(int8)
    ids, hidden = tiny.random_ids(8, 5), tiny.random_hidden(8, 5)
    draft = mtp.Drafter(head).propose(ids, hidden, 1)
    logits = twin.logits(twin(ids, hidden))[:, -1]
    assert relative_error(head.logits(head(ids, hidden))[:, -1], logits) < 0.02
    first, chances = (vocabulary or [0])[0], logits[:, vocabulary or slice(None)].softmax(-1)
    torch.testing.assert_close(draft.confidence[:, 0], chances.amax(-1), rtol=0.05, atol=0)
    assert (chances.gather(1, draft.tokens - first)[:, 0] > 0.95 * chances.amax(-1)).all()
    assert head.output.contents.data_ptr() == base.lm_head.weight.contents.data_ptr()


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "temperature": 0.3}])
def test_drafts_change_no_bit_of_a_quantised_models_answer(sampling):
    base, head = guessable("Q4_0")
    outs = []
    for size in (0, 7):
        torch.manual_seed(0)
        options = RETURNS | sampling | {"max_new_tokens": 60}
        outs.append(mtp.generate(base, head, tiny.random_ids(2, 9), tree_size=size, **options))
    assert torch.equal(torch.stack(outs[0].logits), torch.stack(outs[1].logits))
    assert outs[1].stats.tokens_per_pass > 1.3


def test_the_general_target_takes_a_quantised_base_with_a_hook():
    base, head = guessable("Q8_0")
    out = mtp.generate(bases.hooked(base), head, tiny.random_ids(1, 9), 3, max_new_tokens=30)
    assert (out.stats.target, out.stats.plain_reason) == ("general", "")
    assert out.stats.tokens_per_pass > 1.3


@pytest.mark.parametrize("seed", range(3))
def test_the_first_use_check_tells_a_fault_from_rounding(seed, monkeypatch):
    base, _ = bases.quantized_base("llama", seed)
    assert Targets().obstacle(base) is None
    monkeypatch.setitem(FAMILIES, "llama", replace(FAMILIES["llama"], interleaved=True))
    with pytest.warns(UserWarning, match="logits differ"):
        assert "logits differ" in Targets().obstacle(base)


def test_the_check_allows_a_deep_mixture_the_rounding_that_it_shows_itself(tmp_path, monkeypatch):
    narrow = {"attention.head_count": 2, "attention.head_count_kv": 1, "vocab_size": 512}
    for size in ("embedding", "feed_forward", "expert_feed_forward", "expert_shared_feed_forward"):
        narrow[f"{size}_length"] = 256
    shape = SHAPES["ernie-4.5-21b-a3b"] | narrow | {"expert_count": 16, "expert_used_count": 3}
    write_random_gguf(path := tmp_path / "deep.gguf", shape, 0)
    base, _ = mtp.load(path, device="cpu")
    assert Targets().obstacle(base) is None
    kind = base.config.model_type
    monkeypatch.setitem(FAMILIES, kind, replace(FAMILIES[kind], interleaved=False))
    with pytest.warns(UserWarning, match="logits differ"):
        assert "logits differ" in Targets().obstacle(base)
