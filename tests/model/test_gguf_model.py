"""Models from GGUF files, against the same weights as dequantised by the gguf package."""

import numpy as np
import pytest
import torch
from torch import nn

from mtp.checkpoint.gguf import tensors
from mtp.model.gguf import find_gguf, load_gguf
from mtp.model.linear import QuantizedLinear
from mtp_kernels.compact import CompactTensor, HalfTensor, stored
from mtp_kernels.formats import FORMATS
from tests import tiny
from tests.gguf_files import EXACT_TYPES, FAMILIES, K_SIZES, tiny_model, write_gguf

LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def load(path, dtype=torch.float32):
    return load_gguf(find_gguf(path), dtype, "cpu")[0]


def assert_same_bits(model, reference):
    own, expected = dict(model.named_parameters()), dict(reference.named_parameters())
    assert own.keys() == expected.keys()
    for name, parameter in own.items():
        assert torch.equal(parameter[:].view(torch.int32), expected[name].view(torch.int32)), name


def logits(model):
    with torch.no_grad():
        return model(tiny.random_ids(2, 24)).logits


@pytest.mark.parametrize("kind", EXACT_TYPES)
def test_a_type_keeps_its_values_and_its_size(path, kind, monkeypatch):
    # Pieces of 48 rows end within heads of 64, whose rows are permuted.
    monkeypatch.setattr(tensors, "_PIECE_WEIGHTS", 48 * 256)
    sizes = K_SIZES | {"intermediate_size": 512, "num_hidden_layers": 1}
    reference = write_gguf(path, tiny_model(**sizes), kind)
    model = load(path)
    assert_same_bits(model, reference)
    assert {p.format for p in model.parameters() if p.ndim == 2} == {FORMATS[kind]}
    assert sum(stored(p).nbytes for p in model.parameters()) < 1.03 * path.stat().st_size


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mix_of_types_generates(path, family):
    types = [*EXACT_TYPES, "F16", "BF16", "F32"]
    reference = write_gguf(path, tiny_model(family, **K_SIZES), types)
    model, tokenizer = load_gguf(find_gguf(str(path)), torch.float32, "cpu")
    assert type(model) is type(reference)
    assert_same_bits(model, reference)
    assert not any(module.training for module in model.modules())
    assert not any(tensor.is_meta for tensor in model.buffers())
    assert model.name_or_path == model.config.name_or_path == tokenizer.name_or_path == str(path)
    assert type(model.get_input_embeddings()) is nn.Embedding
    for module in model.modules():
        if isinstance(module, nn.Linear):
            assert isinstance(module, QuantizedLinear) == isinstance(module.weight, CompactTensor)
    # Activations may be rounded to 8 bits.
    assert (logits(model) - logits(reference)).norm() < 0.1 * logits(reference).norm()
    inputs = tokenizer("Hi", return_tensors="pt")
    assert model.generate(**inputs, min_new_tokens=2, max_new_tokens=2).shape == (1, 4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {"head_dim": 24, "rms_norm_eps": 0.01}) for family in FAMILIES),
        ("llama", {"attention_bias": True}),
        ("llama", {"mlp_bias": True, "tie_word_embeddings": True}),
        ("qwen3", {"attention_bias": True}),
        ("ernie4_5", {"use_bias": True, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 5}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", WINDOW),
        ("qwen3", WINDOW),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}}),
        ("qwen2", {"rope_parameters": YARN}),
        ("qwen3", {"rope_parameters": YARN | {"attention_factor": 1.5, "beta_fast": 4.0}}),
        ("qwen3", {"rope_parameters": YARN | {"truncate": False, "beta_slow": 4.0}}),
        ("llama", {"rope_parameters": YARN | LLAMA3}),
    ],
)
def test_settings_give_the_checkpoints_logits(path, family, settings):
    reference = write_gguf(path, tiny_model(family, **settings), "F32")
    torch.testing.assert_close(logits(load(path)), logits(reference), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("head_dim", "factor"), [(128, 8.0), (64, 32.0), (128, 32.0)])
def test_llama_3s_scaling_is_recovered(path, head_dim, factor):
    rope = LLAMA3 | {"factor": factor, "original_max_position_embeddings": 8192, "rope_theta": 5e5}
    write_gguf(
        path, tiny_model(head_dim=head_dim, max_position_embeddings=131072, rope_parameters=rope)
    )
    assert load(path).config.rope_parameters == rope


@pytest.mark.parametrize("high", [1.1, 2.0, 3.3, 50.0])
@pytest.mark.parametrize("original", [16, 100, 1000])
def test_any_such_scaling_gives_its_frequencies(path, high, original):
    rope = {"factor": 6.0, "high_freq_factor": high, "original_max_position_embeddings": original}
    reference = write_gguf(path, tiny_model(rope_parameters=LLAMA3 | rope))
    found, expected = (model.model.rotary_emb.inv_freq for model in (load(path), reference))
    torch.testing.assert_close(found, expected, rtol=2e-5, atol=0)


@pytest.mark.parametrize("kind", ["Q4_0", "F16", "F32"])
def test_tied_weights_are_one_parameter(path, kind):
    write_gguf(path, tiny_model(tie_word_embeddings=True), kind)
    model = load(path)
    assert model.config.tie_word_embeddings
    assert model.lm_head.weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_floats_take_the_dtype_but_never_widen_in_fp32(path, dtype):
    reference = write_gguf(path, types=["F16", "BF16", "F32", "Q8_0"])
    model = load(path, dtype)
    assert {p.dtype for p in model.parameters()} == {dtype} == {model.config.dtype}
    assert model.model.rotary_emb.inv_freq.dtype == torch.float32
    halves = [p.contents.dtype for p in model.parameters() if isinstance(p, HalfTensor)]
    assert halves == ([torch.float16, torch.bfloat16] * 4 if dtype == torch.float32 else [])
    for name, parameter in model.named_parameters():
        assert torch.equal(parameter[:], reference.get_parameter(name).to(dtype))
    assert logits(model).dtype == dtype


def test_other_types_become_8_bits_with_one_warning(path):
    reference = write_gguf(path, tiny_model(**K_SIZES), ["IQ4_NL", "IQ4_XS", "MXFP4", "Q4_K"])
    with pytest.warns(UserWarning, match="IQ4_NL, IQ4_XS, MXFP4, so 12 .* Q8_0") as caught:
        model = load(path)
    assert len(caught) == 1
    size = sum(stored(p).nbytes for p in model.parameters())
    assert f"take {size / 1e6:.1f} MB instead of 0.5 MB" in str(caught[0].message)
    for name, parameter in model.named_parameters():
        expected = reference.get_parameter(name)
        assert (parameter[:] - expected).abs().max() <= expected.abs().max() / 127


def test_mtp_blocks_are_not_the_bases(path):
    extra = {
        "blk.2.nextn.enorm.weight": np.ones(64, "f"),
        "blk.2.attn_norm.weight": np.ones(64, "f"),
    }
    counts = {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    reference = write_gguf(path, metadata=counts, tensors=extra)
    assert_same_bits(load(path), reference)


def test_a_split_model_loads_from_any_part(path):
    reference = write_gguf(path, parts=3)
    for source in (path.parent, *path.parent.iterdir()):
        assert_same_bits(load(source), reference)


def test_loading_draws_no_random_numbers(path):
    write_gguf(path)
    before = torch.get_rng_state()
    load(path)
    assert torch.equal(torch.get_rng_state(), before)
