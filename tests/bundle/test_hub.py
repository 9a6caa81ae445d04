import json

import pytest
from huggingface_hub import ModelCard

import mtp
from tests import tiny


@pytest.fixture
def pair(tmp_path):
    """A local base, and a head that records its path."""
    base, head = tiny.guessable_model()
    base.save_pretrained(tmp_path / "model")
    head.set_draft_vocab(range(100))
    head.save_pretrained(tmp_path / "head")
    tiny.edit_json(tmp_path / "head/config.json", base_model=str(tmp_path / "model"))
    return base, mtp.load_head(base, tmp_path / "head")


def files_of(folder, prefix=""):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {prefix + path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def assert_same(first, second):
    assert first.draft_vocab.equal(second.draft_vocab)
    for name, tensor in first.state_dict().items():
        assert tensor.equal(second.state_dict()[name])


def test_a_pushed_head_loads_and_tells_nothing_of_this_machine(hub, pair, tmp_path):
    base, head = pair
    assert "/me/head/commit/" in head.push_to_hub("head", private=True, token=hub.token)
    assert hub.created[0].get("private") or hub.created[0]["visibility"] == "private"
    files = hub.repositories["me/head"]
    assert files.keys() == {"README.md", "config.json", "model.safetensors"}
    assert not any(tmp_path.name.encode() in content for content in files.values())
    card = ModelCard(files["README.md"].decode())
    assert (card.data.base_model, card.data.library_name) == (None, "fused-mtp")
    assert "--head me/head" in card.text
    assert_same(mtp.load_head(base, "me/head", token=hub.token), head)

    files["README.md"], before = b"My words", files["model.safetensors"]
    head.final_gain.data += 1
    head.push_to_hub("me/head", token=hub.token)
    assert files["README.md"] == b"My words"
    assert files["model.safetensors"] != before


def test_a_hub_base_is_named(hub, pair, tmp_path):
    tiny.edit_json(tmp_path / "head/config.json", base_model="owner/base")
    mtp.load_head(pair[0], tmp_path / "head").push_to_hub("me/head", token=hub.token)
    files = hub.repositories["me/head"]
    assert json.loads(files["config.json"])["base_model"] == "owner/base"
    assert ModelCard(files["README.md"].decode()).data.base_model == "owner/base"


def test_a_push_never_overwrites_a_model(hub, pair, tmp_path):
    hub.repositories["me/model"] = files_of(tmp_path / "model")
    with pytest.raises(FileExistsError, match="mtp bundle"):
        pair[1].push_to_hub("me/model", token=hub.token)
    assert hub.repositories["me/model"] == files_of(tmp_path / "model")


def test_load_head_takes_the_hubs_arguments_and_finds_a_bundles_head(hub, pair, tmp_path):
    head, cache = pair[1], tmp_path / "my cache"
    bundled = files_of(tmp_path / "head", "mtp_head/")
    hub.repositories["me/bundle"] = files_of(tmp_path / "model") | bundled
    base = tiny.load_base("me/bundle", token=hub.token, cache_dir=cache)
    with pytest.raises(mtp.CheckpointError, match="hf auth login"):
        mtp.load_head(base)
    hub.downloads.clear()
    assert_same(mtp.load_head(base, token=hub.token, cache_dir=cache), head)
    assert sorted(hub.downloads) == sorted(bundled)

    before = hub.requests
    assert_same(mtp.load_head(base, cache_dir=cache, local_files_only=True), head)
    with pytest.raises(mtp.CheckpointError, match="leave out local_files_only"):
        mtp.load_head(base, "me/bundle", local_files_only=True)
    assert hub.requests == before

    hub.downloads.clear()
    options = {"subfolder": "mtp_head", "force_download": True, "cache_dir": cache}
    assert_same(mtp.load_head(base, "me/bundle", token=hub.token, **options), head)
    assert sorted(hub.downloads) == sorted(bundled)
