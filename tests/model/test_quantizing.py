"""`mtp.load` with `quantize=`, against rounding a model that transformers loaded."""

import copy
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, Cache

import mtp
from mtp.model.experts import QuantizedExperts
from mtp.model.linear import format_shares, is_quantized
from mtp_kernels.compact import HalfTensor
from mtp_kernels.quantize import quantize_blocks
from mtp_kernels.quantized import QuantizedTensor
from tests import families, tiny
from tests.checkpoint import mimo

TOKENS = tiny.random_ids(2, 9)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def save(folder, family="llama", dtype=torch.bfloat16, shard="1GB", **settings):
    torch.manual_seed(0)
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = AutoConfig.for_model(family, **tiny.SHAPE | tokens | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder, max_shard_size=shard)
    tiny.byte_tokenizer().save_pretrained(folder)
    return folder


def assert_experts_are(model, kind):
    assert {str(p.format) for n, p in model.named_parameters() if ".experts." in n} == {kind}


def assert_is_rounded(model, folder, **options):
    reference = tiny.load_base(folder, **options)
    for path, module in model.named_modules():
        if isinstance(module, QuantizedExperts):
            theirs = reference.get_submodule(path)
            for stack in theirs.parameters():
                rounded = quantize_blocks(stack.data.flatten(0, 1), module.down_proj.format)
                stack.data = rounded.dequantize().view_as(stack)
            assert all(map(torch.equal, families.stacks_of(module), theirs.parameters()))
    others = (
        [(n, p) for n, p in m.named_parameters() if ".experts." not in n]
        for m in (model, reference)
    )
    for (name, ours), (same_name, theirs) in zip(*others, strict=True):
        if isinstance(ours, QuantizedTensor):
            theirs.data = quantize_blocks(theirs.data, ours.format).dequantize()
        assert (name, ours.dtype) == (same_name, torch.float32)
        assert torch.equal(ours[:], theirs)
    expected = reference(TOKENS).logits
    assert (model(TOKENS).logits - expected).norm() < 0.03 * expected.norm()  # int8 activations


@pytest.mark.parametrize(
    ("scheme", "family", "settings"),
    [
        ("int8", "llama", {"tie_word_embeddings": True, "shard": "50KB"}),
        ("int4", "qwen2", {"dtype": torch.float32}),
        ("int4", "gemma2", {"head_dim": 16}),  # Its embeddings scale, and so are of its own class.
        ("int4", "gpt_neox", {}),
        ("int8", "phi3", {"dtype": torch.float16}),
    ],
)
def test_every_matrix_is_rounded(tmp_path, scheme, family, settings):
    model, _ = mtp.load(save(tmp_path, family, **settings), scheme, device="cpu")
    assert all(isinstance(p, QuantizedTensor) for p in model.parameters() if p.ndim == 2)
    assert set(format_shares(model)) == {"Q8_0", {"int8": "Q8_0", "int4": "Q4_0"}[scheme]}
    assert str(model.get_output_embeddings().weight.format) == "Q8_0"
    assert (model.training, model.name_or_path) == (False, str(tmp_path))
    assert model.generation_config.eos_token_id == 2
    assert_is_rounded(model, tmp_path)


@pytest.mark.parametrize("stored", ["no prefix", "a copy", "only lm_head", "different"])
def test_the_ways_to_store_a_tie(tmp_path, stored):
    tensors = load_file(save(tmp_path, tie_word_embeddings=True) / "model.safetensors")
    if stored == "no prefix":
        tensors = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    else:
        name = "model.embed_tokens.weight"
        tensors["lm_head.weight"] = tensors[name] * (2 if stored == "different" else 1)
        if stored == "only lm_head":
            del tensors[name]
    tiny.write_tensors(tmp_path, {name: tensor.clone() for name, tensor in tensors.items()})
    model, _ = mtp.load(tmp_path, "int8", device="cpu")
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (stored != "different")
    assert_is_rounded(model, tmp_path)


def test_odd_rows_stay_in_16_bits(tmp_path):
    with pytest.warns(UserWarning, match=r"1\d% of the weights .* such as .*down_proj"):
        model, _ = mtp.load(save(tmp_path, intermediate_size=100), "int4", device="cpu")
    assert isinstance(model.model.layers[0].mlp.down_proj.weight, HalfTensor)
    assert_is_rounded(model, tmp_path)


SPARSE = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
WITH_EXPERTS = {  # More than ten tell a number's order from its name's.
    "mixtral": {"num_local_experts": 11, "shard": "300KB"},
    "granitemoe": {"num_local_experts": 3},
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 32},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
}


@pytest.mark.parametrize("family", WITH_EXPERTS)
def test_experts_are_rounded_however_they_are_stored(tmp_path, family):
    model, _ = mtp.load(save(tmp_path, family, **WITH_EXPERTS[family]), "int4", device="cpu")
    assert_experts_are(model, "Q4_0")
    assert_is_rounded(model, tmp_path)
    stats = mtp.generate(model, None, TOKENS[:1], max_new_tokens=2).stats
    assert stats.target == ("general" if family == "olmoe" else "fused")


