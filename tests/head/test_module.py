import copy
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, modeling_layers

import mtp
from mtp.checkpoint.settings import block_fields
from mtp.train.start import new_head
from tests import reference, tiny

IDS, HIDDEN = tiny.random_ids(2, 11), tiny.random_hidden(2, 11)
ORIGINAL = {"original_max_position_embeddings": 256, "factor": 4.0}


@pytest.mark.skipif(
    not hasattr(getattr(modeling_layers, "MtpModel", None), "forward_layer"),
    reason="this transformers has no ERNIE head to compare with",
)
@pytest.mark.parametrize(
    "rope",
    [
        None,
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", **ORIGINAL},
        {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
    ],
    ids=["default", "linear", "yarn", "llama3"],
)
def test_matches_transformers(tmp_path, rope):
    tiny.save_ernie(tmp_path, rope=rope, tied=False)
    base = tiny.load_base(tmp_path)
    oracle = modeling_layers.MtpModel.from_pretrained(base)
    with torch.no_grad():
        expected = oracle.forward_layer(0, HIDDEN, torch.arange(11)[None], None, input_ids=IDS)
    head = mtp.load_head(base)
    assert_close(head(IDS, HIDDEN), expected, atol=1e-5, rtol=0)
    assert_close(head.logits(expected), base.lm_head(expected))


@pytest.mark.parametrize("convention", ["ernie", "vllm-legacy"])
@pytest.mark.parametrize(("layer", "stored"), [(0, 0), (1, 1), (5, 1)])
def test_matches_the_reference(tmp_path, convention, layer, stored):
    _, head, tensors = tiny.ernie_with_head(tmp_path, layers=2, convention=convention)
    expected = reference.layer_output(tensors, IDS[1], HIDDEN[1], stored, convention != "ernie")
    assert_close(head(IDS, HIDDEN, layer=layer)[1], expected.float(), atol=1e-5, rtol=1e-5)


def test_takes_embeddings_in_place_of_ids(tmp_path):
    base, head, _ = tiny.ernie_with_head(tmp_path)
    embeds = base.get_input_embeddings()(IDS)
    assert_close(head(None, HIDDEN, inputs_embeds=embeds), head(IDS, HIDDEN))


@pytest.mark.parametrize("convention", ["ernie", "vllm-legacy"])
def test_padding_changes_nothing(tmp_path, convention):
    _, head, _ = tiny.ernie_with_head(tmp_path, convention=convention)
    mask = torch.ones_like(IDS)
    mask[0, :4] = 0
    padded = head(IDS, HIDDEN, attention_mask=mask)
    assert_close(padded[0, 4:], head(IDS[:1, 4:], HIDDEN[:1, 4:])[0])
    assert padded.isfinite().all()


def test_only_the_distances_between_positions_matter(tmp_path):
    _, head, _ = tiny.ernie_with_head(tmp_path)
    positions = torch.arange(11).expand(2, -1)
    assert_close(head(IDS, HIDDEN, positions=positions + 7), head(IDS, HIDDEN))
    assert not torch.allclose(head(IDS, HIDDEN, positions=positions * 2), head(IDS, HIDDEN))


def test_is_built_from_a_config_and_three_tensors(tmp_path):
    _, loaded, tensors = tiny.ernie_with_head(tmp_path)
    embeddings = tensors["model.embed_tokens.weight"]
    head = mtp.Head(loaded.config, embeddings, embeddings, tensors["model.norm.weight"])
    head.layers.load_state_dict(loaded.layers.state_dict())
    assert head.output.data_ptr() == embeddings.data_ptr()
    assert_close(head(IDS, HIDDEN), loaded(IDS, HIDDEN))
    with pytest.raises(ValueError, match=r"output must be .* \[260, 64\]"):
        mtp.Head(loaded.config, embeddings, embeddings.T)


def test_scales_embeddings_and_logits_as_the_base_does():
    base, _ = tiny.guessable_model("gemma2", "eager", final_logit_softcapping=0.5)
    head = new_head(base)
    assert_close(head.embed(IDS), base.get_input_embeddings()(IDS))
    assert_close(head.logits(base.model(IDS).last_hidden_state), base(IDS).logits)


def test_takes_a_multiplier_of_the_logits_under_falcons_name():
    config = AutoConfig.for_model("falcon_h1", lm_head_multiplier=0.25)
    assert block_fields(config, 8, 8)["logit_scale"] == 0.25


def test_can_be_copied_after_use():
    base, head = tiny.guessable_model()
    mtp.generate(base, head, IDS[:1], max_new_tokens=4)
    assert_close(copy.deepcopy(head)(IDS, HIDDEN), head(IDS, HIDDEN))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None, HIDDEN), "one of next_token_ids and inputs_embeds"),
        ((IDS[:, 1:], HIDDEN), r"next_token_ids must be \[2, 11\]"),
        ((IDS, HIDDEN[..., 1:]), r"base_hidden must be \[batch, seq, 64\]"),
        ((IDS, HIDDEN.half()), "load the head after moving or casting the model"),
    ],
)
def test_names_a_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        tiny.guessable_model()[1](*arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 0}, "hidden_size must be a positive integer"),
        ({"num_key_value_heads": 3}, "must be a multiple"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4}}, "aren't supported"),
    ],
)
def test_names_a_bad_config(change, message):
    with pytest.raises(ValueError, match=message):
        replace(tiny.guessable_model()[1].config, **change)
