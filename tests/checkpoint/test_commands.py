"""`mtp inspect`, `mtp extract` and `mtp graft`."""

import json
import re
import shlex
import shutil

import pytest
import torch
from safetensors.torch import load_file

import mtp
from mtp.checkpoint import formats
from mtp.checkpoint.reading import read_head
from mtp.cli.main import main
from tests import families, tiny
from tests.bases import needs_recurrent_history
from tests.checkpoint import variants
from tests.checkpoint.variants import DOWN, assert_same_logits


def run(*words):
    return main([str(word) for word in words])


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_inspect_reads_headers_only(clean, tmp_path, capsys, monkeypatch):
    tensors = variants.CONTENTS["inv_freq"](variants.CONTENTS["transposed"](clean.tensors))
    variants.write(tmp_path, clean.config, tensors, "own shard")
    monkeypatch.delattr(formats.SafetensorsFile, "read")
    assert run("inspect", tmp_path, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    count = sum(tensor.numel() for tensor in tiny.head_tensors().values()) + tiny.HIDDEN
    assert (report["family"], report["parameters"], report["bytes"]) == ("ERNIE", count, 4 * count)
    assert {t["name"]: t["parameter"] for t in report["tensors"]}[DOWN] == "layers.0.down"
    assert list(report["ignored"]) == [variants.BLOCK + "self_attn.rotary_emb.inv_freq"]
    assert report["shared"] == ["embeddings", "lm_head", "final norm (copied)"]
    assert report["problems"] == []
    assert run("inspect", tmp_path) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("ERNIE", DOWN, "inv_freq", "was transposed"))


def test_inspect_reports_problems(clean, tmp_path, capsys):
    variants.write(tmp_path, {"model_type": "deepseek_v4"}, {"mtp.0.e_proj.weight": torch.ones(1)})
    assert run("inspect", tmp_path, "--json") == 1
    report = json.loads(capsys.readouterr().out)
    assert report["family"] == "DeepSeek-V4"
    assert "can't run" in report["problems"][0]
    folder = variants.write(tmp_path / "short", clean.config, clean.tensors, "own shard")
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    variants.write_index(folder, places | {"model.layers.9.weight": "gone.safetensors"})
    assert run("inspect", folder) == 0
    assert "the model is not" in capsys.readouterr().out


def test_a_bases_name_cannot_steer_the_terminal(clean, tmp_path, capsys):
    mtp.load_head(clean.base).save_pretrained(tmp_path / "head")
    tiny.edit_json(tmp_path / "head/config.json", base_model="a\x1b[2J\x9bb\nProblems: none")
    assert run("inspect", tmp_path / "head") == 0
    text = capsys.readouterr().out
    assert sum(line.startswith("Problems:") for line in text.splitlines()) == 1
    assert run("extract", tmp_path / "head", "--out", tmp_path / "again") == 0
    assert not {"\x1b", "\x9b"} & set(text + capsys.readouterr().out)


def test_extract_prints_the_serve_command(clean, tmp_path, capsys):
    out = tmp_path / "it's a head"
    assert run("extract", clean.folder, "--out", out) == 0
    *words, speculation = shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert words == ["vllm", "serve", str(clean.folder), "--speculative-config"]
    assert json.loads(speculation) == {
        "method": "mtp",
        "model": str(out),
        "num_speculative_tokens": 3,
    }
    assert sorted(path.name for path in out.iterdir()) == ["config.json", "model.safetensors"]
    assert_same_logits(mtp.load_head(clean.base, out), clean.logits)


def test_extract_counts_a_draft_vocabulary(clean, tmp_path, capsys):
    (tmp_path / "data.txt").write_text("aaaaaabbcd")
    options = ["--draft-vocab", 3, "--data", tmp_path / "data.txt", "--int8"]
    assert run("extract", clean.folder, "--out", tmp_path / "head", *options) == 0
    assert "3 draft tokens cover 80.0%" in capsys.readouterr().out
    assert run("extract", tmp_path / "head", "--out", tmp_path / "again") == 0
    for name in ("head", "again"):
        head = mtp.load_head(clean.base, tmp_path / name)
        assert tiny.byte_tokenizer().decode(head.draft_vocab) == "</s>ab"
        assert head.config.draft_int8


@needs_recurrent_history
def test_extract_chooses_a_draft_vocabulary_from_the_models_own_text(tmp_path, capsys):
    saved, favoured = families.save(tmp_path / "qwen", "Qwen3.5"), list(range(100, 260, 8))
    tensors = load_file(saved.folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][:, 0] = 20
    tensors["lm_head.weight"][favoured, 0] = 2
    tiny.write_tensors(saved.folder, tensors)
    assert run("extract", saved.folder, "--out", tmp_path / "whole") == 0
    for source in (saved.folder, tmp_path / "whole"):
        out, options = tmp_path / f"of {source.name}", ["--draft-vocab", 21, "--tokens", 1]
        assert run("extract", source, "--out", out, *options) == 0
        assert re.search(r"21 draft tokens cover (99\.|100)", capsys.readouterr().out)
        assert read_head(out).draft_vocab.tolist() == [2, *favoured]


