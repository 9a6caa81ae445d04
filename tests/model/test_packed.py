"""compressed-tensors checkpoints, against that package's own writing and reading."""

import copy
import json
import sys
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import mtp
from mtp.model.linear import is_quantized
from mtp_kernels.compact import HalfTensor
from mtp_kernels.quantized import QuantizedTensor
from tests import families, tiny
from tests.checkpoint import variants

compressors = pytest.importorskip("compressed_tensors.compressors")
quantization = pytest.importorskip("compressed_tensors.quantization")

TOKENS = tiny.random_ids(1, 9)


def scheme(bits, group=None, symmetric=True, targets=("Linear",), **more):
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    weights = {"num_bits": bits, "symmetric": symmetric, **strategy}
    return {"targets": list(targets), "weights": weights, **more}


def compress(model, folder, *schemes, ignore=("lm_head",), shard="1GB"):
    """Save `model` packed, and return the package's fp32 values of each packed matrix."""
    groups = {f"group_{number}": each for number, each in enumerate(schemes)}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=list(ignore))
    quantization.apply_quantization_config(model, config)
    layers = {p: m for p, m in model.named_modules() if hasattr(m, "weight_scale")}
    for layer in layers.values():
        low, high = layer.weight.unflatten(1, (layer.weight_scale.shape[1], -1)).aminmax(dim=2)
        found = quantization.utils.calculate_qparams(low, high, layer.quantization_scheme.weights)
        layer.weight_scale.data, layer.weight_zero_point.data = found
    compressor = compressors.ModelCompressor.from_pretrained_model(model, "pack-quantized")
    compressor.compress_model(model)
    model.save_pretrained(folder, max_shard_size=shard)
    compressor.update_config(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    values = {}
    for path, layer in layers.items():
        state = layer.state_dict() | {"weight_scale": layer.weight_scale.float()}
        read = compressors.PackedQuantizationCompressor.decompress(state, layer.quantization_scheme)
        values[f"{path}.weight"] = read["weight"]
    return values


def model_in(dtype, **settings):
    return tiny.guessable_model("qwen2", **{"intermediate_size": 384} | settings)[0].to(dtype)


MIXED = scheme(4, 32, targets=["re:.*mlp.*_proj"]), scheme(8, None, False, ["re:.*attn.*_proj"])


@pytest.mark.filterwarnings("error:.*through transformers")
@pytest.mark.parametrize(
    ("schemes", "dtype", "options"),
    [
        ([scheme(4, 64)], torch.bfloat16, {}),
        ([scheme(4, 32, symmetric=False)], torch.float16, {"ignore": []}),
        ([scheme(4, symmetric=False)], torch.bfloat16, {"ignore": []}),
        ([scheme(8)], torch.float32, {"ignore": ["re:.*layers.0.*"]}),
        ([scheme(8, 32, symmetric=False)], torch.float32, {}),
        (MIXED, torch.bfloat16, {"shard": "40KB"}),
    ],
)
def test_the_values_are_the_packages(tmp_path, monkeypatch, schemes, dtype, options):
    expected = model_in(dtype).float().state_dict()
    packed = compress(model_in(dtype), tmp_path, *schemes, **options)
    for name in [name for name in sys.modules if name.startswith("compressed_tensors")]:
        monkeypatch.setitem(sys.modules, name, None)
    model, _ = mtp.load(tmp_path, device="cpu")
    # Only an fp32 scale times a zero point has to be rounded.
    is_exact = dtype != torch.float32 or schemes[0]["weights"]["symmetric"]
    assert len(packed) >= 7
    for name, ours in model.named_parameters():
        assert isinstance(ours, QuantizedTensor) == (name in packed)
        if ours.ndim == 2 and name not in packed:
            assert isinstance(ours, HalfTensor) == (dtype != torch.float32)
        assert_close(ours[:], (expected | packed)[name], rtol=0, atol=0 if is_exact else 1e-7)
    reference = model_in(torch.float32)
    reference.load_state_dict(expected | packed)
    logits = reference(TOKENS).logits
    assert (model(TOKENS).logits - logits).norm() < 0.03 * logits.norm()  # int8 activations


@pytest.mark.parametrize(
    ("unsupported", "reason"),
    [
        (scheme(4, 16), "groups that aren't a multiple of 32"),
        (scheme(3, 32), "int3 weights"),
        (
            scheme(8, input_activations={"dynamic": True, "strategy": "token"}),
            "quantised activations",
        ),
    ],
)
def test_other_schemes_load_through_transformers(tmp_path, unsupported, reason):
    compress(model_in(torch.float32), tmp_path, unsupported)
    with pytest.warns(UserWarning, match=f"through transformers, which is slower.*{reason}"):
        model, _ = mtp.load(tmp_path, device="cpu")
    assert not is_quantized(model)
    assert torch.equal(model(TOKENS).logits, tiny.load_base(tmp_path)(TOKENS).logits)


def pack_experts(folder, *schemes):
    """Write a Mixtral as llm-compressor does, with a linear layer for each of an expert's three."""
    model = tiny.guessable_model("mixtral", num_local_experts=3)[0].bfloat16()
    reference = copy.deepcopy(model).float()
    for layer in model.model.layers:
        stacks, experts = layer.mlp.experts, torch.nn.ModuleList()
        for gate_up, down in zip(stacks.gate_up_proj.data, stacks.down_proj.data, strict=True):
            experts.append(torch.nn.Module())
            for name, matrix in zip(("w1", "w3", "w2"), (*gate_up.chunk(2), down), strict=True):
                experts[-1].add_module(name, linear := torch.nn.Linear(*matrix.T.shape, bias=False))
                linear.weight.data = matrix.clone()
        layer.mlp.experts = experts
    model.save_pretrained = partial(model.save_pretrained, save_original_format=False)
    values = compress(model, folder, *schemes)
    reference.load_state_dict(values, strict=False)
    for number, layer in enumerate(reference.model.layers):
        for expert in range(3):
            path = f"model.layers.{number}.mlp.experts.{expert}"
            gate, down, up = (values[f"{path}.w{n}.weight"] for n in (1, 2, 3))
            layer.mlp.experts.gate_up_proj.data[expert] = torch.cat([gate, up])
            layer.mlp.experts.down_proj.data[expert] = down
    return reference


@pytest.mark.filterwarnings("error:.*through transformers")
def test_packed_experts_keep_their_values_on_the_fused_target(tmp_path):
    reference = pack_experts(tmp_path, scheme(4, 32, symmetric=False))
    model, _ = mtp.load(tmp_path, device="cpu")
    for ours, theirs in zip(model.model.layers, reference.model.layers, strict=True):
        stacks = families.stacks_of(ours.mlp.experts)
        assert all(map(torch.equal, stacks, theirs.mlp.experts.parameters()))
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    out, expected = mtp.generate(model, None, TOKENS, **options), reference(TOKENS).logits[:, -1]
    assert out.stats.target == "fused"
    assert (out.logits[0] - expected).norm() < 0.03 * expected.norm()


def test_experts_in_unlike_schemes_are_left_to_transformers(tmp_path, monkeypatch):
    pack_experts(tmp_path, scheme(4, 32), scheme(8, 32, targets=["re:.*experts.1.*w[123]"]))
    monkeypatch.setattr("mtp.model.loading.load_pretrained", lambda *_: model_in(torch.float32))
    with pytest.warns(UserWarning, match="through transformers.*differ in their scheme"):
        mtp.load(tmp_path, device="cpu")


def test_faults_and_conflicts_are_named(tmp_path):
    compress(model_in(torch.bfloat16), tmp_path, scheme(4, 32))
    with pytest.raises(ValueError, match="already quantised; leave out --quantize"):
        mtp.load(tmp_path, "int4")
    tiny.edit_json(tmp_path / "config.json", intermediate_size=192)
    with pytest.raises(ValueError, match=r"mlp.*don't make the matrix"):
        mtp.load(tmp_path)


@pytest.mark.parametrize("loader", ["ours", "transformers"])
def test_a_packed_lm_head_drafts_with_a_head_in_its_own_file(tmp_path, loader):
    model = tiny.guessable_model(num_nextn_predict_layers=1)[0]
    values = compress(model, tmp_path, scheme(4, 32), ignore=[])
    files = {"base.safetensors": load_file(tmp_path / "model.safetensors")}
    files["model_mtp.safetensors"] = tiny.head_tensors()
    for file, tensors in files.items():
        variants.save_file(tensors, tmp_path / file)
    (tmp_path / "model.safetensors").unlink()
    places = {name: file for file, tensors in files.items() for name in tensors}
    index = {"metadata": {}, "weight_map": places}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    base = mtp.load(tmp_path, device="cpu")[0] if loader == "ours" else tiny.load_base(tmp_path)
    with pytest.warns(UserWarning, match="read as ERNIE's"):
        head = mtp.load_head(base)
    assert torch.equal(head.output[:], values["lm_head.weight"])
    out = mtp.generate(base, head, TOKENS, 2, lookup=False, max_new_tokens=6)
    assert sum(out.stats.drafted) > 0
    assert torch.equal(
        out.sequences, mtp.generate(base, None, TOKENS, 0, max_new_tokens=6).sequences
    )