def test_stacked_experts_inside_an_image_text_model(tmp_path):
    sizes = SPARSE | {"shared_expert_intermediate_size": 32}
    saved = families.save(tmp_path / "text", "Qwen3.5-MoE", **sizes)
    whole = families.with_vision(saved, tmp_path).state_dict()
    tiny.write_tensors(tmp_path, {name: tensor.clone() for name, tensor in whole.items()})
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    model, _ = mtp.load(tmp_path, "int8", device="cpu")
    assert_experts_are(model, "Q8_0")
    assert_is_rounded(model, tmp_path)
    assert mtp.generate(model, None, TOKENS[:1], max_new_tokens=2).stats.target == "fused"


@pytest.mark.parametrize("settings", [{"intermediate_size": 48}, {"hidden_act": "gelu"}])
def test_unusual_experts_stay_floats(tmp_path, settings):
    save(tmp_path, "mixtral", num_local_experts=4, **settings)
    with pytest.warns(UserWarning, match="stay unquantised.*experts"):
        model, _ = mtp.load(tmp_path, "int8", device="cpu")
    assert_is_rounded(model, tmp_path)


@pytest.mark.parametrize("fault", ["missing", "shape", "number"])
def test_a_faulty_expert_is_named(tmp_path, fault):
    tensors = load_file(save(tmp_path, "mixtral", num_local_experts=4) / "model.safetensors")
    matrix = tensors.pop(name := "model.layers.1.block_sparse_moe.experts.2.w3.weight")
    tensors |= {"shape": {name: matrix.T}, "number": {name.replace(".2.", ".4."): matrix}}.get(
        fault, {}
    )
    tiny.write_tensors(tmp_path, {name: t.contiguous().clone() for name, t in tensors.items()})
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts should have one up_proj"):
        mtp.load(tmp_path, "int4")


@pytest.mark.filterwarnings("ignore:.*stay unquantised")
@pytest.mark.parametrize("family", ["its own code", "inside an image-text model"])
def test_a_checkpoints_own_head_is_found(tmp_path, family):
    if family == "its own code":
        mimo.save(tmp_path)
    else:
        families.with_vision(families.save(tmp_path / "text", "Qwen3.5"), tmp_path)
        tiny.byte_tokenizer().save_pretrained(tmp_path)
    model, _ = mtp.load(tmp_path, "int8", device="cpu", trust_remote_code=True)
    assert_is_rounded(model, tmp_path, trust_remote_code=True)
    head = mtp.load_head(model)
    if family != "its own code" and not hasattr(Cache, "get_recurrent_states_to_keep"):
        pytest.skip("this release of transformers can't roll Qwen3.5's state back, to draft")
    out = mtp.generate(model, head, TOKENS[:1], 2, lookup=False, max_new_tokens=6)
    assert sum(out.stats.drafted) > 0


def test_a_chosen_dtype_and_the_generation_config_are_kept(tmp_path):
    settings = {"num_beams": 3, "_from_model_config": False}
    tiny.edit_json(save(tmp_path, dtype=torch.float32) / "generation_config.json", **settings)
    for scheme in (None, "int8"):
        model, _ = mtp.load(tmp_path, scheme, dtype="bfloat16", device="cpu")
        assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
        assert (model.generation_config.num_beams, is_quantized(model)) == (3, bool(scheme))
    (tmp_path / "generation_config.json").unlink()
    assert mtp.load(tmp_path, "int8")[0].generation_config.eos_token_id == 2


def test_saving_is_refused_before_anything_is_written(tmp_path):
    model, _ = mtp.load(save(tmp_path / "model"), "int8")
    for each in (model, copy.deepcopy(model)):
        with pytest.raises(ValueError, match="can't be saved"):
            each.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("fault", "message"),
    [("missing", "lacks 1 of"), ("shape", "other shapes"), ("NaN", "up_proj.*NaN")],
)
def test_a_faulty_tensor_is_named(tmp_path, fault, message):
    tensors, name = load_file(save(tmp_path) / "model.safetensors"), "model.layers.1.mlp.up_proj"
    matrix = tensors.pop(f"{name}.weight")
    if fault != "missing":
        tensors[f"{name}.weight"] = matrix[:32] if fault == "shape" else matrix * torch.nan
    tiny.write_tensors(tmp_path, {name: tensor.clone() for name, tensor in tensors.items()})
    with pytest.raises(ValueError, match=message):
        mtp.load(tmp_path, "int4")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "'int8', 'int4' or None"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"device": "cpu", "device_map": "auto"}, "give one of them"),
        ({"quantize": "int4", "device_map": "auto"}, "onto one device"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        mtp.load(save(tmp_path), **options)


_PEAK = """
import sys, mtp
mtp.load(sys.argv[1], "int4", device="cpu")
print(open("/proc/self/status").read())
mtp.load(sys.argv[2], "int4", device="cpu")
print(open("/proc/self/status").read())
"""


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="needs Linux's /proc")
def test_the_floats_are_never_all_in_memory(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 16}
    small, large = save(tmp_path / "small"), save(tmp_path / "large", dtype=torch.float32, **sizes)
    printed = subprocess.check_output([sys.executable, "-c", _PEAK, small, large], text=True)
    before, after = (1024 * int(size) for size in re.findall(r"VmHWM:\s*(\d+)", printed))
    assert after - before < (large / "model.safetensors").stat().st_size / 2
