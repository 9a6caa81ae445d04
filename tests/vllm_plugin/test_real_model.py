import pytest
import torch
from transformers import AutoTokenizer

import mtp
from mtp.vllm_plugin import speculative_config
from tests.tiny import REAL_MODEL, load_base
from tests.vllm_plugin.engine import answer, cpu_build_only, engine, tokens_per_pass

QUESTIONS = (
    "Write a Python function that checks whether a number is prime.",
    "Why is the sky blue?",
    "Give me five tips for a job interview.",
    "Write a short story about a lighthouse keeper.",
)
NEW_TOKENS = 40


@pytest.mark.hub
@cpu_build_only
def test_the_shipped_head_drafts_as_well_as_it_does_outside_vllm(log):
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    turns = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    options = {"max_model_len": 256, "kv_cache_memory_bytes": 256 << 20}
    with engine(REAL_MODEL, **options) as llm:
        plain = answer(llm, prompts, max_tokens=NEW_TOKENS)
    with engine(REAL_MODEL, speculative_config(REAL_MODEL, num_draft_tokens=3), **options) as llm:
        drafted = answer(llm, prompts, max_tokens=NEW_TOKENS)
    assert [a.tokens for a in drafted] == [a.tokens for a in plain]
    assert len(log) == 1

    base = load_base(REAL_MODEL)
    head, passes = mtp.load_head(base), 0
    settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    for a in drafted:
        ids = torch.tensor([a.prompt])
        mask = torch.ones_like(ids)  # The chat template holds the pad token.
        out = mtp.generate(base, head, ids, 3, lookup=False, attention_mask=mask, **settings)
        assert out.sequences[0].tolist() == a.prompt + a.tokens
        passes += out.stats.passes
    inside, outside = tokens_per_pass(drafted), len(prompts) * NEW_TOKENS / passes
    print(f"tokens per pass: {inside:.3f} in vLLM, {outside:.3f} in mtp.generate")
    assert inside == pytest.approx(outside, rel=0.05)
    assert inside > 1.3
