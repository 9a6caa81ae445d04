"""However a checkpoint is stored, its head gives the reference's logits."""

import random
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import mtp
from mtp.checkpoint.reading import read_config, read_head
from mtp.cli.main import main
from tests import tiny
from tests.checkpoint import variants
from tests.checkpoint.variants import CONTENTS, EMBEDDINGS, FILES, PREFIXES, assert_same_logits

NOTED = {
    "transposed": r"linear_proj.*\[128, 64\], and was transposed",
    "unlisted shard": "index is incomplete.*head.safetensors",
    "stale index": "index is incomplete",
    "side file": "index is incomplete.*mtp.safetensors",
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("variant", [*CONTENTS, *PREFIXES, *FILES])
def test_each_variant(clean, tmp_path, variant):
    change = (CONTENTS | PREFIXES).get(variant, dict)
    files = variant if variant in FILES else "single"
    variants.write(tmp_path, clean.config, change(clean.tensors), files)
    with pytest.warns(match=NOTED[variant]) if variant in NOTED else warnings.catch_warnings():
        assert_same_logits(mtp.load_head(clean.base, tmp_path), clean.logits)


@pytest.mark.filterwarnings("ignore:.*(transposed|incomplete)")
@pytest.mark.parametrize("seed", range(40))
def test_combinations_load_and_extract(clean, tmp_path, seed, capsys):
    rng, tensors = random.Random(seed), clean.tensors
    for change in CONTENTS.values():
        tensors = change(tensors) if rng.random() < 0.5 else tensors
    tensors = rng.choice([dict, *PREFIXES.values()])(tensors)
    folder = variants.write(tmp_path / "in", clean.config, tensors, rng.choice(list(FILES)))
    assert_same_logits(mtp.load_head(clean.base, folder), clean.logits)
    assert main(["extract", str(folder), "--out", str(tmp_path / "out")]) == 0
    head = mtp.load_head(clean.base, tmp_path / "out")
    assert_same_logits(head, clean.logits)
    assert head.config.base_fingerprint == read_head(clean.folder).config.base_fingerprint != []

    # With any one tensor gone, the head is refused: nothing is left random or zero.
    del tensors[rng.choice([n for n in tensors if "mtp_" in n and n.endswith("weight")])]
    with pytest.raises(mtp.CheckpointError, match="is missing"):
        read_config(variants.write(tmp_path / "short", clean.config, tensors))


@pytest.mark.parametrize("variant", ["absent", "lm_head as a copy", "only lm_head", "different"])
def test_tied_embeddings_follow_the_loaded_base(clean, tmp_path, variant):
    tensors = CONTENTS.get(variant, dict)(clean.tensors)
    if variant == "different":
        tensors["lm_head.weight"] = tensors[EMBEDDINGS].flip(0)
    base = tiny.load_base(variants.write(tmp_path, clean.config, tensors))
    head = mtp.load_head(base)
    assert head.output.data_ptr() == base.lm_head.weight.data_ptr()
    assert head.embeddings.data_ptr() == base.model.embed_tokens.weight.data_ptr()
    output = base.lm_head.weight.detach() if variant == "different" else None
    assert_same_logits(head, variants.reference_logits(clean.tensors, output))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_dtype_unlike_the_bases(clean, tmp_path, dtype):
    head = {n: t.to(dtype) for n, t in clean.tensors.items() if variants.is_head(n)}
    variants.write(tmp_path, clean.config, clean.tensors | head)
    expected = variants.reference_logits(clean.tensors | head)
    assert_same_logits(mtp.load_head(clean.base, tmp_path), expected)
    assert read_head(tmp_path).state["layers.0.qkv"].dtype == dtype
    narrow = mtp.load_head(tiny.load_base(clean.folder, dtype=dtype))
    assert {parameter.dtype for parameter in narrow.parameters()} == {dtype}
    assert_close(variants.logits(narrow), clean.logits, atol=0.1, rtol=0)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("size", [256, 320])
def test_a_base_whose_vocabulary_was_padded_or_trimmed(clean, tmp_path, size):
    head = mtp.load_head(clean.base)
    head.set_draft_vocab([5, 259])
    head.save_pretrained(tmp_path)
    base = tiny.load_base(clean.folder)
    base.resize_token_embeddings(size, mean_resizing=False)
    head = mtp.load_head(base, tmp_path)
    assert head.draft_vocab.tolist() == ([5, 259] if size > 259 else [5])
    assert_close(variants.logits(head)[:, :256], clean.logits[:, :256], atol=2e-5, rtol=0)
    head.save_pretrained(tmp_path)
    mtp.load_head(base, tmp_path)


YARN = {"factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"rope_theta": 500.0, "rope_scaling": None}, {}),
        (
            {"rope_theta": 500, "rope_scaling": {"type": "yarn", **YARN}},
            {"rope_type": "yarn"} | YARN,
        ),
        ({}, {"rope_theta": 500000.0}),
    ],
    ids=["theta", "scaling", "the family's default"],
)
def test_old_and_new_spellings_of_rope(clean, tmp_path, old, new):
    config = dict(clean.config)
    rope = config.pop("rope_parameters") | new
    base = tiny.load_base(
        variants.write(tmp_path / "new", config | {"rope_parameters": rope}, clean.tensors)
    )
    expected = variants.logits(mtp.load_head(base))
    assert torch.allclose(expected, clean.logits, atol=2e-5) == (not new)
    variants.write(tmp_path / "old", config | old, clean.tensors)
    assert_same_logits(mtp.load_head(tiny.load_base(tmp_path / "old")), expected)
    assert main(["extract", str(tmp_path / "old"), "--out", str(tmp_path / "head")]) == 0
    assert_same_logits(mtp.load_head(clean.base, tmp_path / "head"), expected)


