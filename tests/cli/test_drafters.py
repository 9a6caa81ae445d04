"""The commands, with other kinds of drafter than an MTP head."""

import io
import json
import re
import shutil
from functools import partial

import pytest

import mtp
from mtp.cli.main import main
from tests import drafters, tiny
from tests.gguf_files import write_gguf
from tests.server.client import free_port
from tests.siblings import save, siblings

pytestmark = pytest.mark.filterwarnings("ignore:No licence was found")
SHORT = ["--device", "cpu", "--max-new-tokens", 24]
PUBLISHED = {"eagle3": "EAGLE-3", "dflash": "DFlash", "dspark": "DSpark"}
CHAINS = ["--num-draft-tokens", 3, "--no-lookup"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root, (large, small) = tmp_path_factory.mktemp("drafters"), siblings()
    save(large, root / "large")
    save(small, root / "small")
    write_gguf(root / "small.gguf", small)
    small.resize_token_embeddings(tiny.VOCAB + 28, mean_resizing=False)
    save(small, root / "padded")
    save(drafters.base_model(), root / "deep")
    for method in PUBLISHED:
        drafters.save_drafter(root / method, method)
    return root


@pytest.fixture
def run(root, capsys, monkeypatch):
    monkeypatch.chdir(root)

    def run(*words, status=0):
        capsys.readouterr()
        assert main([*map(str, words)]) == status
        return capsys.readouterr()

    return run


def test_generate_and_chat_name_the_kind(run, monkeypatch):
    notes = run("generate", "large", "Hi", "--head", "small.gguf", *SHORT, *CHAINS, "--compare").err
    assert "The texts are equal" in notes
    assert "drafter: smaller model, on fused-mtp's kernels" in notes
    assert float(re.search(r"at (\S+) per pass", notes)[1]) > 1.5
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nAgain\n"))
    notes = run("chat", "large", "--head", "small", *SHORT, *CHAINS).err
    assert notes.count("times in place of") == 2


def test_eval_compares_kinds_in_one_table(run, guessable):
    heads = ["--head", guessable[2], "--head", "small", "--head", "none"]
    words = ["eval", "large", *heads, *SHORT, "--sample", 1]
    out, table = run(*words, "--methods", "plain,head:3,tree:4", "--json")
    report = json.loads(out)
    assert report["settings"]["head_kinds"] == ["MTP head", "smaller model", None]
    for name in ("head:3@1", "head:3@2", "tree:4@2"):
        figures = report["overall"]["methods"][name]
        assert figures["differing_prompts"] == []
        assert figures["tokens_per_pass"] > 1.2
    assert "@2 is small: smaller model." in table
    assert "leave out --conventions" in run(*words, "--conventions", status=1).err


@pytest.mark.parametrize("small", ["small", "small.gguf"])
def test_a_bundle_carries_a_smaller_model(run, root, tmp_path, monkeypatch, small):
    run("bundle", "large", "--head", small, "--out", out := tmp_path / "bundle")
    assert not any(str(root).encode() in p.read_bytes() for p in out.rglob("*") if p.is_file())
    # With these words in it, a release that knows only format 1 would look for mtp_head/.
    assert "fused-mtp bundle" not in (out / "custom_generate/generate.py").read_text()
    report = json.loads(run("inspect", out, "--json").out)
    assert (report["kind"], report["facts"]["layers"]) == ("smaller model", 1)
    assert report["facts"]["parameters"] == siblings()[1].num_parameters()

    monkeypatch.setattr("mtp.bundle.entry.enable", partial(mtp.enable, tree_size=3))
    model, ids = tiny.load_base(out, trust_remote_code=True), tiny.random_ids(1, 5)
    expected = tiny.load_base(out).generate(ids, max_new_tokens=24)
    assert model.generate(ids, max_new_tokens=24).equal(expected)
    assert model.generate.stats.accepted_by_source["head"] > 0

    run("bundle", out, "--out", again := tmp_path / "again")
    assert "not an MTP head" in run("extract", again, "--out", tmp_path / "head", status=1).err
    shutil.rmtree(again / "drafter")
    assert "lost its head, drafter/" in run("generate", again, "Hi", *SHORT, status=1).err


def test_a_bundle_refuses_a_larger_model(run, tmp_path):
    words = ["bundle", "small", "--head", "large", "--out", tmp_path / "bundle"]
    assert "no smaller than the main model" in run(*words, status=1).err


def test_inspect_describes_a_model_without_a_head_and_still_fails(run):
    out, notes = run("inspect", "small.gguf", status=1)
    assert re.search(r"Kind: +smaller model.*Layers: +1\n", out, re.DOTALL)
    assert "no MTP head" in notes


def test_vllm_gets_its_own_method(run, root):
    config = json.loads(run("vllm-config", "large", "--head", "small").out)
    expected = {"method": "draft_model", "model": str(root / "small"), "num_speculative_tokens": 3}
    assert config == expected
    config = json.loads(run("vllm-config", "large", "--head", "padded", *CHAINS[:1], 5).out)
    assert (config["use_heterogeneous_vocab"], config["num_speculative_tokens"]) == (True, 5)
    assert "mtp serve" in run("vllm-config", "large", "--head", "small.gguf", status=1).err
    assert "MTP head" in run("vllm-config", "large", "--head", "small", "--tune", status=1).err


@pytest.mark.parametrize(("method", "kind"), PUBLISHED.items())
def test_a_published_drafter_is_described_bundled_and_given_to_vllm(run, tmp_path, method, kind):
    assert re.match(rf"Kind: +{kind}\n", run("inspect", method).out)
    run("bundle", "deep", "--head", method, "--out", out := tmp_path / "bundle")
    assert json.loads(run("inspect", out, "--json").out)["kind"] == kind
    assert f"drafter: {kind}" in run("generate", out, "Hi", *SHORT, *CHAINS).err
    config = json.loads(run("vllm-config", out, "--num-draft-tokens", 2).out)
    assert config == {"method": method, "model": str(out / "drafter"), "num_speculative_tokens": 2}
    notes = run("bundle", "large", "--head", method, "--out", tmp_path / "other", status=1).err
    assert "use a drafter made for this model" in notes


@pytest.mark.parametrize(
    "words", ["extract dflash", "graft dflash deep", "train deep --init dflash"]
)
def test_commands_for_mtp_heads_refuse_other_kinds(run, tmp_path, words):
    notes = run(*words.split(), "--out", tmp_path / "out", status=1).err
    assert "'DFlash', and mtp" in notes
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("method", PUBLISHED)
def test_a_drafter_in_the_models_place_is_told_where_it_goes(run, method):
    assert "give it to --head" in run("generate", method, "Hi", *SHORT, status=1).err


@pytest.mark.parametrize(
    "words",
    [
        *("serve eagle3 --port PORT", "eval eagle3", "vllm-config eagle3"),
        *("vllm-config eagle3 --head dflash", "bundle eagle3 --out OUT"),
        *("train eagle3 --out OUT", "train eagle3 --dry-run --out OUT"),
        "graft deep eagle3 --out OUT",
    ],
)
def test_the_other_commands_tell_it_too(run, tmp_path, words):
    if words.startswith("serve"):
        pytest.importorskip("prometheus_client", reason="needs the serve extra")
    values = {"OUT": tmp_path / "out", "PORT": free_port()}
    notes = run(*(values.get(word, word) for word in words.split()), status=1).err
    assert "give it to --head" in notes
