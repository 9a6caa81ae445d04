"""What can't load is refused with the file, the tensor, the cause and the remedy."""

import re

import pytest
import torch
from safetensors.torch import save_file

import mtp
from mtp.checkpoint.reading import read_config, read_head
from tests import bases, families, tiny
from tests.checkpoint import variants
from tests.checkpoint.variants import BLOCK, DOWN, PROJECTION

MODULE = DOWN.removesuffix("weight")
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 2.0}
ONE = torch.ones(1)
FP8 = torch.zeros(64, 96).to(torch.float8_e4m3fn)


def refused(pattern):
    return pytest.raises(mtp.CheckpointError, match=pattern)


def spoiled(value):
    tensor = torch.zeros(64, 96)
    tensor[40, 7] = value
    return tensor


FAULTS = {
    "duplicate": ({DOWN.removeprefix("model."): spoiled(0)}, "down_proj.*duplicate of"),
    "stacked and split": (
        {BLOCK + "mlp.gate_up_proj.weight": torch.zeros(192, 64)},
        "gate_proj.*duplicate of a part",
    ),
    "two schemes": ({"model.layers.2.mtp_emb_norm.weight": ONE}, "two sets of names"),
    "unknown": ({BLOCK + "self_attn.q_norm.weight": ONE}, "q_norm.*no place"),
    "unmerged adapter": ({MODULE + "lora_A.default.weight": ONE}, "lora_A.*no place"),
    "unknown wrapper": ({"draft." + DOWN: ONE}, "draft.model.*no place"),
    "extra layer": ({"model.mtp_emb_norm.1.weight": ONE}, "emb_norm.1.*of 1 layer"),
    "nan": ({DOWN: spoiled(torch.nan)}, "down_proj.*NaN or infinity"),
    "infinity": ({DOWN: spoiled(-torch.inf)}, "down_proj.*NaN or infinity"),
    "real bias": ({MODULE + "bias": torch.ones(64)}, "down_proj.bias.*isn't zero"),
    "lone q bias": ({BLOCK + "self_attn.q_proj.bias": torch.ones(64)}, "q_proj.bias.*isn't zero"),
    "shape": ({PROJECTION: torch.zeros(64, 64)}, r"linear_proj.*\[64, 64\].*\[64, 128\]"),
    "transposed block": ({DOWN: torch.zeros(96, 64)}, r"down_proj.*\[96, 64\].*\[64, 96\]"),
    "fp8": ({DOWN: FP8}, "down_proj.*FP8"),
    "int8": ({DOWN: FP8.char(), MODULE + "weight_scale": ONE}, "down_proj.*quantised .I8"),
    "fp8 scales": ({DOWN: FP8, MODULE + "weight_scale_inv": ONE / 0}, "down_proj.*NaN"),
    "scales alone": ({MODULE + "weight_scale": ONE}, "weight_scale.*quantised"),
    "gptq": ({MODULE + "qweight": ONE.int(), MODULE + "scales": ONE}, "qweight.*GPTQ"),
    "bitsandbytes": ({DOWN + ".absmax": ONE}, "absmax.*bitsandbytes"),
    "draft vocabulary": ({"model.mtp_draft_vocab": torch.tensor([260])}, "draft_vocab.*0 to 259"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_tensor(clean, tmp_path, fault):
    extra, message = FAULTS[fault]
    variants.write(tmp_path, clean.config, clean.tensors | extra)
    for load in (read_head, lambda folder: mtp.load_head(clean.base, folder)):
        with refused(f"{re.escape(str(tmp_path))}.*{message}.*; "):
            load(tmp_path)


def test_a_value_that_overflows_the_bases_dtype(clean, tmp_path):
    variants.write(tmp_path, clean.config, clean.tensors | {DOWN: spoiled(1e6)})
    with refused("down_proj.*overflows torch.float16.*bfloat16"):
        mtp.load_head(tiny.load_base(clean.folder, dtype=torch.float16), tmp_path)


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


@pytest.mark.parametrize(
    ("files", "name"),
    [("own shard", "head.safetensors"), ("bin", "pytorch_model.bin"), ("single", "config.json")],
)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-40], "truncated|not valid JSON"),
        (lambda data: b"", "truncated|not valid JSON"),
        (lambda data: POINTER, "Git LFS pointer"),
    ],
    ids=["truncated", "empty", "pointer"],
)
def test_a_damaged_file(clean, tmp_path, files, name, damage, message):
    path = variants.write(tmp_path, clean.config, clean.tensors, files) / name
    path.write_bytes(damage(path.read_bytes()))
    with refused(f"{name} .*({message})"):
        read_config(tmp_path)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("gone.safetensors", "down_proj.*gone.safetensors, which is absent"),
        ("rest.safetensors", "down_proj.*is not in rest.safetensors"),
        ("../head.safetensors", "outside its folder"),
        ("..\\head.safetensors", "outside its folder"),
        ("{folder}/head.safetensors", "outside its folder"),
        (None, "no weight_map"),
    ],
)
def test_a_faulty_index(clean, tmp_path, file, message):
    variants.write(tmp_path, clean.config, clean.tensors, "own shard")
    places = {n: "head" if variants.is_head(n) else "rest" for n in clean.tensors}
    places = {name: f"{place}.safetensors" for name, place in places.items()}
    variants.write_index(tmp_path, places | {DOWN: file and file.format(folder=tmp_path)})
    with refused(message):
        read_config(tmp_path)


