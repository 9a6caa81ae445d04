"""Bases of many families, through the whole run."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import mtp
from bench.tiny_classes import build
from mtp.train.corpus import encoding
from mtp.train.recipe import Recipe
from tests import bases, families, tiny
from tests.train.runs import short_model, stored_texts, tokens_per_pass, train_tiny, write_lines

pytestmark = pytest.mark.usefixtures("no_plot")

FAMILIES = {
    "qwen3": ("qwen3", {}),
    "ernie": ("ernie4_5_moe", {"moe_intermediate_size": 16, "moe_num_experts": 4, "moe_k": 2}),
    "gemma": (
        "gemma2",
        {"attention": "eager", "final_logit_softcapping": 1.5, "sliding_window": 16},
    ),
    "granite": ("granite", {"embedding_multiplier": 3.0, "logits_scaling": 4.0}),
    "opt": ("opt", {"ffn_dim": 96}),
    "opt, projected": ("opt", {"ffn_dim": 96, "hidden_size": 96, "word_embed_proj_dim": 64}),
    "gpt2": ("gpt2", {}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_head_has_the_bases_logits_and_saves_passes(tmp_path, family):
    model_type, settings = FAMILIES[family]
    base = short_model(model_type, **settings)
    train_tiny(tmp_path, base, tiny.byte_tokenizer(chat=family != "gpt2"), tokens=2500, epochs=1)
    head, text = mtp.load_head(base, tmp_path), stored_texts(tmp_path)[0]
    assert_close(head.logits(text.hidden), base(text.tokens[None]).logits[0], atol=0.01, rtol=0.01)
    assert head.config.embedding_scale == {"gemma": 8, "granite": 3}.get(family, 1)
    assert tokens_per_pass(base, tmp_path) > 1.2


def test_a_bias_in_the_output_layer_is_left_out_of_the_drafts(tmp_path):
    base = short_model("phi")
    base.lm_head.bias.data.normal_(std=0.05)
    with pytest.warns(UserWarning, match="has a bias"):
        train_tiny(tmp_path, base, tokens=2500, epochs=1)
    prompt = tiny.random_ids(1, 5)
    out = mtp.generate(base, mtp.load_head(base, tmp_path), prompt, 3, False, max_new_tokens=40)
    assert torch.equal(out.sequences, base.generate(prompt, max_new_tokens=40))
    assert out.stats.tokens_per_pass > 1.2


recurrent = partial(pytest.param, marks=bases.needs_recurrent_history)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        recurrent("Qwen3NextForCausalLM", {}),
        recurrent("MambaForCausalLM", {}),
        recurrent("NemotronHForCausalLM", {}),
        ("Lfm2ForCausalLM", {"layer_types": ["conv", "full_attention"] * 2}),
        ("Gemma3ForConditionalGeneration", {}),
        ("Gemma3nForCausalLM", {"num_kv_shared_layers": 1}),
        ("Gemma4ForCausalLM", {"num_kv_shared_layers": 1}),
        ("Llama4ForCausalLM", {}),  # It takes one text at a time.
    ],
)
def test_bases_with_other_state(tmp_path, monkeypatch, name, settings):
    """Their corpus has the answers and the states of each prompt alone, and their head decodes."""
    monkeypatch.setattr(encoding, "ANSWER_TOKENS", 8)
    base, tokenizer = build(name, **settings), tiny.byte_tokenizer(chat=False)
    prompts = [{"prompt": "Why is it?"[:length]} for length in (3, 9, 5, 4)]
    data = (write_lines(tmp_path / "data.jsonl", prompts),)
    train_tiny(tmp_path / "head", base, tokenizer, data=data, epochs=1)
    head, texts = mtp.load_head(base, tmp_path / "head"), stored_texts(tmp_path / "head")
    assert len(texts) == 4
    for text in texts:
        logits = base(text.tokens[None], use_cache=False).logits[0]
        assert_close(
            head.logits(text.hidden), logits, atol=0.01 * logits.abs().max().item(), rtol=0
        )
        assert text.written.any()
        assert torch.equal(logits[:-1].argmax(-1)[text.written[1:]], text.tokens[text.written])
    out = mtp.generate(base, head, texts[0].tokens[None, :3], 2, False, max_new_tokens=8)
    assert torch.equal(out.sequences, base.generate(texts[0].tokens[None, :3], max_new_tokens=8))
    assert out.stats.drafted[0] > 0


def test_a_base_that_would_not_draft_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match=r"never use a head.*dropout"):
        train_tiny(tmp_path / "head", short_model("gpt2").train())
    assert not (tmp_path / "head").exists()


@pytest.mark.parametrize("family", [recurrent("Qwen3.5"), recurrent("Qwen3-Next"), "DeepSeek-V3"])
def test_init_trains_each_familys_own_head(tmp_path, monkeypatch, family):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": family == "Qwen3-Next"})
    base = families.save(tmp_path / "model", family, recurrent=family == "Qwen3.5").base
    base.config.max_position_embeddings = 64
    native, recipe = mtp.load_head(base), Recipe(adapting_rate=0.05, warmup_steps=1, microbatches=2)
    record = train_tiny(
        tmp_path / "head", base, init=str(tmp_path / "model"), recipe=recipe, epochs=3
    )
    assert record["adaptation"]["after"] > record["adaptation"]["before"] > 1.1
    trained = mtp.load_head(base, tmp_path / "head")
    for (name, old), new in zip(native.named_parameters(), trained.parameters(), strict=True):
        assert torch.equal(old.bfloat16().float(), new) == (old.ndim == 3), name
    assert_close(dict(trained.named_buffers()), dict(native.named_buffers()), atol=0, rtol=0)
    assert tokens_per_pass(base, tmp_path / "head") > 1.1
