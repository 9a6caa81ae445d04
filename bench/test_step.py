"""The whole draft step, from token to drafts, and a base's pass, beside their peers."""

import copy
from functools import partial

import pytest
import torch

import mtp
from bench.base_passes import FusedPasses, plain_pass, weights_read
from bench.peers import compiled
from bench.plain_head import LastSlot, PlainHead, random_base
from mtp.draft.model import GUESSES
from mtp.draft.step import DraftSampling, Entries, FusedStep, Levels, backend_of
from mtp.train.recipe import DRAFT_VOCAB_SIZE
from mtp_kernels.compact import stored
from mtp_kernels.quantize import quantize_blocks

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
    return latest((case.shape, "head"), lambda: random_head(case))


def our_head(head, case, is_lean):
    matrix = head.output.to(case.float_weights)
    if case.format:  # As on a quantised base, whose matrices a head shares.
        if case.format.group or matrix.shape[1] % case.format.block:
            pytest.skip("a step is timed on formats that a float matrix can be rounded to")
        matrix = quantize_blocks(matrix, case.format)
    ours = mtp.Head(head.config, matrix, matrix)
    ours.load_state_dict(head.state_dict())
    ours.set_draft_int8(is_lean or case.weights == torch.int8)
    if is_lean:
        ours.set_draft_vocab(range(min(DRAFT_VOCAB_SIZE, len(matrix))))
    return ours


def bytes_read(weights):
    _embeddings, *tensors = weights.tensors()  # Only a row of those is read.
    return sum(stored(tensor).nbytes for tensor in tensors if tensor is not None)


def test_step(case, step_method, head, measure):
    shape = case.shape
    values = torch.randn(case.rows, shape.kv_heads, case.context, shape.head_dim).to(head.output)
    keys = torch.zeros_like(values)  # The methods order a key's channels differently.
    tokens = torch.randint(shape.vocabulary, (case.rows, 1), device=case.device)
    hidden = torch.randn(case.rows, 1, shape.hidden).to(head.output)
    entries = Entries(tokens, hidden, torch.full_like(tokens, case.context - 1))
    plain = PlainHead(head, LastSlot(keys, values), fused_norms=step_method == "fused-norm")
    logits, weights = plain.logits(*entries), head.draft_weights()
    is_exact = case.dtype == torch.float32

    if step_method.startswith("ours"):
        ours = our_head(head, case, step_method == "ours-lean")
        weights = ours.draft_weights()
        step = FusedStep(weights, backend_of(ours), case.rows)
        step.reserve(case.context)
        for buffer, filled in zip(step.cache.layers[0], (keys, values), strict=True):
            buffer[:, :, : case.context] = filled
        values, output = step.cache.layers[0][1][:, :, : case.context], weights.output.data
        logits, is_exact = logits[..., : len(output)], stored(output).dtype == torch.float32

        def run():
            return Levels(step, entries, DraftSampling(GUESSES)).picks[1:]
    else:
        run = partial(compiled(plain) if step_method == "compile" else plain, *entries)

    drafts, probabilities = run()
    best = logits.log_softmax(-1).topk(GUESSES).values
    for log_probabilities in (logits.log_softmax(-1).gather(-1, drafts), probabilities.log()):
        torch.testing.assert_close(log_probabilities, best, atol=1e-3 if is_exact else 0.4, rtol=0)
    measure(run, case, "step", step_method, bytes_read(weights) + 2 * values.nbytes)


def test_base_pass(case, method, head, measure):
    """For scale: one pass of SmolLM2-135M's shape, on the fused target and in transformers."""
    if (case.name, case.rows, case.device) != ("smollm2-135m", 1, "cpu"):
        pytest.skip("a base is timed only where the whole of one fits the benchmark")
    if case.format:
        pytest.skip("`bench.passes` times a quantised base")
    if method not in ("ours", "eager"):
        pytest.skip("`mtp eval` times a compiled base")
    with torch.inference_mode(False):
        base = random_base(head.config, SMOLLM2_LAYERS, head.output)
        ours = copy.deepcopy(base)
        for weight in ours.parameters():  # `to` would round RoPE's frequencies too.
            weight.data = weight.data.to(case.float_weights)
    prompt = torch.randint(case.shape.vocabulary, (1, case.context - 1))
    plain = plain_pass(base, prompt, 0)
    with FusedPasses(ours, prompt, 1).after_prompt() as verify:
        fused = partial(verify, [0])
        expected = plain().float()
        assert (fused() - expected).norm() < 0.1 * expected.norm()
        run, model = (fused, ours) if method == "ours" else (plain, base)
        cached = 2 * SMOLLM2_LAYERS * case.shape.kv_heads * case.context * case.shape.head_dim
        size = sum(weight.nbytes for weight in weights_read(model))
        measure(run, case, "base-pass", method, size + cached * run().itemsize)
