"""Bases that are quantised, wrapped by PEFT or spread by `device_map`."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

import mtp
from mtp.checkpoint import shipped
from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.report import inspect_checkpoint
from mtp.train.start import new_head
from tests import tiny
from tests.checkpoint import variants

PROMPT = tiny.random_ids(1, 6)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with a model whose drafts are often right, and its head."""
    folder = tmp_path_factory.mktemp("guessable")
    base, head = tiny.guessable_model(**tiny.QUANTISABLE)
    base.save_pretrained(folder / "base")
    head.save_pretrained(folder / "head")
    return folder


def assert_works(base, saved, expected=None):
    head = mtp.load_head(base, saved / "head")
    if expected is None:
        expected = variants.logits(mtp.load_head(tiny.load_base(saved / "base"), saved / "head"))
    variants.assert_same_logits(head, expected)
    out = mtp.generate(base, head, PROMPT, 2, lookup=False, max_new_tokens=16)
    assert torch.equal(out.sequences, base.generate(input_ids=PROMPT, max_new_tokens=16))
    assert out.stats.tokens_per_pass > 1.2
    return head


def quantised(folder, bits, **options):
    pytest.importorskip("bitsandbytes")
    # Outlier columns are chosen for a whole pass, which would make drafts affect the logits.
    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, llm_int8_threshold=0.0, **options)
    return tiny.load_base(folder, quantization_config=config, device_map="cpu")


def with_lora(base, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | options
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=1, **options)
    return peft.get_peft_model(base, config).eval()


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_base(saved, clean, bits):
    base = quantised(saved / "base", bits)
    assert not base.model.layers[0].mlp.up_proj.weight.is_floating_point()
    assert assert_works(base, saved).output.data_ptr() == base.lm_head.weight.data_ptr()
    variants.assert_same_logits(mtp.load_head(quantised(clean.folder, bits)), clean.logits)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_output_layer_is_refused(saved, bits):
    base = quantised(saved / "base", bits, llm_int8_skip_modules=["q_proj"])
    with pytest.raises(mtp.CheckpointError, match=r"is quantised.*llm_int8_skip_modules"):
        mtp.load_head(base, saved / "head")


def test_a_peft_base(saved, clean):
    assert_works(with_lora(tiny.load_base(saved / "base")), saved)
    assert_works(with_lora(quantised(saved / "base", 4)), saved)
    variants.assert_same_logits(
        mtp.load_head(with_lora(tiny.load_base(clean.folder))), clean.logits
    )


def test_peft_with_its_own_output_layer(saved):
    base = with_lora(tiny.load_base(saved / "base"), modules_to_save=["lm_head", "embed_tokens"])
    base.get_output_embeddings().modules_to_save["default"].weight.data *= 2
    plain = mtp.load_head(tiny.load_base(saved / "base"), saved / "head")
    assert_works(base, saved, 2 * variants.logits(plain))


def test_an_adapter_on_the_output_layer_is_noted(saved):
    base = with_lora(tiny.load_base(saved / "base"), target_modules=["lm_head"])
    with pytest.warns(UserWarning, match="merge_and_unload"):
        assert_works(base, saved)


def test_a_learned_prompt_is_decoded_plainly(saved):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    base = peft.get_peft_model(tiny.load_base(saved / "base"), config)
    with pytest.warns(UserWarning, match="PEFT adapter"):
        out = mtp.generate(base, mtp.load_head(base, saved / "head"), PROMPT, max_new_tokens=4)
    assert torch.equal(out.sequences, base.generate(input_ids=PROMPT, max_new_tokens=4))


@pytest.mark.parametrize("offloaded", ["model.layers.1", "model.embed_tokens", "lm_head", "all"])
def test_a_device_map(saved, tmp_path, offloaded):
    pytest.importorskip("accelerate")
    parts = ["embed_tokens", "layers.0", "layers.1", "norm", "rotary_emb"]
    names = [*(f"model.{part}" for part in parts), "lm_head"]
    places = {name: "disk" if offloaded in (name, "all") else "cpu" for name in names}
    places["model.rotary_emb"] = "cpu"
    base = tiny.load_base(saved / "base", device_map=places, offload_folder=tmp_path)
    assert any(parameter.is_meta for parameter in base.parameters())
    assert_works(base, saved)


def test_a_tied_base_that_is_offloaded(clean, tmp_path):
    accelerate = pytest.importorskip("accelerate")
    base = accelerate.cpu_offload(tiny.load_base(clean.folder), execution_device="cpu")
    head = mtp.load_head(base)
    variants.assert_same_logits(head, clean.logits)
    assert head.embeddings.data_ptr() == head.output.data_ptr()
    out = mtp.generate(base, head, PROMPT, 2, max_new_tokens=6)
    assert torch.equal(out.sequences, clean.base.generate(PROMPT, max_new_tokens=6))


def test_a_shipped_head_is_found_by_name_folder_or_weights(saved, tmp_path, monkeypatch, clean):
    base, head = tiny.guessable_model(**tiny.QUANTISABLE)
    head.save_pretrained(tmp_path / "ours")
    tiny.edit_json(tmp_path / "ours/config.json", base_model="Owner/Tiny")
    monkeypatch.setattr(shipped, "SHIPPED_HEADS", tmp_path)
    assert shipped.head_for_name("owner/tiny") == tmp_path / "ours"
    assert shipped.head_for_checkpoint(Checkpoint(saved / "base")) == tmp_path / "ours"
    assert shipped.head_for_name("owner/other") is None
    assert shipped.head_for_checkpoint(Checkpoint(clean.folder)) is None
    assert inspect_checkpoint(str(saved / "base")).config["base_model"] == "Owner/Tiny"
    base.name_or_path = "./a name that leads nowhere"
    variants.assert_same_logits(mtp.load_head(base), variants.logits(head))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("model_type", "settings", "stored"),
    [
        ("opt", {"ffn_dim": 96}, variants.PREFIXES["no prefix"]),
        ("gemma", {"head_dim": 16}, variants.CONTENTS["lm_head as a copy"]),
        ("llama", {}, variants.CONTENTS["only lm_head"]),
    ],
)
def test_tied_bases_of_other_families(tmp_path, monkeypatch, model_type, settings, stored):
    config = AutoConfig.for_model(model_type, **tiny.SHAPE, **settings, tie_word_embeddings=True)
    original, folder = AutoModelForCausalLM.from_config(config), tmp_path / "base"
    head = new_head(original)
    head.save_pretrained(tmp_path / "shipped/ours")
    original.save_pretrained(folder)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    tiny.write_tensors(folder, stored(tensors))
    monkeypatch.setattr(shipped, "SHIPPED_HEADS", tmp_path / "shipped")
    assert shipped.head_for_checkpoint(Checkpoint(folder)) == tmp_path / "shipped/ours"
    loaded = mtp.load_head(tiny.load_base(folder))
    assert loaded.embeddings.data_ptr() == loaded.output.data_ptr()
    variants.assert_same_logits(loaded, variants.logits(head))
