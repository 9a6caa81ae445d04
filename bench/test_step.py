"""The whole draft step, from token to draft, beside its peers."""

from functools import partial

import pytest
import torch

import mtp
from bench.peers import compiled
from bench.plain_head import LastSlot, PlainHead, random_base
from mtp.decode.chain import Chain, prepared_step
from mtp.head.cache import HeadCache
from mtp.train.run import DRAFT_VOCAB_SIZE

SMOLLM2_LAYERS = 30


def random_head(case):
    shape = case.shape
    config = mtp.HeadConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        rope_interleaved=False,
    )
    matrix = torch.empty(shape.vocabulary, shape.hidden, dtype=case.dtype, device=case.device)
    matrix.normal_(std=2 * shape.hidden**-0.5)
    return mtp.Head(config, matrix, matrix)


@pytest.fixture
def head(case, latest):
    head = latest((case.shape, "head"), lambda: random_head(case))
    head.set_draft_vocab(None)
    head.set_draft_int8(False)
    return head


def test_step(case, step_method, head, measure):
    cache = HeadCache(head.config, case.rows, head.output)
    cache.reserve(case.context)
    cache.values.normal_()  # Keys stay zero, as the methods order their channels differently.
    tokens = torch.randint(case.shape.vocabulary, (case.rows, 1), device=case.device)
    hidden = torch.randn(case.rows, 1, case.shape.hidden).to(head.output)
    entries = tokens, hidden, torch.full_like(tokens, case.context - 1)
    filled = LastSlot(*(t[0, :, :, : case.context].clone() for t in (cache.keys, cache.values)))
    plain = PlainHead(head, filled, fused_norms=step_method == "fused-norm")
    logits = plain.logits(*entries)

    weights = sum(p.numel() for p in head.parameters()) + head.output.numel()
    weight_bytes = weights * case.dtype.itemsize
    if step_method == "ours-lean":
        kept = min(DRAFT_VOCAB_SIZE, case.shape.vocabulary)
        head.set_draft_vocab(range(kept))
        head.set_draft_int8(True)
        logits = logits[..., :kept]
        weight_bytes = weights - head.output[kept:].numel()
    if step_method.startswith("ours"):
        step = prepared_step(head)

        def run():
            return next(iter(Chain(head, step, cache, entries, 1)))
    else:
        run = partial(compiled(plain) if step_method == "compile" else plain, *entries)

    token, probability = run()
    exact = case.dtype == torch.float32 and step_method != "ours-lean"
    best = logits.log_softmax(-1).amax(-1)
    chosen = logits.log_softmax(-1).gather(-1, token[..., None])[..., 0]
    for log_probability in (chosen, probability.log()):
        torch.testing.assert_close(log_probability, best, atol=1e-3 if exact else 0.4, rtol=0)
    measure(run, case, "step", step_method, weight_bytes + 2 * filled.keys.nbytes)


def test_base_pass(case, head, measure):
    """For scale: one pass of SmolLM2-135M's shape in transformers."""
    if (case.name, case.rows, case.device) != ("smollm2-135m", 1, "cpu"):
        pytest.skip("a base is timed only where the whole of one fits the benchmark")
    base = random_base(head.config, SMOLLM2_LAYERS, head.output)
    tokens = torch.zeros(1, case.context, dtype=torch.long)
    output = base(tokens[:, 1:], use_cache=True, logits_to_keep=1)
    name = "cache" if "cache" in output else "past_key_values"

    def run():
        logits = base(tokens[:, :1], **{name: output[name]}).logits
        output[name].crop(-1)
        return logits

    torch.testing.assert_close(run(), base(tokens, logits_to_keep=1).logits, atol=0.05, rtol=0.05)
    measure(run, case, "step", "base-pass", sum(p.nbytes for p in base.parameters()))
