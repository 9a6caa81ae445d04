"""Heads of models that another tool has pruned or converted."""

import pytest
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import mtp
from tests import families, tiny

IDS, HIDDEN = tiny.random_ids(1, 9), 2 * tiny.random_hidden(1, 9)
pytestmark = pytest.mark.filterwarnings("ignore:.*made for a model whose weights differ")


def assert_drafts_as(head, saved):
    """The base's embeddings and lm_head may be others."""
    state = saved.reference(head.embeddings[IDS[0]], HIDDEN[0])[-1]
    draft, expected = mtp.Drafter(head).propose(IDS, HIDDEN, 1), (head.output @ state).softmax(-1)
    assert_close((draft.confidence[0], draft.tokens[0]), tuple(expected.topk(1)), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    ("family", "pruned"),
    [
        ("Qwen3.5-MoE", {"num_experts": 3, "shared_expert_intermediate_size": 8}),
        ("GLM-4.5", {"n_routed_experts": 6, "moe_intermediate_size": 8, "n_shared_experts": 2}),
        ("Qwen3.5", {"intermediate_size": 40}),
    ],
)
def test_a_pruned_base_keeps_its_whole_head(tmp_path, family, pruned):
    saved = families.save(tmp_path / "whole", family)
    base = families.save(folder := tmp_path / "pruned", family, **pruned).base
    tensors = load_file(folder / "model.safetensors") | saved.head_tensors
    tiny.write_tensors(folder, {name: tensor.clone() for name, tensor in tensors.items()})
    for source in (None, saved.folder):
        assert_drafts_as(mtp.load_head(base, source), saved)


def test_the_groups_of_experts_come_with_the_head(tmp_path):
    saved = families.save(tmp_path / "whole", "GLM-4.5")
    base = families.save(tmp_path / "pruned", "GLM-4.5", n_routed_experts=6, n_group=3).base
    assert_drafts_as(mtp.load_head(base, saved.folder), saved)
    (saved.folder / "config.json").unlink()
    with pytest.raises(mtp.CheckpointError, match="8 experts, which don't make 3 groups"):
        mtp.load_head(base, saved.folder)


def test_a_base_with_fewer_attention_heads(tmp_path):
    saved, sizes = families.save(tmp_path / "whole", "Qwen3.5"), {"num_attention_heads": 2}
    base = families.save(tmp_path / "pruned", "Qwen3.5", **sizes, num_key_value_heads=1).base
    with pytest.warns(UserWarning, match="4 query heads and 2 key heads"):
        assert_drafts_as(mtp.load_head(base, saved.folder), saved)


@pytest.mark.parametrize("family", ["Qwen3.5", "Qwen3.5-MoE"])
def test_a_head_from_mlx_with_or_without_one_added_to_its_norms(tmp_path, family):
    saved = families.save(tmp_path / "model", family)
    for shift, reading in ((1, "as having"), (0, "as not having")):
        tensors = {name: t + shift * (t.ndim == 1) for name, t in saved.head_tensors.items()}
        save_file(tensors, file := tmp_path / f"{shift}.safetensors", metadata={"format": "mlx"})
        with pytest.warns(UserWarning, match=f"MLX.*{reading}"):
            assert_drafts_as(mtp.load_head(saved.base, file), saved)
