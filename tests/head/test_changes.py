"""A head drafts from the weights that it and its base have now, however they were changed."""

import copy
import gc
import pickle
import weakref
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

import mtp
from tests import tiny

ENTRIES = tiny.random_ids(8, 3), tiny.random_hidden(8, 3)


def drafts(head):
    draft = mtp.Drafter(head).propose(*ENTRIES, 2)
    return draft.tokens, draft.confidence


def assign(base):
    state = {name: tensor.flip(0) for name, tensor in base.state_dict().items()}
    base.load_state_dict(state | {"model.norm.weight": base.model.norm.weight}, assign=True)


def replace_lm_head(base):
    base.lm_head = torch.nn.Linear(tiny.HIDDEN, tiny.VOCAB, bias=False)


def replace_embeddings(base):
    base.model.embed_tokens.weight = torch.nn.Parameter(tiny.random_hidden(tiny.VOCAB))


@pytest.mark.filterwarnings("ignore:.*made for a model whose weights differ")
@pytest.mark.parametrize("change", [assign, replace_lm_head, replace_embeddings])
def test_it_follows_its_bases_new_matrices(tmp_path, change):
    base, head, _ = tiny.ernie_with_head(tmp_path)
    head.set_draft_int8(True)
    before = drafts(head)
    change(base)
    fresh = mtp.load_head(base)
    fresh.set_draft_int8(True)
    assert_close(drafts(head), drafts(fresh))
    assert not torch.equal(drafts(head)[0], before[0])
    assert head.output.data_ptr() == base.lm_head.weight.data_ptr()


def test_it_warns_once_where_it_cannot_follow(tmp_path, recwarn):
    base, head, _ = tiny.ernie_with_head(tmp_path)
    before = drafts(head)
    base.resize_token_embeddings(tiny.VOCAB + 8, mean_resizing=False)
    recwarn.clear()
    assert_close([drafts(head), drafts(head)], [before] * 2)
    (warning,) = recwarn
    assert "load the head again" in str(warning.message)


def test_it_can_be_pickled_and_lets_its_base_go(tmp_path):
    base, head, _ = tiny.ernie_with_head(tmp_path)
    head.set_draft_vocab(range(0, 200, 3))
    before, alive = drafts(head), weakref.ref(base)
    assert_close(drafts(pickle.loads(pickle.dumps(head))), before)
    del base
    gc.collect()
    assert alive() is None
    assert_close(drafts(head), before)


@pytest.mark.parametrize("vocabulary", [None, range(0, tiny.VOCAB, 2)])
def test_an_edit_that_counts_no_version_leaves_no_stale_copy(tmp_path, vocabulary):
    _, head, _ = tiny.ernie_with_head(tmp_path)
    head.set_draft_int8(True)
    head.set_draft_vocab(vocabulary)
    edits = [(p, (slice(40, 44), slice(20, 23))) for p in head.parameters() if p.ndim == 2]
    for tensor, part in [*edits, (head.output, 100), (head.output, (..., 33))]:
        before = drafts(head)
        tensor.data[part] += 1
        assert_close(drafts(head), drafts(copy.deepcopy(head)))
        assert not torch.equal(drafts(head)[1], before[1])
    assert head.draft_weights() is head.draft_weights()


def test_of_a_large_matrix_a_call_reads_little_and_still_notices_a_row():
    config = replace(tiny.guessable_model()[1].config, intermediate_size=20000, draft_int8=True)
    head = mtp.Head(config, *tiny.random_hidden(2, tiny.VOCAB))
    prepared, matrix = head.draft_weights(), head.layers[0].gate_up
    matrix.data[7, 7] += 1
    assert head.draft_weights() is prepared
    matrix.data[7] += 1
    assert head.draft_weights() is not prepared
