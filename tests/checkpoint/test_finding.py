import json
import shutil

import pytest
from huggingface_hub import constants

import mtp
from mtp.checkpoint import shipped
from mtp.checkpoint.finding import find_head
from tests import tiny


@pytest.fixture
def places(tmp_path, monkeypatch):
    """A model whose head we ship, a bundle of it with a head of its own, and adapters of each."""
    base, head = tiny.guessable_model()
    base.save_pretrained(tmp_path / "model")
    head.save_pretrained(tmp_path / "shipped/ours")
    tiny.edit_json(tmp_path / "shipped/ours/config.json", base_model="Owner/Tiny")
    monkeypatch.setattr(shipped, "SHIPPED_HEADS", tmp_path / "shipped")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    shutil.copytree(tmp_path / "model", tmp_path / "bundle")
    head.final_gain.data += 1
    head.save_pretrained(tmp_path / "bundle/mtp_head")
    for name, parent in [("lora", "model"), ("bundle-lora", "bundle"), ("hub-lora", "owner/tiny")]:
        (tmp_path / name).mkdir()
        config = {"base_model_name_or_path": parent}
        (tmp_path / name / "adapter_config.json").write_text(json.dumps(config))
    monkeypatch.chdir(tmp_path)
    return head


def test_every_kind_of_name_leads_to_its_head(places, tmp_path):
    for head, names in {
        "shipped/ours": ["model", "owner/tiny", "lora", "hub-lora", "shipped/ours"],
        "bundle/mtp_head": ["bundle", "bundle-lora", "bundle/mtp_head"],
    }.items():
        for name in names:
            assert find_head(name).checkpoint.address == str(tmp_path / head), name
    assert find_head(".", subfolder="bundle").checkpoint.address.endswith("bundle/mtp_head")


def test_a_bundles_head_comes_before_the_one_that_we_ship(places):
    model, bundle = tiny.load_base("model"), tiny.load_base("bundle")
    assert mtp.load_head(bundle).final_gain.equal(places.final_gain)
    assert mtp.load_head(model, "bundle").final_gain.equal(places.final_gain)
    assert not mtp.load_head(model).final_gain.equal(places.final_gain)
    assert not mtp.load_head(bundle, "owner/tiny").final_gain.equal(places.final_gain)


def test_wrong_calls_show_the_right_one(places):
    with pytest.raises(TypeError, match=r"from_pretrained\(MODEL\), 'some/name'\)"):
        mtp.load_head("some/name")
    with pytest.raises(TypeError, match=r"'cache_folder'.*cache_dir"):
        mtp.load_head(tiny.load_base("model"), cache_folder="x")
