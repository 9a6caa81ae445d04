"""The real hub client, against a server on the loopback interface."""

import hashlib
import re
import shutil

import pytest
from huggingface_hub import constants

import mtp
from mtp.checkpoint.reading import read_config, read_head
from mtp.cli.main import main
from tests import tiny
from tests.checkpoint import variants
from tests.checkpoint.variants import assert_same_logits
from tests.loopback_hub import HubHandler, serving_as_the_hub

REPO = "owner/ernie"
COMMITS = {"main": "a" * 40, "old": "b" * 40}


class Handler(HubHandler):
    def do_GET(self):
        self.server.requests += 1
        found = re.match(r"/(?:api/models/)?(\w+/\w+)/?(\w*)/?(\w*)/?([^?]*)", self.path)
        repository, kind, revision, name = found.groups()
        commit = COMMITS.get(revision or "main", revision)
        folder = self.server.root / commit
        if repository != REPO or not folder.is_dir():
            code = "RevisionNotFound" if repository == REPO else "RepoNotFound"
            return self.answer(b"", 404, {"X-Error-Code": code})
        if kind != "resolve":
            files = [
                {"type": "file", "path": p.name, "size": 1, "oid": ""} for p in folder.iterdir()
            ]
            listing = [] if name else files
            info = {
                "id": REPO,
                "sha": commit,
                "siblings": [{"rfilename": f["path"]} for f in files],
            }
            return self.answer(listing if kind == "tree" else info)
        headers = {"X-Repo-Commit": commit}
        if not (folder / name).is_file():
            return self.answer(b"", 404, headers | {"X-Error-Code": "EntryNotFound"})
        data = (folder / name).read_bytes()
        if span := re.match(r"bytes=(\d+)-(\d+)", self.headers.get("range", "")):
            return self.answer(data[int(span[1]) : int(span[2]) + 1], 206, headers)
        if self.command == "GET":
            self.server.downloads.add(name)
        return self.answer(data, 200, headers | {"ETag": hashlib.sha1(data).hexdigest()})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_as_the_hub(Handler, tmp_path / "cache", monkeypatch) as server:
        server.root, server.downloads, server.requests = tmp_path / "hub", set(), 0
        server.main, server.old = (server.root / commit for commit in COMMITS.values())
        yield server


def publish(folder, clean, tensors):
    """Store the head and the final norm in one shard, and the base in another."""
    variants.write(folder, clean.config, tensors, "own shard")
    head = {n: t for n, t in tensors.items() if variants.is_head(n) or n == "model.norm.weight"}
    variants.save_file(head, folder / "head.safetensors")
    places = {name: ("head" if name in head else "rest") + ".safetensors" for name in tensors}
    variants.write_index(folder, places)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_load_takes_the_hubs_arguments(hub, tmp_path, quantize):
    tiny.guessable_model()[0].save_pretrained(hub.old)
    tiny.byte_tokenizer().save_pretrained(hub.old)
    options = {"revision": "old", "cache_dir": tmp_path / "elsewhere"}
    model, _ = mtp.load(REPO, quantize, **options)
    assert (model.name_or_path, model.config._commit_hash) == (REPO, COMMITS["old"])
    assert not list((tmp_path / "cache").rglob("snapshots"))
    requests = hub.requests
    mtp.load(REPO, quantize, **options, local_files_only=True)
    assert hub.requests == requests


def test_downloads_only_what_it_needs_and_then_works_offline(hub, clean, tmp_path, monkeypatch):
    publish(hub.main, clean, clean.tensors)
    small = {"config.json", "model.safetensors.index.json"}
    assert main(["inspect", REPO]) == 0
    assert hub.downloads == small
    assert main(["extract", REPO, "--out", str(tmp_path / "head")]) == 0
    assert hub.downloads == small | {"head.safetensors"}
    assert_same_logits(mtp.load_head(clean.base, tmp_path / "head"), clean.logits)

    snapshot = tmp_path / "cache/models--owner--ernie/snapshots" / COMMITS["main"]
    assert (snapshot / "head.safetensors").is_symlink()
    assert_same_logits(mtp.load_head(clean.base, snapshot), clean.logits)
    assert_same_logits(mtp.load_head(clean.base, snapshot / "head.safetensors"), clean.logits)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    before = hub.requests
    assert_same_logits(mtp.load_head(clean.base, REPO), clean.logits)
    (snapshot / "head.safetensors").unlink()
    with pytest.raises(mtp.CheckpointError, match=r"head\.safetensors is not cached"):
        read_head(REPO)
    assert hub.requests == before


@pytest.mark.filterwarnings("ignore:.*incomplete")
@pytest.mark.parametrize("files", ["single", "unlisted shard", "side file", "bin"])
def test_other_layouts_online_and_offline(hub, clean, monkeypatch, files):
    variants.write(hub.main, clean.config, clean.tensors, files)
    assert_same_logits(mtp.load_head(clean.base, REPO), clean.logits)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same_logits(mtp.load_head(clean.base, REPO), clean.logits)


def test_a_revision(hub, clean, tmp_path, capsys):
    shutil.copytree(clean.folder, hub.old)
    shutil.copytree(clean.folder, hub.main)
    tiny.write_tensors(hub.main, {n: t for n, t in clean.tensors.items() if "mtp_" not in n})
    assert_same_logits(mtp.load_head(clean.base, REPO, revision="old"), clean.logits)
    assert main(["extract", REPO, "--revision", "old", "--out", str(tmp_path / "head")]) == 0
    assert f"vllm serve {REPO} --revision old " in capsys.readouterr().out
    command = ["generate", REPO, "Hi", "--max-new-tokens", "3"]
    assert main([*command, "--revision", "old"]) == 0
    assert main(command) == 1
    assert "mtp graft" in capsys.readouterr().err


def test_failures_name_their_cause(hub, clean):
    publish(hub.main, clean, clean.tensors)
    (hub.main / "head.safetensors").unlink()
    for arguments, message in [
        (["owner/other"], "hf auth login"),
        ([REPO, "nope"], "no revision 'nope'"),
        ([REPO], r"no file head\.safetensors"),
    ]:
        with pytest.raises(mtp.CheckpointError, match=message):
            read_config(*arguments)
