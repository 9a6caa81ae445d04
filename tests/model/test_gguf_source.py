"""Finding a GGUF model in a folder, and through the real hub client on the loopback interface."""

import hashlib
import re

import pytest
import torch
from huggingface_hub import constants, hf_hub_download

import mtp
from mtp import CheckpointError
from mtp.model.gguf import find_gguf, gguf_tokenizer
from tests import families
from tests.gguf_files import write_gguf
from tests.loopback_hub import HubHandler, serving_as_the_hub

REPO, COMMIT = "owner/model", "a" * 40
COMPANIONS = [
    *("mmproj-F16.gguf", "m.mmproj-Q8_0.gguf", "mtp-m-Q4_K_M.gguf", "._m-Q4_K_M.gguf"),
    *("imatrix.gguf", "m-F16-imatrix.gguf", "config.json", "README.md"),
]
MODELS = {
    "q4_k": "m-Q4_K.gguf",
    "Q4_K_M": "m.q4_k_m.gguf",
    "F16": "m-f16.gguf",
    "BF16": "m-BF16.gguf",
    "IQ4_XS": "m-F16-IQ4_XS-imatrix.gguf",
    "Q4_K_XL": "m-UD-Q4_K_XL.gguf",
    "Q8_0": "Q8_0/m-00001-of-00001.gguf",
    "m-f16.gguf": "m-f16.gguf",
}


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def test_other_sources_are_not_ggufs(tmp_path):
    assert find_gguf(tmp_path) is None
    touch(tmp_path, "config.json", "model.safetensors", "m-Q8_0.gguf")
    for source in (tmp_path, tmp_path / "model.safetensors", tmp_path / "absent", "x" * 5000):
        assert find_gguf(source) is None
    assert find_gguf(f"{tmp_path}:q8_0").paths == [tmp_path / "m-Q8_0.gguf"]


def test_a_file(tmp_path):
    with pytest.raises(CheckpointError, match="does not exist"):
        find_gguf("models/absent.gguf")
    write_gguf(tmp_path / "sha256:12ab")
    assert find_gguf(tmp_path / "sha256:12ab").paths == [tmp_path / "sha256:12ab"]


def test_companions_make_no_folder_ambiguous(tmp_path):
    touch(tmp_path / "sub", "m-Q4_K_M.gguf", *COMPANIONS)
    for found in (find_gguf(tmp_path / "sub"), find_gguf(tmp_path, subfolder="sub")):
        assert found.paths == [tmp_path / "sub/m-Q4_K_M.gguf"]


def test_kinds(tmp_path):
    touch(tmp_path, *MODELS.values(), *COMPANIONS)
    for kind, name in MODELS.items():
        assert find_gguf(f"{tmp_path}:{kind}").paths == [tmp_path / name]
    with pytest.raises(
        CheckpointError, match="6 GGUF models; choose among BF16, F16, IQ4_XS, Q4_K,"
    ):
        find_gguf(tmp_path)
    with pytest.raises(CheckpointError, match="has no Q4 file; choose among"):
        find_gguf(f"{tmp_path}:Q4")
    (tmp_path / "m-f16.gguf").unlink()
    with pytest.raises(CheckpointError, match="has no F16 file"):
        find_gguf(f"{tmp_path}:F16")
    touch(tmp_path, "n-Q4_K.gguf")
    with pytest.raises(CheckpointError, match=r"among m-Q4_K\.gguf, n-Q4_K\.gguf"):
        find_gguf(f"{tmp_path}:Q4_K")


class Handler(HubHandler):
    def do_GET(self):
        self.server.requests += 1
        root, headers = self.server.root, {"X-Repo-Commit": COMMIT}
        found = re.match(r"/(?:api/models/)?(\w+/\w+)/?(\w*)/?(\w*)/?([^?]*)", self.path)
        repository, kind, revision, name = found.groups()
        if repository != REPO or revision not in ("", "main", COMMIT):
            code = "RevisionNotFound" if repository == REPO else "RepoNotFound"
            return self.answer(b"", 404, {"X-Error-Code": code})
        if kind != "resolve":
            files = [{"rfilename": str(p.relative_to(root))} for p in root.rglob("*.*")]
            return self.answer({"id": REPO, "siblings": files})
        if not (root / name).is_file():
            return self.answer(b"", 404, headers | {"X-Error-Code": "EntryNotFound"})
        data = (root / name).read_bytes()
        self.server.downloads.add(name)
        return self.answer(data, 200, headers | {"ETag": hashlib.sha1(data).hexdigest()})


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serving_as_the_hub(Handler, tmp_path / "cache", monkeypatch) as server:
        server.root, server.downloads, server.requests = tmp_path / "hub", set(), 0
        yield server


