import json

import pytest
import torch
from safetensors.torch import load_file

import mtp
from tests import tiny


def test_stores_ernies_tensors_and_no_embeddings(tmp_path):
    _, head, tensors = tiny.ernie_with_head(tmp_path / "base", layers=2)
    head.save_pretrained(tmp_path / "head")
    expected = tiny.head_tensors(2) | {"model.norm.weight": tensors["model.norm.weight"]}
    torch.testing.assert_close(load_file(tmp_path / "head/model.safetensors"), expected)
    stored = json.loads((tmp_path / "head/config.json").read_text())
    assert (stored["format_version"], "hidden_before_norm" in stored) == (1, False)


def test_a_saved_head_comes_back_whole(tmp_path):
    base, head, _ = tiny.ernie_with_head(tmp_path / "base", convention="vllm-legacy")
    head.save_pretrained(tmp_path / "head")
    head.set_draft_vocab([9, 4, 200])
    head.set_draft_int8(True)
    head.save_pretrained(tmp_path / "head")
    loaded = mtp.load_head(base, tmp_path / "head")
    assert loaded.config == head.config
    assert loaded.draft_vocab.tolist() == [4, 9, 200]
    torch.testing.assert_close(loaded.state_dict(), head.state_dict(), atol=0, rtol=0)


def test_never_overwrites_a_model(tmp_path):
    _, head, _ = tiny.ernie_with_head(tmp_path)
    before = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(FileExistsError, match="isn't a head"):
        head.save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").read_bytes() == before
