"""Heads in GGUF files and beside them, against the checkpoints that they came from."""

import json
import warnings

import pytest
import torch

import mtp
from mtp.cli.main import main
from tests import families, tiny
from tests.gguf_files import tiny_model, write_gguf

FAMILIES = {"Qwen3.5": {}, "Qwen3.5-MoE": {}, "Qwen3-Next": {"norm_topk_prob": True}, "GLM-4.5": {}}
IDS, HIDDEN = tiny.random_ids(1, 9), tiny.random_hidden(1, 9)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {
        family: families.save(tmp_path_factory.mktemp("original"), family, **settings)
        for family, settings in FAMILIES.items()
    }


@pytest.fixture
def qwen(checkpoints):
    return checkpoints["Qwen3.5"]


def load(source):
    return mtp.load(source, device="cpu")[0]


def write_head(path, saved, types="F32", **options):
    write_gguf(path, saved.base, types, head=saved.head_tensors, only_head=True, **options)


def assert_drafts_as(saved, head):
    draft = mtp.Drafter(head).propose(IDS, HIDDEN, 3)
    tokens, confidence = saved.drafts(IDS[0], HIDDEN[0], 3)
    assert draft.tokens[0].tolist() == tokens
    assert draft.confidence[0].tolist() == pytest.approx(confidence, rel=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_head_in_the_file_or_beside_it_drafts_as_its_original(checkpoints, family, tmp_path):
    saved = checkpoints[family]
    write_gguf(tmp_path / "whole/a.gguf", saved.base, "F32", head=saved.head_tensors)
    write_gguf(tmp_path / "apart/a.gguf", saved.base, "F32")
    write_head(tmp_path / "apart/mtp-a.gguf", saved, merged=True)
    for folder in ("whole", "apart"):
        assert_drafts_as(saved, mtp.load_head(load(tmp_path / folder), backend="torch"))
    for source in ("apart/mtp-a.gguf", "apart", "whole/a.gguf"):
        assert_drafts_as(saved, mtp.load_head(saved.base, tmp_path / source, "torch"))


def test_inspecting_and_extracting_a_quantised_head(qwen, tmp_path, capsys):
    write_gguf(path := tmp_path / "a.gguf", qwen.base, "Q8_0", head=qwen.head_tensors, parts=2)
    main(["inspect", str(tmp_path), "--json"])
    report = json.loads(capsys.readouterr().out)
    assert report["family"] == "Qwen3.5"
    assert {tensor["name"] for tensor in report["tensors"]} == qwen.head_tensors.keys()
    assert {tensor["dtype"] for tensor in report["tensors"]} == {"F32", "Q8_0"}
    assert report["parameters"] < report["bytes"] < 1.2 * report["parameters"]

    main(["extract", str(tmp_path), "--out", str(out := tmp_path / "head")])
    assert f"mtp serve {path.with_suffix('')}-00001-of-00002.gguf --head" in capsys.readouterr().out
    expected = mtp.load_head(qwen.base).state_dict()
    for key, tensor in mtp.load_head(qwen.base, out).state_dict().items():
        assert (tensor - expected[key]).abs().max() < expected[key].abs().max() / 200, key


def test_the_head_beside_a_file_is_the_one_that_fits_and_is_named_most_alike(checkpoints, tmp_path):
    qwen, moe = checkpoints["Qwen3.5"], checkpoints["Qwen3.5-MoE"]
    write_gguf(tmp_path / "big-F32.gguf", qwen.base, "F32")
    write_head(tmp_path / "mtp-big-F32.gguf", moe)
    write_head(tmp_path / "MTP/mtp-big-F16.gguf", qwen)
    zeros = {name: 0 * tensor for name, tensor in qwen.head_tensors.items()}
    write_gguf(tmp_path / "mtp-another-F32.gguf", qwen.base, "F32", head=zeros, only_head=True)
    assert_drafts_as(qwen, mtp.load_head(load(tmp_path / "big-F32.gguf"), backend="torch"))
    assert_drafts_as(qwen, mtp.load_head(qwen.base, tmp_path / "MTP", "torch"))
    with pytest.raises(mtp.CheckpointError, match="holds only an MTP head"):
        load(tmp_path / "MTP")


def test_a_head_that_lacks_a_tensor_is_refused(qwen, tmp_path):
    write_head(tmp_path / "mtp-a.gguf", qwen, tensors={"blk.2.attn_k.weight": None})
    with pytest.raises(mtp.CheckpointError, match=r"k_proj\.weight' is missing"):
        mtp.load_head(qwen.base, tmp_path / "mtp-a.gguf")


def test_ernies_head_comes_from_the_checkpoint_that_the_warning_names(tmp_path):
    tiny.save_ernie(original := tmp_path / "original", sizes=tiny.QUANTISABLE_ERNIE)
    origin = {"general.base_model.0.repo_url": "https://huggingface.co/owner/ernie"}
    write_gguf(tmp_path / "a.gguf", reference := tiny.load_base(original), "F32", metadata=origin)
    base = load(tmp_path / "a.gguf")
    with pytest.warns(UserWarning, match=r"ERNIE .*--head ORIGINAL.* owner/ernie ") as caught:
        mtp.enable(base)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        heads = mtp.load_head(base, original, "torch"), mtp.load_head(reference, backend="torch")
    own, expected = (mtp.Drafter(head).propose(IDS, HIDDEN, 3) for head in heads)
    torch.testing.assert_close(own.confidence, expected.confidence)


def test_a_base_that_transformers_loaded_gets_its_files_head(qwen, tmp_path):
    pytest.importorskip("accelerate")
    write_gguf(tmp_path / "a.gguf", tiny_model("qwen3_5_text", hidden_size=32))
    write_gguf(tmp_path / "b.gguf", qwen.base, "F32", head=qwen.head_tensors)
    base = tiny.load_base(tmp_path, gguf_file="b.gguf")
    assert_drafts_as(qwen, mtp.load_head(base, backend="torch"))