def test_only_the_chosen_kind_is_downloaded_and_then_works_offline(hub, monkeypatch):
    write_gguf(hub.root / "Q8_0/m-Q8_0.gguf", parts=2)
    touch(hub.root, "m-Q4_K_M.gguf", *COMPANIONS)
    found = find_gguf(f"{REPO}:q8_0")
    assert not hub.downloads
    assert gguf_tokenizer(found).name_or_path == f"{REPO}:q8_0"
    assert hub.downloads == {f"Q8_0/m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)}
    assert find_gguf(f"hf.co/{REPO}:Q8_0").paths == found.paths
    assert find_gguf(REPO, subfolder="Q8_0").paths == found.paths
    with pytest.raises(CheckpointError, match=f"among Q4_K_M, Q8_0, as in {REPO}:Q4_K_M"):
        find_gguf(REPO)

    before = hub.requests
    assert find_gguf(f"{REPO}:Q8_0", COMMIT, local_files_only=True).paths == found.paths
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_gguf(f"{REPO}:Q8_0").paths == found.paths
    with pytest.raises(CheckpointError, match=r"not cached .* Q8_0"):
        find_gguf(f"{REPO}:Q4_K_M")
    found.paths[1].unlink()
    with pytest.raises(CheckpointError, match=r"00002-of-00002\.gguf is not cached"):
        gguf_tokenizer(find_gguf(f"{REPO}:Q8_0"))
    assert hub.requests == before


def test_a_repository_of_one_model_needs_no_kind(hub, tmp_path):
    touch(hub.root, "m-Q4_K_M.gguf", *COMPANIONS)
    (path,) = find_gguf(REPO, cache_dir=tmp_path / "own").paths
    assert path.name == "m-Q4_K_M.gguf"
    assert find_gguf(REPO, cache_dir=tmp_path / "own", local_files_only=True).paths == [path]


def test_an_ordinary_repository_is_left_alone(hub):
    touch(hub.root, "config.json", "model.safetensors", "m-Q8_0.gguf")
    assert find_gguf(REPO) is find_gguf("owner/absent") is find_gguf(REPO, "absent") is None
    for name in ("config.json", "model.safetensors"):
        hf_hub_download(REPO, name)
    before = hub.requests
    assert find_gguf(REPO) is None
    assert hub.requests == before


def test_the_hubs_refusals(hub):
    touch(hub.root, "m-Q8_0-00001-of-00002.gguf")
    with pytest.raises(CheckpointError, match="hf auth login"):
        find_gguf("owner/absent:Q8_0")
    with pytest.raises(CheckpointError, match="no revision 'absent'"):
        find_gguf(f"{REPO}:Q8_0", "absent")
    with pytest.raises(CheckpointError, match=r"m-Q8_0-00002-of-00002\.gguf is missing"):
        find_gguf(f"{REPO}:Q8_0")


def test_a_head_beside_a_model_is_downloaded_with_the_models_options(hub, tmp_path, monkeypatch):
    saved = families.save(tmp_path / "original", "Qwen3.5")
    write_gguf(hub.root / "m-Q8_0.gguf", saved.base)
    write_gguf(hub.root / "mtp-m-Q8_0.gguf", saved.base, head=saved.head_tensors, only_head=True)
    touch(hub.root, "mtp-m-F16.gguf", "m-F16.gguf")
    base, _ = mtp.load(f"{REPO}:Q8_0", device="cpu", cache_dir=tmp_path / "own")
    gain = saved.head_tensors["mtp.norm.weight"]
    torch.testing.assert_close(mtp.load_head(base).final_gain, gain)
    assert hub.downloads == {"m-Q8_0.gguf", "mtp-m-Q8_0.gguf"}
    assert not list((tmp_path / "cache").rglob("*.gguf"))

    for name in ("mtp-m-F16.gguf", "m-F16.gguf"):
        (hub.root / name).unlink()
    torch.testing.assert_close(mtp.load_head(saved.base, REPO).final_gain, gain)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    saved.base.name_or_path = REPO  # as after `from_pretrained(REPO, gguf_file=...)`
    torch.testing.assert_close(mtp.load_head(saved.base).final_gain, gain)
