"""Which weights and which target the commands use, and what they say about it."""

import json

import pytest
import torch
from safetensors.torch import load_file

import mtp
from mtp.cli import answer
from mtp.cli.main import main
from mtp.generation.models import load_narrow
from mtp.model import pretrained
from mtp.model.spec import ModelSpec
from tests import families, tiny

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


@pytest.fixture
def loads(monkeypatch):
    """Each model that the command loads."""
    models, load = [], pretrained.AutoModelForCausalLM.from_pretrained

    def spy(*arguments, **options):
        loaded = load(*arguments, **options)
        if options.get("output_loading_info"):  # The tests' own loads don't ask for that.
            models.append(loaded[0])
        return loaded

    monkeypatch.setattr(pretrained.AutoModelForCausalLM, "from_pretrained", spy)
    return models


def dtypes(models):
    return [model.dtype for model in models]


@pytest.fixture
def save(tmp_path):
    def save(dtype=BF16, family="llama", shard="1GB", **settings):
        base, head = tiny.guessable_model(family, **settings)
        base.to(dtype).save_pretrained(tmp_path / "model", max_shard_size=shard)
        tiny.byte_tokenizer().save_pretrained(tmp_path / "model")
        head.save_pretrained(tmp_path / "head")
        return tmp_path / "model"

    return save


@pytest.fixture
def run(capsys, tmp_path):
    def run(command, model, *words, status=0):
        own = ["Hi"] if command == "generate" else ["--sample", "1"]
        common = ["--head", tmp_path / "head", "--device", "cpu", "--max-new-tokens", 24]
        capsys.readouterr()
        assert main([command, *map(str, [model, *own, *common, *words])]) == status
        out, notes = capsys.readouterr()
        return (json.loads(out) if "--json" in words else out), notes

    return run


@pytest.mark.parametrize(("dtype", "shard"), [(BF16, "1GB"), (F16, "50KB")], ids=["bf16", "fp16"])
def test_sixteen_bits_give_the_fp32_text(save, run, loads, dtype, shard):
    model = save(dtype, shard=shard)
    tiny.edit_json(model / "config.json", dtype="float32")
    out, _ = run("generate", model, "--json")
    assert dtypes(loads) == [dtype]
    assert (out["dtype"], f"torch.{out['weights_dtype']}") == ("float32", str(dtype))
    assert (out["stats"]["target"], out["stats"]["target_reason"]) == ("fused", "")
    ids = answer.encode_prompt(tiny.byte_tokenizer(), "Hi")
    expected = tiny.load_base(model).generate(ids, max_new_tokens=24)[0, ids.shape[1] :]
    assert out["token_ids"] == expected.tolist()

    _, notes = run("generate", model, "--compare")
    assert dtypes(loads[1:]) == [dtype, F32]
    assert "The model ran on fused-mtp's kernels." in notes


def test_eval_loads_one_fp32_model_and_only_for_peers(save, run, loads):
    model = save()
    run("eval", model, "--methods", "ours,head:2")
    assert dtypes(loads) == [BF16]
    tiny.edit_json(model / "generation_config.json", stop_strings=["a"], _from_model_config=False)
    report, notes = run("eval", model, "--json")
    assert dtypes(loads[1:]) == [BF16, F32]
    settings, figures = report["settings"], report["overall"]["methods"]
    assert (settings["dtype"], settings["weights_dtype"]) == ("float32", "bfloat16")
    assert [entry["target"] for entry in figures.values()] == [None, "fused", "fused", None, None]
    assert figures["ours"]["differing_prompts"] == []
    assert "float32 (ours from bfloat16 weights)" in notes
    assert "For ours, ours:0, the model ran on fused-mtp's kernels." in notes


@pytest.mark.parametrize("other", [F32, F16])
def test_one_tensor_of_another_type_means_fp32(save, run, loads, other):
    model = save()
    tensors = load_file(model / "model.safetensors")
    tensors["model.norm.weight"] = tensors["model.norm.weight"].to(other) * 1.001
    tiny.write_tensors(model, {name: tensor.clone() for name, tensor in tensors.items()})
    out, _ = run("generate", model, "--json", "--compare")
    assert dtypes(loads) == [F32]
    assert (out["weights_dtype"], out["stats"]["target"]) == ("float32", "fused")


