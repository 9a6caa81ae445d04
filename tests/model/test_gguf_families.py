"""GGUFs with experts or gated delta layers, against the models that they were written from."""

import numpy as np
import pytest
import torch

import mtp
from mtp.checkpoint.gguf.header import read_header
from mtp_kernels.compact import stored
from tests import tiny
from tests.gguf_files import K_SIZES, NEWER_FAMILIES, tiny_model, write_gguf

IDS = tiny.random_ids(1, 12)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def load(path, dtype=None):
    return mtp.load(path, dtype=dtype, device="cpu")[0]


@torch.no_grad()
def logits(model):
    return model(IDS).logits[0].float()


def assert_same_logits(path, reference):
    torch.testing.assert_close(logits(load(path)), logits(reference), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("family", NEWER_FAMILIES)
@pytest.mark.parametrize("merged", [False, True])
def test_floats_give_the_checkpoints_logits(path, family, merged):
    # 16-bit matrices take the modules that quantised ones do.
    reference = write_gguf(path, tiny_model(family), "F16" if merged else "F32", merged=merged)
    assert_same_logits(path, reference)


@pytest.mark.parametrize("family", ["granitemoe", "qwen3_next", "qwen3_5_moe_text"])
def test_a_quantised_file_keeps_its_size_and_takes_the_fused_target(path, family):
    reference = write_gguf(path, tiny_model(family), "Q8_0")
    model = load(path)
    size = sum(tensor.nbytes for tensor in read_header(path)[1])
    assert sum(stored(p).nbytes for p in model.parameters()) < 1.03 * size
    handle = mtp.enable(model, head=None)
    out = model.generate(IDS, max_new_tokens=1, output_logits=True, return_dict_in_generate=True)
    assert handle.stats.target == "fused"
    expected = logits(reference)[-1]
    assert (out.logits[0][0] - expected).norm() < 0.05 * expected.norm()


def test_blocks_that_span_value_heads_keep_their_values(path):
    sizes = K_SIZES | {"linear_num_value_heads": 8, "linear_value_head_dim": 32}
    reference = write_gguf(path, tiny_model("qwen3_5_text", **sizes), ["Q4_K", "Q6_K"])
    own, expected = (model.model.layers[0].linear_attn for model in (load(path), reference))
    for name in ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "conv1d"):
        assert torch.equal(own.get_submodule(name).weight[:], expected.get_submodule(name).weight)
    torch.testing.assert_close(own.out_proj(torch.eye(256)).T, expected.out_proj.weight)


@pytest.mark.parametrize("family", ["ernie4_5_moe", "glm4_moe", "qwen3_next"])
def test_16_bits_keep_what_routes_and_decays_in_fp32(path, family):
    reference = write_gguf(path, tiny_model(family), "F32")
    model, expected = load(path, torch.bfloat16), reference.state_dict()
    for name, tensor in model.state_dict().items():
        if name.endswith(("correction_bias", "A_log", "dt_bias")):
            torch.testing.assert_close(tensor, expected[name])
    errors = (logits(model) - logits(reference)).norm(dim=1) / logits(reference).norm(dim=1)
    assert errors.median() < 0.05


def test_recurrent_layers_may_be_listed(path):
    model = tiny_model("qwen3_5_text", layer_types=["full_attention", "linear_attention"])
    listed = {"qwen35.attention.recurrent_layers": [False, True]}
    assert_same_logits(path, write_gguf(path, model, "F32", metadata=listed))


def test_qwen3_nexts_older_files_have_one_projection(path):
    model = tiny_model("qwen3_next")
    whole = model.model.layers[0].linear_attn.in_proj_qkvz.weight.detach().numpy()
    tensors = {"blk.0.attn_qkv.weight": None, "blk.0.attn_gate.weight": None}
    write_gguf(path, model, "F32", tensors=tensors | {"blk.0.ssm_in.weight": whole})
    assert_same_logits(path, model)


def test_saving_floats_is_refused_if_their_names_are_not_the_familys(path):
    write_gguf(path, tiny_model("mixtral"), "F32")
    with pytest.raises(ValueError, match="can't be saved"):
        load(path).save_pretrained(path.parent / "saved")


@pytest.mark.parametrize(
    ("family", "keys", "cause"),
    [
        ("mixtral", {"expert_used_count": 6}, "chooses 6 of 5 experts"),
        ("mixtral", {"expert_count": 4}, r"is \[5, 64\], .* \[4, 64\]"),
        ("qwen3_moe", {"expert_gating_func": 2}, "expert_gating_func is 2"),
        ("qwen3_moe", {"expert_weights_scale": 2.5}, "expert_weights_scale is 2.5"),
        ("qwen3_moe", {"expert_count": 0}, "0 experts"),
        ("glm4_moe", {"expert_group_count": 2}, "2 of 2 groups"),
        ("glm4_moe", {"rope.dimension_count": 7}, "7 of a head's 16"),
        ("granite", {"rope.scaling.finetuned": False}, "finetuned is False"),
        ("qwen3_5_text", {"ssm.group_count": 4}, "4 key heads and 6 value heads"),
    ],
)
def test_wrong_metadata(path, family, keys, cause):
    metadata = {f"{NEWER_FAMILIES[family][0]}.{key}": value for key, value in keys.items()}
    write_gguf(path, tiny_model(family), metadata=metadata)
    with pytest.raises(mtp.CheckpointError, match=cause):
        load(path)


def test_experts_that_cant_be_stacked_are_refused(path):
    write_gguf(path, tiny_model("mixtral"), tensors={"blk.0.ffn_up.0.weight": np.ones(4, "f")})
    with pytest.raises(mtp.CheckpointError, match=r"a tensor for each expert.*convert it again"):
        load(path)
    model = tiny_model("mixtral", intermediate_size=24)
    write_gguf(path, model, lambda name: "F16" if "down" in name else "Q8_0")
    with pytest.raises(mtp.CheckpointError, match="multiple of 16"):
        load(path)
