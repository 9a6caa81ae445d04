"""Heads for bases that `mtp.load` holds quantised, and for those that have none."""

import shutil

import pytest
import torch
from transformers import BitsAndBytesConfig

import mtp
from mtp.checkpoint import shipped
from mtp.checkpoint.identity import compare, fingerprint
from mtp_kernels.formats import FORMATS
from mtp_kernels.quantize import quantize_blocks
from tests import tiny
from tests.gguf_files import tiny_model, write_gguf

PROMPT = tiny.random_ids(1, 6)
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """It holds a model, and a head that passes for the one that we ship for it."""
    base, head = tiny.guessable_model(**tiny.QUANTISABLE)
    base.save_pretrained(tmp_path / "base")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "base")
    head.save_pretrained(tmp_path / "shipped/ours")
    monkeypatch.setattr(shipped, "SHIPPED_HEADS", tmp_path / "shipped")
    return tmp_path


@pytest.mark.parametrize("kind", ["int4", "F16", "Q8_0", "Q4_0"])
def test_the_shipped_head_is_found_and_shares_the_matrices(folder, kind):
    if kind == "int4":
        base, _ = mtp.load(folder / "base", kind, device="cpu")
    else:
        write_gguf(folder / "a.gguf", tiny.load_base(folder / "base"), kind)
        base, _ = mtp.load(folder / "a.gguf", device="cpu")
    head = mtp.load_head(base)
    assert head.output.contents is base.lm_head.weight.contents
    assert head.embeddings.contents is base.model.embed_tokens.weight.contents
    expected = mtp.generate(base, None, PROMPT, 0, max_new_tokens=16).sequences
    handle = mtp.enable(base, num_draft_tokens=2, lookup=False)
    assert torch.equal(base.generate(PROMPT, max_new_tokens=16), expected)
    assert handle.stats.tokens_per_pass > 1.2


def test_a_fingerprint_is_compared_to_within_the_step():
    generator = torch.Generator().manual_seed(0)
    embeddings, other = torch.randn(2, 260, 64, generator=generator)
    matrices = embeddings, embeddings + 0.1 * other, other

    def kinships(kind):
        rounded = (quantize_blocks(matrix, FORMATS[kind]) for matrix in matrices)
        return [compare(fingerprint(embeddings), matrix, 260) for matrix in rounded]

    assert kinships("Q8_0") == ["same", "tuned", "other"]
    assert kinships("Q4_0") == ["same", "same", "other"]


def test_a_native_head_comes_from_the_original_checkpoint(folder):
    original = tiny.save_ernie(folder / "ernie", sizes=tiny.QUANTISABLE)
    model = tiny_model(**tiny.QUANTISABLE)
    model.model.embed_tokens.weight.data = original["model.embed_tokens.weight"]
    write_gguf(folder / "a.gguf", model, "Q4_0")
    base, _ = mtp.load(folder / "a.gguf", device="cpu")
    assert mtp.load_head(base, folder / "ernie").output.contents is base.lm_head.weight.contents
    with pytest.raises(mtp.CheckpointError, match=r"is a GGUF.*converted from"):
        mtp.load_head(base, folder / "a.gguf")


def assert_only_lookup_drafts(base):
    with pytest.warns(UserWarning, match="has no MTP head, so only lookup drafts"):
        handle = mtp.enable(base)
    base.generate(PROMPT, max_new_tokens=2)
    assert handle.stats.new_tokens


@pytest.mark.parametrize("name", ["files/a.gguf", "files", "files:Q8_0", "files/no-suffix"])
def test_an_unrelated_gguf_has_no_head(folder, name):
    (folder / "files").mkdir()
    write_gguf(folder / "files/a.gguf", tiny_model(seed=1))
    if name.endswith("suffix"):
        (folder / "files/a.gguf").rename(folder / name)
    elif name.endswith("Q8_0"):
        (folder / "files/a.gguf").rename(folder / "files/a-Q8_0.gguf")
    assert_only_lookup_drafts(mtp.load(str(folder / name), device="cpu")[0])


def test_a_gguf_that_transformers_loaded_has_no_head(tmp_path):
    pytest.importorskip("accelerate")
    write_gguf(tmp_path / "a.gguf")
    assert_only_lookup_drafts(tiny.load_base(tmp_path, gguf_file="a.gguf"))


def test_a_base_whose_files_are_gone_has_no_head(tmp_path):
    tiny_model().save_pretrained(tmp_path / "base")
    base = tiny.load_base(tmp_path / "base")
    (tmp_path / "base/model.safetensors").unlink()
    assert_only_lookup_drafts(base)
    shutil.rmtree(tmp_path / "base")
    assert_only_lookup_drafts(base)


def test_an_unreadable_lm_head_matters_only_if_there_is_a_head(folder):
    pytest.importorskip("bitsandbytes")
    tiny_model(seed=1, vocab_size=320, **tiny.QUANTISABLE).save_pretrained(folder / "other")
    config = BitsAndBytesConfig(load_in_4bit=True, llm_int8_skip_modules=["q_proj"])
    options = {"quantization_config": config, "device_map": "cpu"}
    assert_only_lookup_drafts(tiny.load_base(folder / "other", **options))
    with pytest.raises(mtp.CheckpointError, match="llm_int8_skip_modules"):
        mtp.enable(tiny.load_base(folder / "base", **options))