def test_real_qkv_biases_are_used(clean, tmp_path):
    names = [f"{variants.BLOCK}self_attn.{part}_proj" for part in "qkv"]
    biases = {f"{n}.bias": clean.tensors[f"{n}.weight"][:, 0].clone() for n in names}
    tensors = CONTENTS["stacked qkv"](clean.tensors | biases)
    head = mtp.load_head(clean.base, variants.write(tmp_path, clean.config, tensors))
    assert_close(head.layers[0].qkv_bias, torch.cat(list(biases.values())))
    assert not torch.allclose(variants.logits(head), clean.logits, atol=1e-3)


def test_a_file_of_only_the_head_takes_the_bases_final_norm(clean, tmp_path):
    save_file(tiny.head_tensors(), tmp_path / "mtp.safetensors")
    assert_same_logits(mtp.load_head(clean.base, tmp_path / "mtp.safetensors"), clean.logits)


def test_reading_needs_no_base_and_keeps_no_file_mapped(clean, tmp_path):
    folder = variants.write(tmp_path, clean.config, clean.tensors)
    stored = read_head(folder)
    file = folder / "model.safetensors"
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    head = mtp.load_head(clean.base)
    assert_close(stored.state, head.state_dict(), atol=0, rtol=0)
    assert stored.config.to_dict() == head.config.to_dict() | {"base_model": str(folder)}
    assert stored.draft_vocab is None


def test_a_stored_folder_of_version_1_always_opens():
    """The folder is never written again: it stands for the heads that people have saved."""
    stored = read_head(Path(__file__).parent / "head-v1")
    assert stored.draft_vocab.tolist() == [1, 4, 9]
    matrix = torch.arange(80.0).view(10, 8).sin()
    head = mtp.Head(stored.config, matrix, matrix)
    head.load_state_dict(stored.state)
    hidden = head(torch.tensor([[3, 1, 4]]), torch.arange(24.0).view(1, 3, 8).cos())
    expected = torch.tensor([-1.6618, -2.64741, 2.43057, 1.94274])
    assert_close(head.logits(hidden)[0, -1, :4], expected, atol=1e-4, rtol=0)
