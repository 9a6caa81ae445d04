"""Bases of many families, through the whole run."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

import mtp
from mtp.train.recipe import Recipe
from tests import families, tiny
from tests.train.runs import short_model, stored_texts, tokens_per_pass, train_tiny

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
    train_tiny(tmp_path, base, tiny.byte_tokenizer(chat=family != "gpt2"), tokens=4000, epochs=1)
    head, text = mtp.load_head(base, tmp_path), stored_texts(tmp_path)[0]
    assert_close(head.logits(text.hidden), base(text.tokens[None]).logits[0], atol=0.01, rtol=0.01)
    assert head.config.embedding_scale == {"gemma": 8, "granite": 3}.get(family, 1)
    assert tokens_per_pass(base, tmp_path) > 1.2


@pytest.mark.parametrize("model_type", ["gemma3n_text", "gemma4_text"])
def test_layers_that_differ_in_shape(tmp_path, model_type):
    kinds = ["sliding_attention", "full_attention"]
    sizes = {"vocab_size_per_layer_input": tiny.VOCAB, "hidden_size_per_layer_input": 8}
    base = short_model(model_type, layer_types=kinds, num_kv_shared_layers=0, **sizes)
    train_tiny(tmp_path, base, epochs=1)
    prompt = tiny.random_ids(1, 5)
    head, text = mtp.load_head(base, tmp_path), stored_texts(tmp_path)[0]
    assert_close(head.logits(text.hidden), base(text.tokens[None]).logits[0], atol=0.01, rtol=0.01)
    out = mtp.generate(base, head, prompt, 3, False, max_new_tokens=20)
    assert torch.equal(out.sequences, base.generate(prompt, max_new_tokens=20))


def test_a_bias_in_the_output_layer_is_left_out_of_the_drafts(tmp_path):
    base = short_model("phi")
    base.lm_head.bias.data.normal_(std=0.05)
    with pytest.warns(UserWarning, match="has a bias"):
        train_tiny(tmp_path, base, tokens=4000, epochs=1)
    prompt = tiny.random_ids(1, 5)
    out = mtp.generate(base, mtp.load_head(base, tmp_path), prompt, 3, False, max_new_tokens=40)
    assert torch.equal(out.sequences, base.generate(prompt, max_new_tokens=40))
    assert out.stats.tokens_per_pass > 1.2


def test_a_base_that_cannot_roll_back_is_refused_before_anything_is_written(tmp_path):
    kinds = ["conv", "full_attention"]
    config = AutoConfig.for_model("lfm2", **tiny.SHAPE, layer_types=kinds)
    with pytest.raises(ValueError, match="rolled back"):
        train_tiny(tmp_path / "head", AutoModelForCausalLM.from_config(config))
    assert not (tmp_path / "head").exists()


@pytest.mark.parametrize("family", ["Qwen3.5", "Qwen3-Next", "DeepSeek-V3"])
def test_init_trains_each_familys_own_head(tmp_path, family):
    base = families.save(tmp_path / "model", family).base
    base.config.max_position_embeddings = 64
    native, recipe = mtp.load_head(base), Recipe(adapting_rate=0.05, warmup_steps=1)
    record = train_tiny(
        tmp_path / "head", base, init=str(tmp_path / "model"), recipe=recipe, epochs=8
    )
    assert record["adaptation"]["after"] > record["adaptation"]["before"] > 1.1
    trained = mtp.load_head(base, tmp_path / "head")
    for (name, old), new in zip(native.named_parameters(), trained.parameters(), strict=True):
        assert torch.equal(old.bfloat16().float(), new) == (old.ndim == 3), name
    assert_close(dict(trained.named_buffers()), dict(native.named_buffers()), atol=0, rtol=0)
    assert tokens_per_pass(base, tmp_path / "head") > 1.1
