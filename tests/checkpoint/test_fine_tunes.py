"""Heads for a model that was tuned, resized or saved in another dtype."""

import warnings

import pytest
import torch

import mtp
from tests import tiny
from tests.checkpoint import mimo, variants
from tests.checkpoint.test_commands import run


def resized(clean, size, noise=0.0):
    base = tiny.load_base(clean.folder)
    base.resize_token_embeddings(size, mean_resizing=False)
    weight = base.get_input_embeddings().weight.data
    weight += noise * torch.randn(weight.shape, generator=torch.Generator().manual_seed(3))
    return base


@pytest.fixture
def folder(clean, tmp_path):
    mtp.load_head(clean.base).save_pretrained(tmp_path / "head")
    return tmp_path / "head"


@pytest.mark.parametrize("size", [130, 200, 400])
def test_a_resized_base_is_judged_alike_from_a_folder_and_a_checkpoint(clean, folder, size):
    for source in (folder, clean.folder):
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            assert mtp.load_head(resized(clean, size).half(), source).config.vocab_size == size
        with pytest.warns(UserWarning, match="weights differ"):
            mtp.load_head(resized(clean, size, noise=0.01), source)
        with pytest.raises(mtp.CheckpointError, match=f"vocabulary of 260.*has {size}"):
            mtp.load_head(resized(clean, size, noise=10), source)


def test_too_little_to_compare_points_to_the_original(clean, folder):
    with pytest.raises(mtp.CheckpointError, match="checkpoint that the head came from"):
        mtp.load_head(resized(clean, 60), folder)
    mtp.load_head(resized(clean, 60), clean.folder)


def test_a_draft_vocabulary_that_was_trimmed_away(clean, tmp_path):
    head = mtp.load_head(clean.base)
    head.set_draft_vocab([258, 259])
    head.save_pretrained(tmp_path)
    assert mtp.load_head(resized(clean, 256), tmp_path).draft_vocab is None


def test_weights_parted_from_their_folders_config(tmp_path):
    base, _, _ = mimo.save(tmp_path / "mimo")
    mtp.load_head(base, tmp_path / "mimo").save_pretrained(tmp_path / "head")
    (tmp_path / "head/config.json").unlink()
    with pytest.warns(UserWarning, match="read as ERNIE's.*give that folder"):
        mtp.load_head(base, tmp_path / "head")


def test_graft_names_what_changes_or_is_left_behind(clean, tmp_path, capsys):
    tuned = tmp_path / "tuned"
    resized(clean, 200, noise=0.01).half().save_pretrained(tuned)
    rope = {"rope_type": "default", "rope_theta": 1e6}
    tiny.edit_json(tuned / "config.json", rope_parameters=rope)
    for name in ("value_head.bin", "optimizer.pt", "training_args.bin"):
        torch.save({}, tuned / name)
    capsys.readouterr()  # transformers draws progress bars until a command turns them off.
    assert run("extract", clean.folder, "--out", tmp_path / "head", "--int8") == 0
    assert run("graft", tmp_path / "head", tuned, "--out", tmp_path / "out") == 0
    notes = capsys.readouterr().err.splitlines()
    expected = ["other weights", "rope_parameters", "int8", "value_head.bin"]
    assert all(word in note for word, note in zip(expected, notes, strict=True))
    assert mtp.load_head(tiny.load_base(tmp_path / "out")).config.vocab_size == 200


def test_graft_refuses_to_write_a_broken_model(clean, tmp_path, capsys):
    tuned, out = tmp_path / "tuned", tmp_path / "out"
    tiny.load_base(clean.folder).half().save_pretrained(tuned, max_shard_size="60KB")
    large = clean.tensors | {variants.DOWN: clean.tensors[variants.DOWN] * 1e7}
    stale = variants.write(tmp_path / "stale", clean.config, clean.tensors, "stale index")
    for head, target, message in [
        (clean.folder, min(tuned.glob("*.safetensors")), "one shard"),
        (clean.folder, stale, "already has a head"),
        (variants.write(tmp_path / "large", clean.config, large), tuned, "overflows float16"),
    ]:
        assert run("graft", head, target, "--out", out) == 1
        assert message in capsys.readouterr().err
        assert not out.exists()