@pytest.mark.parametrize(
    ("family", "wide"),
    [
        ("Qwen3.5", ("A_log", "linear_attn.norm.weight")),
        ("GLM-4.5", ("gate.weight", "correction_bias")),
    ],
)
def test_a_few_small_fp32_tensors_stay_exact_in_a_16_bit_model(tmp_path, family, wide):
    families.save(tmp_path, family, first_k_dense_replace=0)
    tensors, generator = load_file(tmp_path / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, tensor in tensors.items():
        noise = 0.1 * torch.randn(tensor.shape, generator=generator)
        tensors[name] = tensor + noise if name.endswith(wide) else tensor.bfloat16()
    tiny.write_tensors(tmp_path, tensors)
    base, reference = (
        load_narrow(ModelSpec(str(tmp_path), device="cpu"))[0],
        tiny.load_base(tmp_path),
    )
    assert base.dtype == BF16
    held = {name: tensor.float() for name, tensor in base.state_dict().items()}
    torch.testing.assert_close(held, reference.state_dict(), atol=0, rtol=0)
    options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    out = mtp.generate(base, None, ids := tiny.random_ids(1, 9), **options)
    torch.testing.assert_close(out.logits[0], reference(ids).logits[:, -1], atol=1e-5, rtol=1e-4)


def test_a_config_that_claims_sixteen_bits_is_not_believed(save, run, loads):
    model = save(F32)
    tiny.edit_json(model / "config.json", dtype="bfloat16")
    run("generate", model)
    assert dtypes(loads) == [F32]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"family": "gemma"}, [F32]), ({"hidden_act": "gelu"}, [BF16, F32])],
    ids=["known beforehand", "found on loading"],
)
def test_the_general_target_gets_a_true_fp32_model(save, run, loads, settings, expected):
    model = save(**settings)
    out, _ = run("generate", model, "--json", "--compare")
    assert dtypes(loads) == expected
    frequencies = tiny.load_base(model).model.rotary_emb.inv_freq
    assert torch.equal(loads[-1].model.rotary_emb.inv_freq, frequencies)
    assert (out["weights_dtype"], out["stats"]["target"]) == ("float32", "general")
    reason = out["stats"]["target_reason"]
    assert reason
    said = f"its own forward, and not on fused-mtp's kernels: {reason}."
    assert said in run("generate", model)[1]
    report, notes = run("eval", model, "--methods", "ours", "--json")
    assert report["overall"]["methods"]["ours"]["target_reason"] == reason
    assert said in notes


def test_adapters_and_four_bits_load_once(save, run, loads, tmp_path):
    peft = pytest.importorskip("peft")
    pytest.importorskip("bitsandbytes")
    model, config = save(**tiny.QUANTISABLE), peft.LoraConfig(r=2, target_modules=["q_proj"])
    peft.get_peft_model(tiny.load_base(model), config).save_pretrained(tmp_path / "adapter")
    run("generate", tmp_path / "adapter", "--compare")
    run("generate", model, "--load-in-4bit")
    assert dtypes(loads) == [F32, F32]


@pytest.mark.parametrize("name", ["float32", "bfloat16"])
def test_a_given_dtype_serves_both_sides(save, run, loads, name):
    report, _ = run("eval", save(), "--dtype", name, "--json")
    assert dtypes(loads) == [getattr(torch, name)]
    assert report["settings"]["dtype"] == report["settings"]["weights_dtype"] == name


@pytest.mark.parametrize("words", [[], ["--dtype", "bfloat16"]])
def test_fp32_is_advised_only_if_it_was_not_used(save, run, monkeypatch, words):
    generate = answer.generate

    def parting(*arguments, **options):
        out = generate(*arguments, **options)
        out.sequences[0, -1] ^= 1
        return out

    monkeypatch.setattr(answer, "generate", parting)
    _, notes = run("generate", save(), "--compare", *words, status=1)
    assert "the two texts differ" in notes
    assert ("--dtype float32" in notes) == bool(words)


@pytest.mark.parametrize(("family", "held"), [("llama", BF16), ("gpt2", F32)])
def test_training_reads_16_bits_only_on_the_fused_target(save, loads, tmp_path, family, held):
    words = ["--out", str(tmp_path / "new"), "--tokens", "1000", "--epochs", "1", "--device", "cpu"]
    assert main(["train", str(save(family=family)), *words]) == 0
    assert dtypes(loads) == [held]


def test_the_cpu_back_end_can_be_named(save, run):
    assert run("generate", save(), "--backend", "cpu", "--compare", "--json")[0]["equal"]
