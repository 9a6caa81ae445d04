"""Heads on quantised bases, against transformers' layers with rounded matrices."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import mtp
from mtp.block.weights import tensors_of
from mtp.draft.step import DraftSampling, Entries, FusedStep, Levels, backend_of
from mtp_kernels.compact import stored
from mtp_kernels.formats import FORMATS
from mtp_kernels.quantize import quantize_blocks
from tests import families, tiny

IDS, HIDDEN = tiny.random_ids(2, 9), 2 * tiny.random_hidden(2, 9)
SIZES = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}


def saved_in_half(folder, family, **sizes):
    saved = families.save(folder, family, **sizes)
    tensors = load_file(folder / "model.safetensors")
    tiny.write_tensors(folder, {n: t.bfloat16() if t.ndim > 1 else t for n, t in tensors.items()})
    for matrix in (p for p in saved.reference.parameters() if p.ndim > 1):
        matrix.data = matrix.data.bfloat16().float()
    return saved


def rounded(reference, kind):
    reference = copy.deepcopy(reference)
    for name, matrix in reference.named_parameters():
        if matrix.ndim == 1 or name.endswith("gate.weight"):
            continue
        if kind and matrix.shape[-1] % 32 == 0:
            rows = quantize_blocks(matrix.data.flatten(0, -2), FORMATS[kind])
            matrix.data = rows.dequantize().view_as(matrix)
        else:
            steps = matrix.data.abs().amax(-1, keepdim=True) / 127
            matrix.data = (matrix.data / steps).round() * steps
    return reference


def error_of(head, reference):
    """Of the states from which the first drafts are picked."""
    step = FusedStep(head.draft_weights(), backend_of(head), 2)
    step.reserve(16)
    entries = Entries(IDS, HIDDEN, torch.arange(9).expand(2, -1))
    states = Levels(step, entries, DraftSampling(1)).picks.outputs[:, 0]
    texts = zip(head.embeddings[IDS], HIDDEN, strict=True)
    expected = torch.stack([reference(*text)[-1] for text in texts])
    return (states - expected).norm() / expected.norm()


@pytest.mark.parametrize(
    ("family", "scheme", "kind"),
    [("Qwen3.5", "int4", "Q4_0"), ("Qwen3.5-MoE", "int4", "Q4_0"), ("GLM-4.5", "int8", "Q8_0")],
)
@torch.no_grad()
def test_the_head_is_rounded_as_its_base_is(tmp_path, family, scheme, kind):
    saved = saved_in_half(tmp_path, family, **SIZES)
    base, _ = mtp.load(tmp_path, scheme, device="cpu")
    reference, head = rounded(saved.reference, kind), mtp.load_head(base, backend="torch")
    assert error_of(head, reference) < 1e-5
    # A CPU rounds the activations too.
    assert error_of(mtp.load_head(base, backend="cpu"), reference) < 0.02
    layer = head.draft_weights().layers[0]
    matrices = [t for t in tensors_of((layer.projection, layer.block)) if t.ndim > 1]
    assert {str(getattr(t, "format", None)) for t in matrices if len(t) > 8} == {kind}
    assert {stored(p).dtype for p in head.parameters() if p.ndim > 1} == {torch.bfloat16}

    head.save_pretrained(tmp_path / "head")
    expected = saved.reference(head.embeddings[IDS[0]], HIDDEN[0])
    for each in (pickle.loads(pickle.dumps(head)), mtp.load_head(base, tmp_path / "head")):
        assert_close(each(IDS, HIDDEN)[0], expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@torch.no_grad()
def test_int8_covers_the_experts_and_spares_the_routers(tmp_path, backend):
    saved = families.save(tmp_path, "Qwen3-Next")
    head = mtp.load_head(saved.base, backend=backend)
    head.set_draft_int8(True)
    assert error_of(head, rounded(saved.reference, None)) < 1e-5


@pytest.mark.filterwarnings("ignore:.*stay unquantised")
@torch.no_grad()
def test_experts_of_odd_sizes_take_int8(tmp_path):
    saved = saved_in_half(tmp_path, "GLM-4.5")
    head = mtp.load_head(mtp.load(tmp_path, "int8", device="cpu")[0])
    experts = head.draft_weights().layers[0].block.moe.experts
    assert {stack.weight.format for stack in experts} == {torch.int8}
    assert error_of(head, saved.reference) < 0.02


def test_more_chosen_experts_than_there_are(tmp_path):
    head = mtp.load_head(families.save(tmp_path, "Qwen3-Next").base)
    config = replace(
        head.config, block_config=head.config.block_config | {"num_experts_per_tok": 5}
    )
    with pytest.raises(ValueError, match="correct the numbers of experts"):
        mtp.Drafter(mtp.Head(config, head.embeddings, head.output))