def test_two_side_files_with_the_same_tensor(clean, tmp_path):
    variants.write(tmp_path, clean.config, clean.tensors, "side file")
    save_file({DOWN: spoiled(0)}, tmp_path / "older.safetensors")
    with refused("down_proj.*both mtp.safetensors and older.safetensors"):
        read_config(tmp_path)


def test_no_pickled_code_runs(clean, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return type(tmp_path).mkdir, (tmp_path / "ran",)

    variants.write(tmp_path, clean.config, clean.tensors | {"extra": MakesAFolder()}, "bin")
    with refused(r"pytorch_model\.bin.*could run code"):
        read_head(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("is_folder", [True, False], ids=["head folder", "native"])
@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("intermediate_size", 10**12, "limit of 1048576"),
        ("num_nextn_predict_layers", 10**9, "limit of 64"),
        ("hidden_size", "64", "hidden_size"),
        ("rms_norm_eps", float("nan"), "rms_norm_eps"),
        ("rope_parameters", {"rope_type": "dynamic", "factor": 2.0}, "aren't supported"),
        ("rope_parameters", {"rope_type": "yarn", "rope_theta": 500.0}, "factor"),
        ("rope_parameters", LINEAR | {"factor": "2"}, "factor"),
        ("rope_parameters", LINEAR | {"factor": 0}, "factor"),
        ("rope_parameters", LINEAR | {"rope_type": "yarn", "beta_fast": [32]}, "beta_fast|list"),
        ("rope_parameters", LINEAR | {"partial_rotary_factor": 0.2}, "partial_rotary_factor"),
        ("rope_parameters", [1], "rope_parameters"),
    ],
)
def test_a_faulty_config(clean, tmp_path, is_folder, name, value, message):
    if is_folder:
        mtp.load_head(clean.base).save_pretrained(tmp_path)
    else:
        variants.write(tmp_path, clean.config, clean.tensors)
    tiny.edit_json(tmp_path / "config.json", **{name: value})
    with refused(rf"config\.json.*{message}"):
        read_config(tmp_path)


def test_another_activation(clean, tmp_path):
    with refused("hidden_act 'gelu'"):
        read_config(variants.write(tmp_path, clean.config | {"hidden_act": "gelu"}, clean.tensors))


QWEN = ["mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.layers.0.self_attn.q_norm", "mtp.norm"]


@pytest.mark.parametrize(
    ("family", "model_type", "modules"),
    [
        ("model type 'mellum'", "mellum", QWEN),
        ("Qwen4", "qwen4_moe", ["mtp.fc_embedding", "mtp.fc_hidden"]),
        (r"DeepSeek-V3\.2", "deepseek_v32", ["model.layers.61.enorm", "model.layers.61.eh_proj"]),
        ("GLM-5", "glm_moe_dsa", ["model.layers.78.hnorm", "model.layers.78.shared_head.norm"]),
        ("Nemotron", "nemotron_h", ["mtp.layers.0.eh_proj", "mtp.layers.1.final_layernorm"]),
        ("Gemma 4's assistant", "gemma4_assistant", ["pre_projection", "model.norm"]),
        ("EAGLE", "llama", ["fc", "embed_tokens", "layers.0.self_attn.q_proj"]),
        ("EAGLE", "llama", ["midlayer.hidden_norm", "norm", "lm_head"]),
    ],
)
def test_other_families_are_named(clean, tmp_path, family, model_type, modules):
    tensors = {f"{module}.weight": torch.ones(1) for module in modules}
    variants.write(tmp_path, {"model_type": model_type}, tensors)
    with refused(f"in the style of {family}, which"):
        mtp.load_head(clean.base, tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "llama"}, "'llama'.*upgrade fused-mtp"),
        ({"n_routed_experts": 10**9}, "n_routed_experts.*limit"),
        ({"n_routed_experts": "8"}, "n_routed_experts"),
        ({"n_routed_experts": 9}, r"experts\.8\.gate_proj.*missing"),
    ],
)
def test_a_faulty_block_config(tmp_path, change, message):
    head = mtp.load_head(families.save(tmp_path / "glm", "GLM-4.5").base)
    head.save_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "config.json", block_config=head.config.block_config | change)
    with refused(message):
        read_config(tmp_path)


def test_a_native_head_for_another_base(clean):
    with refused(r"has shape \[64\].*\[128\]"):
        mtp.load_head(
            bases.random_base(
                "llama", 0, hidden_size=128, num_attention_heads=4, num_key_value_heads=2
            ),
            clean.folder / "model.safetensors",  # The folder would draft as a smaller model.
        )
    with pytest.warns(UserWarning, match="weights differ"):
        mtp.load_head(tiny.guessable_model()[0], clean.folder)


def test_nothing_there(tmp_path):
    with refused("no model.safetensors"):
        read_config(tmp_path)
    with refused("does not exist"):
        read_config(tmp_path / "absent")
