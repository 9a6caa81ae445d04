"""Compiled programs and graphs read weights by address, and a caller's code can move those."""

import pytest
import torch

import mtp
from mtp_kernels.addresses import Addresses
from mtp_kernels.compact import stored
from mtp_kernels.formats import FORMATS
from mtp_kernels.quantize import quantize_blocks
from tests import bases, tiny


def clone(tensor):
    old, tensor.data = tensor.data, tensor.data.clone()
    old.fill_(torch.nan)  # As freed memory may come to be.


def share(tensor):
    tensor.share_memory_()


def free(tensor):
    tensor.untyped_storage().resize_(0)


def shrink(tensor):
    tensor.data = tensor.data[..., :-1].clone()


def in_mid_call(change, *modules):
    def processor(ids, scores):
        if ids.shape[1] == 12:
            for parameter in [p for module in modules for p in module.parameters()]:
                change(parameter)
            torch.full((1 << 16,), torch.nan)
        return scores

    return {"logits_processor": [processor], "max_new_tokens": 20}


@pytest.mark.parametrize("change", [clone, share])
@pytest.mark.parametrize("engine", [None, bases.graphed_runtime], ids=["programs", "graphs"])
def test_moved_weights_give_plain_decodings_text(change, engine):
    base, head = tiny.guessable_model()
    head.embeddings, head.output = head.embeddings.clone(), head.output.clone()
    ids, drafting = tiny.random_ids(1, 9), [head] * (change is share)
    expected = base.generate(ids, max_new_tokens=20)
    options = in_mid_call(change, base, *drafting)
    out = bases.generate(engine and engine(), base, head, ids, 3, **options)
    assert out.stats.target == "fused"
    assert torch.equal(out.sequences, expected)
    assert out.stats.tokens_per_pass > 1.3


@pytest.mark.parametrize(("change", "cause"), [(free, "freed"), (shrink, "don't fit together")])
@pytest.mark.parametrize("part", ["model.layers.1.mlp", "model.norm", "lm_head"])
def test_a_weight_that_is_gone_is_an_error(change, cause, part):
    base, _ = tiny.guessable_model()
    options = in_mid_call(change, base.get_submodule(part))
    with pytest.raises(ValueError, match=cause):
        mtp.generate(base, None, tiny.random_ids(1, 9), **options)


def test_a_quantised_matrix_is_watched_too():
    matrix = quantize_blocks(torch.randn(16, 32), FORMATS["Q8_0"])
    addresses = Addresses([matrix])
    assert not addresses.have_moved()
    share(stored(matrix))  # As pickling it for another process does.
    assert addresses.have_moved()
    assert not addresses.have_moved()

    addresses = Addresses([matrix := matrix.clone()])
    free(stored(matrix))
    with pytest.raises(ValueError, match="freed"):
        addresses.have_moved()


def test_a_token_outside_the_vocabulary_is_an_error_as_in_torch():
    base, _ = tiny.guessable_model()
    with pytest.raises(IndexError):
        mtp.generate(base, None, torch.tensor([[5, tiny.VOCAB]]), max_new_tokens=2)
