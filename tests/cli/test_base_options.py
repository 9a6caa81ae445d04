import argparse
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from mtp.cli.main import main
from mtp.cli.models import prepare
from mtp.cli.options import add_base_options, base_option_words
from mtp.generation.models import load_base
from tests import tiny
from tests.checkpoint import variants


def parse(*words):
    parser = argparse.ArgumentParser()
    add_base_options(parser)
    return parser.parse_args([str(word) for word in words])


def load(*words):
    return load_base(prepare(parse(*words)))


@pytest.fixture
def ernie(tmp_path):
    tiny.save_ernie(tmp_path / "ernie", sizes=tiny.QUANTISABLE_ERNIE)
    tiny.byte_tokenizer().save_pretrained(tmp_path / "ernie")
    return tmp_path / "ernie"


def test_the_options_can_be_repeated_in_a_command():
    words = ["--revision", "v2", "--dtype", "float16", "--load-in-4bit", "--trust-remote-code"]
    assert base_option_words(parse("model", *words)) == words


def test_four_bits(ernie):
    pytest.importorskip("bitsandbytes")
    with pytest.warns(UserWarning, match="leaves this model's experts"):
        base, _ = load(ernie, "--load-in-4bit")
    assert base.model.layers[0].self_attn.q_proj.weight.dtype == torch.uint8
    assert main(["generate", str(ernie), "Hi", "--max-new-tokens", "4", "--load-in-4bit"]) == 0


@pytest.mark.parametrize("way", ["--load-in-4bit", "--quantize int4"])
def test_four_bits_of_odd_sizes(tmp_path, monkeypatch, way):
    pytest.importorskip("bitsandbytes")
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    base, _ = tiny.guessable_model()
    base.config.update({"hidden_size": 72, "head_dim": 18, "intermediate_size": 128})
    type(base)(base.config).save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    words = ["Hi", "--max-new-tokens", "4", "--device", "cpu", *way.split()]
    assert main(["generate", str(tmp_path), *words]) == 0


def test_an_adapter_folder(ernie, tmp_path, capsys):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(tiny.load_base(ernie), config).eval()
    adapter = tmp_path / "adapter"
    tuned.save_pretrained(adapter)
    base, _ = load(adapter)
    torch.testing.assert_close(base(variants.TOKENS).logits, tuned(variants.TOKENS).logits)
    command = ["generate", str(adapter), "Hi", "--max-new-tokens", "4"]
    assert main([*command, "--compare"]) == 0
    assert main([*command, "--load-in-4bit"]) == 0
    assert main(["inspect", str(adapter)]) == 0
    assert f"Found in: {ernie}\n" in capsys.readouterr().out


def test_a_base_is_never_left_random(ernie):
    tensors = tiny.save_ernie(ernie)
    del tensors["model.layers.1.self_attn.q_proj.weight"]
    tiny.write_tensors(ernie, tensors)
    with pytest.raises(ValueError, match=r"lacks 1 of the model's tensors.*q_proj"):
        load(ernie)


def test_a_head_or_a_file_is_no_base(ernie, tmp_path):
    assert main(["extract", str(ernie), "--out", str(tmp_path / "head")]) == 0
    with pytest.raises(ValueError, match=f"is a head; .*drafts for: {ernie}"):
        load(tmp_path / "head")
    with pytest.raises(ValueError, match="give the model's folder"):
        load(ernie / "model.safetensors")


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (320, {}),
        (256, {}),
        (320, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (320, {"target_modules": ["embed_tokens"]}),
    ],
    ids=["padded", "trimmed", "saved whole", "adapted"],
)
def test_an_adapter_with_a_resized_vocabulary(ernie, tmp_path, size, settings):
    peft = pytest.importorskip("peft")
    base = tiny.load_base(ernie)
    base.resize_token_embeddings(size, mean_resizing=False)
    settings = {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False} | settings
    tuned = peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()
    tuned.save_pretrained(tmp_path / "adapter")
    base, _ = load(tmp_path / "adapter")
    tokens = variants.TOKENS % 256
    torch.testing.assert_close(base(tokens).logits, tuned(tokens).logits)
    assert main(["generate", str(tmp_path / "adapter"), "Hi", "--max-new-tokens", "4"]) == 0


def test_an_adapter_is_never_left_unapplied(ernie, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"])
    peft.get_peft_model(tiny.load_base(ernie), config).save_pretrained(tmp_path / "adapter")
    file = tmp_path / "adapter/adapter_model.safetensors"
    tensors = load_file(file)
    compiled = {n.replace("model.layers", "_orig_mod.model.layers"): t for n, t in tensors.items()}
    save_file({name: tensor.clone() for name, tensor in compiled.items()}, file)
    with pytest.raises(ValueError, match="lacks 4 of the adapter's tensors"):
        load(file.parent)


def test_the_faults_of_a_saved_model_are_explained(ernie):
    (ernie / "tokenizer.json").write_text("{}")
    with pytest.raises(ValueError, match="as a tokenizer"):
        load(ernie)
    for file in ernie.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ValueError, match="copy the model's tokenizer files"):
        load(ernie)
    tiny.edit_json(ernie / "config.json", vocab_size=256)
    with pytest.raises(ValueError, match="correct vocab_size"):
        load(ernie)


@pytest.mark.parametrize("way", ["auto", "inline", "file"])
def test_a_device_map(ernie, way, tmp_path, capsys):
    pytest.importorskip("accelerate")
    places = {"model.embed_tokens": "disk", "lm_head": "disk", "model.layers.0": "cpu"}
    places |= {"model.layers.1": "disk", "model.norm": "cpu", "model.rotary_emb": "cpu"}
    (tmp_path / "map.json").write_text(json.dumps(places), "utf-8-sig")
    given = {"auto": "auto", "inline": json.dumps(places), "file": str(tmp_path / "map.json")}[way]
    base, _ = load(ernie, "--device-map", given)
    assert base.model.layers[1].self_attn.q_proj.weight.is_meta == (way != "auto")
    command = ["generate", str(ernie), "Hi", "--max-new-tokens", "8", "--num-draft-tokens", "2"]
    outputs = []
    for more in ([], ["--device-map", given]):
        assert main([*command, "--json", *more]) == 0
        captured = capsys.readouterr()
        assert "without drafts" not in captured.err
        outputs.append(json.loads(captured.out))
    assert outputs[0]["text"] == outputs[1]["text"]


@pytest.mark.parametrize("given", ["everywhere", "{", "{}", '{"model": null}'])
def test_a_bad_device_map(ernie, given):
    pytest.importorskip("accelerate")
    with pytest.raises(ValueError, match=r"--device-map (takes|must)"):
        load(ernie, "--device-map", given)


def test_a_dora_adapter(ernie, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, use_dora=True)
    tuned = peft.get_peft_model(tiny.load_base(ernie), config).eval()
    for name, parameter in tuned.named_parameters():
        parameter.data *= 2 if "magnitude" in name else 1
    tuned.save_pretrained(tmp_path / "adapter")
    base, _ = load(tmp_path / "adapter")
    torch.testing.assert_close(base(variants.TOKENS).logits, tuned(variants.TOKENS).logits)