def test_a_failure_leaves_nothing_and_overwrites_nothing(clean, tmp_path, capsys):
    nan = clean.tensors | {DOWN: clean.tensors[DOWN] * torch.nan}
    bad = variants.write(tmp_path / "bad", clean.config, nan)
    data, empty, out = tmp_path / "data.txt", tmp_path / "empty", tmp_path / "out"
    data.write_text("text")
    empty.mkdir()
    before = contents(tmp_path)
    for words, message in [
        (["extract", bad, "--out", out], "NaN"),
        (["extract", bad, "--out", empty], "NaN"),
        (["extract", bad, "--out", bad], "isn't empty"),
        (["extract", clean.folder, "--out", data], "isn't empty"),
        (["extract", clean.folder, "--out", out, "--data", data], "give --draft-vocab"),
        (["extract", bad, "--out", out, "--draft-vocab", 3, "--data", data], "tokenizer"),
        (["graft", clean.folder, bad, "--out", out], "already has a head"),
        (["graft", clean.folder, bad, "--out", tmp_path], "isn't empty"),
    ]:
        assert run(*words) == 1
        assert message in capsys.readouterr().err
        assert contents(tmp_path) == before
    assert run("extract", clean.folder, "--out", empty) == 0
    assert len(list(empty.iterdir())) == 2


@pytest.mark.parametrize("files", ["as saved", "sharded", "bin"])
def test_graft_puts_the_head_back(clean, tmp_path, files, capsys):
    tuned, out = tmp_path / "tuned", tmp_path / "out"
    if files == "as saved":
        tiny.load_base(clean.folder).save_pretrained(tuned)
    else:
        tensors = {name: t for name, t in clean.tensors.items() if not variants.is_head(name)}
        variants.write(tuned, clean.config, tensors, files)
    shutil.copy(clean.folder / "tokenizer.json", tuned)
    with pytest.raises(mtp.CheckpointError, match=f"mtp graft ORIGINAL {tuned}"):
        mtp.load_head(tiny.load_base(tuned))
    before = contents(tuned)
    assert run("graft", clean.folder, tuned, "--out", out) == 0
    assert "warning" not in capsys.readouterr().err
    assert contents(tuned) == before
    assert (out / "tokenizer.json").is_file()
    assert json.loads((out / "config.json").read_text())["num_nextn_predict_layers"] == 1
    (index,) = out.glob("*.index.json")
    assert json.loads(index.read_text())["weight_map"].keys() == clean.tensors.keys()
    base = tiny.load_base(out)
    torch.testing.assert_close(base.state_dict(), clean.base.state_dict())
    assert_same_logits(mtp.load_head(base), clean.logits)


def test_graft_says_what_an_engine_would_do_differently(clean, tmp_path, capsys):
    base = tiny.load_base(clean.folder)
    base.model.norm.weight.data += 0.5
    base.model.embed_tokens.weight.data += 0.5
    base.save_pretrained(tmp_path / "tuned")
    assert run("graft", clean.folder, tmp_path / "tuned", "--out", tmp_path / "out") == 0
    notes = capsys.readouterr().err
    assert "another final norm" in notes
    assert "other weights" in notes
    mtp.load_head(clean.base, convention="vllm-legacy").save_pretrained(tmp_path / "legacy")
    assert run("graft", tmp_path / "legacy", tmp_path / "tuned", "--out", tmp_path / "no") == 1
    assert "rope_interleaved False" in capsys.readouterr().err
    tiny.guessable_model()[0].save_pretrained(tmp_path / "llama")
    assert run("graft", clean.folder, tmp_path / "llama", "--out", tmp_path / "no") == 1
    assert "type 'llama'" in capsys.readouterr().err


def test_extract_can_undo_a_folders_settings(clean, tmp_path):
    head = mtp.load_head(clean.base)
    head.set_draft_vocab([1, 2])
    head.set_draft_int8(True)
    head.save_pretrained(tmp_path / "head")
    options = ["--no-int8", "--no-draft-vocab"]
    assert run("extract", tmp_path / "head", "--out", tmp_path / "plain", *options) == 0
    head = mtp.load_head(clean.base, tmp_path / "plain")
    assert (head.draft_vocab, head.config.draft_int8) == (None, False)


def test_extract_records_a_base_that_is_found_from_elsewhere(clean, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(clean.folder)
    assert run("extract", ".", "--out", tmp_path / "head", "--revision", "main") == 0
    assert "--revision" not in capsys.readouterr().out
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.txt").write_text("text")
    assert run("extract", "head", "--out", "small", "--draft-vocab", 3, "--data", "data.txt") == 0


def test_a_wrong_path_is_not_taken_for_a_failed_download(clean, monkeypatch, capsys):
    assert run("inspect", clean.folder / "config.json") == 1
    assert "or the checkpoint's folder" in capsys.readouterr().err
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert run("inspect", "heads/mistyped") == 1
    assert "is not a local path" in capsys.readouterr().err
