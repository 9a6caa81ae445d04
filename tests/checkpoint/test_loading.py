import json
import re

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import mtp
from tests import tiny

DOWN = "model.mtp_block.0.mlp.down_proj.weight"


def write_shards(folder, tensors):
    """Write only the head's shard of a checkpoint whose index lists two."""
    folder.mkdir()
    head = {name: t for name, t in tensors.items() if "mtp_" in name or name == "model.norm.weight"}
    save_file(head, folder / "head.safetensors")
    places = {name: ("head" if name in head else "rest") + ".safetensors" for name in tensors}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


@pytest.mark.parametrize("tied", [True, False])
def test_shares_the_storage_of_the_base(tmp_path, tied):
    tiny.save_ernie(tmp_path, tied=tied)
    base = tiny.load_base(tmp_path)
    head = mtp.load_head(base)
    assert head.embeddings.data_ptr() == base.get_input_embeddings().weight.data_ptr()
    assert head.output.data_ptr() == base.lm_head.weight.data_ptr()
    assert (head.output.data_ptr() == head.embeddings.data_ptr()) == tied
    assert head.draft_vocab is None
    assert not head.config.draft_int8


def test_opens_only_the_shards_that_hold_the_head(tmp_path):
    base, head, tensors = tiny.ernie_with_head(tmp_path / "base")
    write_shards(tmp_path / "sharded", tensors)
    assert_close(mtp.load_head(base, tmp_path / "sharded").state_dict(), head.state_dict())


def test_reads_a_single_file(tmp_path):
    base, head, tensors = tiny.ernie_with_head(tmp_path / "base")
    save_file(tensors, tmp_path / "alone.safetensors")
    loaded = mtp.load_head(base, tmp_path / "alone.safetensors")
    assert_close(loaded.state_dict(), head.state_dict())


def test_leaves_the_random_seed_alone(tmp_path):
    base, _, _ = tiny.ernie_with_head(tmp_path)
    before = torch.get_rng_state()
    mtp.load_head(base)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("name", list(tiny.head_tensors()))
def test_names_a_missing_tensor(tmp_path, name):
    base, _, tensors = tiny.ernie_with_head(tmp_path)
    del tensors[name]
    tiny.write_tensors(tmp_path, tensors)
    with pytest.raises(mtp.CheckpointError, match=f"{re.escape(name)}.*missing"):
        mtp.load_head(base)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (DOWN, torch.zeros(64, 95), r"\[64, 95\].*\[64, 96\]"),
        (DOWN, torch.zeros(64, 96, dtype=torch.int8), "quantised"),
        (DOWN.replace("weight", "bias"), torch.ones(64), ""),
    ],
    ids=["shape", "quantised", "bias"],
)
def test_names_a_tensor_that_does_not_fit(tmp_path, name, tensor, message):
    base, _, tensors = tiny.ernie_with_head(tmp_path)
    tiny.write_tensors(tmp_path, tensors | {name: tensor})
    with pytest.raises(mtp.CheckpointError, match=f"{re.escape(name)}.*{message}"):
        mtp.load_head(base)


def test_explains_a_head_that_saving_dropped(tmp_path):
    base, _, _ = tiny.ernie_with_head(tmp_path / "original")
    base.save_pretrained(tmp_path / "tuned")
    tuned = tiny.load_base(tmp_path / "tuned")
    with pytest.raises(mtp.CheckpointError, match="Saving a model with transformers drops"):
        mtp.load_head(tuned)
    assert len(mtp.load_head(tuned, tmp_path / "original").layers) == 1


def test_points_to_training_for_a_model_without_a_head():
    with pytest.raises(mtp.CheckpointError, match="mtp train"):
        mtp.load_head(tiny.guessable_model()[0])


def test_checks_the_base_that_a_head_was_made_for(tmp_path):
    tiny.guessable_model()[1].save_pretrained(tmp_path)
    with pytest.raises(mtp.CheckpointError, match=r"vocabulary of 260.*has 300"):
        mtp.load_head(tiny.guessable_model(vocab_size=300)[0], tmp_path)
    tuned = tiny.guessable_model()[0]
    tuned.get_input_embeddings().weight.data += 0.1
    with pytest.warns(UserWarning, match="weights differ"):
        mtp.load_head(tuned, tmp_path)


def test_refuses_a_newer_format(tmp_path):
    base, head = tiny.guessable_model()
    head.save_pretrained(tmp_path)
    tiny.edit_json(tmp_path / "config.json", format_version=3)
    with pytest.raises(mtp.CheckpointError, match="upgrade fused-mtp"):
        mtp.load_head(base, tmp_path)
