import json
import shutil
import sys
from functools import partial

import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoTokenizer, pipeline

import mtp
from mtp.cli.main import main
from tests import tiny

PROMPT = tiny.random_ids(1, 9)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A sharded model with what training leaves beside it, and a head as `mtp train` does."""
    root = tmp_path_factory.mktemp("private-place")
    base, head = tiny.guessable_model()
    base.save_pretrained(model := root / "my `model`", max_shard_size="200KB")
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = {"default": tokenizer.chat_template, "other": "other"}
    tokenizer.save_pretrained(model)
    tiny.edit_json(model / "config.json", _name_or_path=str(root), tower_path="owner/tower")
    tiny.edit_json(model / "tokenizer_config.json", special_tokens_map_file=f"{root.name}/map.json")
    head.save_pretrained(root / "head")
    tiny.edit_json(root / "head/config.json", base_model=str(model))
    (root / "head/run").mkdir()
    for name in ("trainer_state.json", "optimizer.pt", "train.py", "data.jsonl", "../head/run/a"):
        (model / name).write_text(json.dumps({"path": str(root)}))
    (model / "README.md").write_text(f"---\nlicense: mit\nbase_model: {root}\n---\nFrom {root}")
    (model / "LICENSE").write_text("Terms")
    return model, root / "head"


def bundle(model, head, out, *words, status=0):
    named = ["--head", str(head)] if head else []
    assert main(["bundle", str(model), *named, "--out", str(out), *words]) == status
    return out


@pytest.fixture(scope="module")
def bundled(source, tmp_path_factory):
    return bundle(*source, tmp_path_factory.mktemp("bundle"))


def test_a_bundle_holds_the_model_and_nothing_private(source, bundled):
    files = [path for path in bundled.rglob("*") if path.is_file()]
    assert not any(path.is_symlink() or b"private-place" in path.read_bytes() for path in files)
    assert (bundled / "LICENSE").read_text() == "Terms"
    assert json.loads((bundled / "config.json").read_text())["tower_path"] == "owner/tower"
    card = ModelCard.load(bundled / "README.md")
    assert (card.data.license, card.data.base_model) == ("mit", None)
    assert AutoTokenizer.from_pretrained(bundled).chat_template["other"] == "other"
    assert tiny.load_base(bundled)(PROMPT).logits.equal(tiny.load_base(source[0])(PROMPT).logits)


def test_trusting_a_bundle_makes_it_draft(bundled, monkeypatch):
    # Left to choose by the clock, so small a model may do without its head.
    monkeypatch.setattr("mtp.bundle.entry.enable", partial(mtp.enable, tree_size=3))
    plain, model = tiny.load_base(bundled), tiny.load_base(bundled, trust_remote_code=True)
    expected, first = plain.generate(PROMPT, max_new_tokens=24), model.generate
    assert mtp.generate(model, None, PROMPT, max_new_tokens=24).sequences.equal(expected)
    for generate in (first, first, lambda ids, **more: model.generate(input_ids=ids, **more)):
        assert generate(PROMPT, max_new_tokens=24).equal(expected)
        stats, model.generate.stats = model.generate.stats, None
        assert stats.accepted_by_source["head"] > 0
    model.generate.disable()
    assert "generate" not in vars(model)


def test_a_bundle_under_a_callers_own_settings_and_in_a_pipeline(bundled):
    model, beams = tiny.load_base(bundled, trust_remote_code=True), {"num_beams": 2}
    handle = mtp.enable(model, None)
    expected = tiny.load_base(bundled).generate(PROMPT, max_new_tokens=4, **beams)
    assert model.generate(PROMPT, max_new_tokens=4, **beams).equal(expected)
    assert model.generate is handle
    handle.disable()
    assert "generate" not in vars(model)
    chat = pipeline("text-generation", str(bundled), trust_remote_code=True, device="cpu")
    chat([{"role": "user", "content": "Hi"}], max_new_tokens=8)
    assert chat.model.generate.stats.new_tokens == 8


def test_without_the_package_a_bundle_names_it(bundled, monkeypatch):
    monkeypatch.setitem(sys.modules, "mtp.bundle.entry", None)
    with pytest.raises(ImportError, match="through fused-mtp"):
        exec((bundled / "custom_generate/generate.py").read_text(), {})


@pytest.mark.filterwarnings("error::UserWarning")
def test_every_command_finds_its_head(bundled, tmp_path, capsys):
    def output(*words):
        capsys.readouterr()
        assert main(list(map(str, words))) == 0
        return json.loads(capsys.readouterr().out)

    answer = output("generate", bundled, "Hi", "--max-new-tokens", 24, "--tree-size", 2, "--json")
    assert answer["stats"]["accepted_by_source"]["head"] > 0
    assert output("vllm-config", bundled)["model"] == str(bundled / "mtp_head")
    assert output("inspect", bundled, "--json")["parameters"] > 0
    again = bundle(bundled, None, tmp_path / "again")
    weights = "mtp_head/model.safetensors"
    assert (again / weights).read_bytes() == (bundled / weights).read_bytes()


def test_a_bundle_that_has_lost_its_head_is_an_error(bundled, tmp_path, capsys):
    shutil.copytree(bundled, lost := tmp_path / "lost", ignore=shutil.ignore_patterns("mtp_head"))
    assert main(["generate", str(lost), "Hi"]) == 1
    assert "lost its head" in capsys.readouterr().err
    with pytest.raises(mtp.CheckpointError, match="lost its head"):
        mtp.enable(tiny.load_base(lost))


@pytest.mark.parametrize("left_out", [["LICENSE"], ["README.md"], ["LICENSE", "README.md"]])
def test_a_bundle_without_a_licence_is_warned_of(source, tmp_path, capsys, left_out):
    shutil.copytree(source[0], tmp_path / "model", ignore=shutil.ignore_patterns(*left_out))
    bundle(tmp_path / "model", source[1], tmp_path / "out")
    assert ("No licence was found" in capsys.readouterr().err) == (len(left_out) == 2)


def test_a_native_head_and_a_models_own_code_come_along(tmp_path, capsys):
    _, head, _ = tiny.ernie_with_head(model := tmp_path / "model")
    tiny.byte_tokenizer().save_pretrained(model)
    tiny.edit_json(model / "config.json", auto_map={"AutoModel": "modeling.Model"})
    for name, code in {"modeling": "from .layers import x", "layers": "", "train": ""}.items():
        (model / f"{name}.py").write_text(code)
    out = bundle(model, None, tmp_path / "out")
    assert sorted(path.name for path in out.glob("*.py")) == ["layers.py", "modeling.py"]
    assert "--trust-remote-code" in capsys.readouterr().out
    assert mtp.load_head(tiny.load_base(out), out / "mtp_head").final_gain.equal(head.final_gain)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("is_tied", "settings", "stays_tied"),
    [
        (True, {"target_modules": "all-linear", "use_rslora": True}, True),
        (True, {"target_modules": ["q_proj", "embed_tokens"]}, False),
        (True, {"target_modules": ["q_proj"], "trainable_token_indices": [5, 6]}, True),
        (False, {"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}, False),
    ],
)
def test_an_adapter_is_merged(source, tmp_path, is_tied, settings, stays_tied):
    peft = pytest.importorskip("peft")
    base = tiny.load_base(source[0])
    if is_tied:
        base.config.tie_word_embeddings, base.lm_head.weight = True, base.model.embed_tokens.weight
    base.save_pretrained(tmp_path / "base")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "base")
    tuned = peft.get_peft_model(tiny.load_base(tmp_path / "base"), peft.LoraConfig(**settings))
    for parameter in filter(lambda p: p.requires_grad, tuned.parameters()):
        parameter.data += 0.05 * torch.randn_like(parameter)
    tuned.save_pretrained(tmp_path / "adapter")
    out = bundle(tmp_path / "adapter", source[1], tmp_path / "out")
    assert not any(tmp_path.name.encode() in p.read_bytes() for p in out.rglob("*") if p.is_file())
    merged, ids = tiny.load_base(out), torch.arange(12)[None]
    torch.testing.assert_close(merged(ids).logits, tuned.eval()(ids).logits, atol=1e-3, rtol=1e-4)
    assert (merged.lm_head.weight is merged.model.embed_tokens.weight) == stays_tied
    assert (
        mtp.generate(merged, mtp.load_head(merged), ids, max_new_tokens=4).stats.target == "fused"
    )


@pytest.mark.filterwarnings("ignore")
def test_a_16_bit_bases_merge_is_rounded_once_and_a_wrong_one_is_refused(
    source, tmp_path, monkeypatch, capsys
):
    peft = pytest.importorskip("peft")
    tiny.load_base(source[0]).bfloat16().save_pretrained(tmp_path / "base")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    tuned = peft.get_peft_model(tiny.load_base(tmp_path / "base"), config)
    tuned.save_pretrained(adapter := tmp_path / "adapter")
    exact = tuned.merge_and_unload().state_dict()
    for words, dtype in [([], torch.bfloat16), (["--dtype", "float32"], torch.float32)]:
        out = bundle(adapter, source[1], tmp_path / str(dtype), *words)
        for name, tensor in tiny.load_base(out, dtype="auto").state_dict().items():
            torch.testing.assert_close(tensor, exact[name].to(dtype), atol=0, rtol=0)
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *_, **__: None)
    bundle(adapter, source[1], tmp_path / "wrong", status=1)
    assert "changes what the model computes" in capsys.readouterr().err


def test_refusals_leave_nothing(source, tmp_path, capsys):
    (model, head), out = source, tmp_path / "out"
    tiny.guessable_model(vocab_size=300)[0].save_pretrained(other := tmp_path / "other")
    tiny.edit_json(shutil.copytree(head, tmp_path / "head") / "config.json", base_fingerprint=[])
    for arguments, message in [
        ((model, None, out), "mtp train"),
        ((model, head, out, "--dtype", "float16"), "--dtype is for an adapter"),
        ((model, head, model), "isn't empty; choose a new folder\n"),
        ((other, head, out), "has no tokenizer"),
        ((other, tmp_path / "head", out), "vocabulary of 260"),
    ]:
        capsys.readouterr()
        bundle(*arguments, status=1)
        assert message in capsys.readouterr().err
        assert not out.exists()
        if "tokenizer" in message:
            tiny.byte_tokenizer().save_pretrained(other)
