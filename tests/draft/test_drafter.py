import copy
import random
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import mtp
from mtp.draft.step import DraftSampling, Entries, FusedStep, Levels, search
from mtp.head.draft_weights import prepare_weights
from tests import reference, tiny


@pytest.fixture
def captures(monkeypatch):
    """Have drafters replay graphs, as on a GPU, and list their captures."""
    functions = []

    def capture(function, device):
        functions.append(function)
        return tiny.replaying_capture(function, device)

    monkeypatch.setattr("mtp.draft.head.capture_for", lambda _: capture)
    return functions


def follow_ragged_texts(drafter, tensors, device="cpu", rounds=8, **conventions):
    """Grow three texts by uneven amounts, and compare every draft with the reference's."""
    rng = random.Random(0)
    texts = [[] for _ in range(3)]
    for turn in range(rounds):
        count, k = (6, 3) if turn == 0 else (rng.randint(1, 4), rng.randint(0, 4))
        ids, hidden = tiny.random_ids(3, count, seed=turn), tiny.random_hidden(3, count, seed=turn)
        mask = torch.tensor([[rng.random() < 0.6 for _ in range(count)] for _ in texts])
        mask[:, 0] |= turn == 0
        if turn == 4:
            drafter.reset([1])
            texts[1], mask[1, 0] = [], True
        if turn % 3 == 2:
            mask[:] = True
        hidden[~mask] = torch.nan
        given = None if mask.all() else mask.to(device)
        draft = drafter.propose(ids.to(device), hidden.to(device), k, given)
        assert draft.probs is None
        for row, text in enumerate(texts):
            text += zip(ids[row, mask[row]], hidden[row, mask[row]], strict=True)
            entries = map(torch.stack, zip(*text, strict=True))
            tokens, confidence = reference.drafts(tensors, *entries, k, **conventions)
            assert draft.tokens[row].tolist() == tokens
            assert draft.confidence[row].tolist() == pytest.approx(confidence, rel=1e-3)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("convention", ["ernie", "vllm-legacy"])
@pytest.mark.parametrize("layers", [1, 3])
def test_drafts_match_the_reference(tmp_path, backend, convention, layers):
    _, head, tensors = tiny.ernie_with_head(
        tmp_path, layers, backend=backend, convention=convention
    )
    follow_ragged_texts(mtp.Drafter(head), tensors, layers=layers, legacy=convention != "ernie")


@pytest.mark.slow
def test_triton_drafts_match_the_reference(tmp_path, triton_device):
    """On a GPU, this also goes through real CUDA graphs."""
    base, _, tensors = tiny.ernie_with_head(tmp_path)
    head = mtp.load_head(base.to(triton_device), backend="triton")
    follow_ragged_texts(
        mtp.Drafter(head), tensors, triton_device, rounds=8 if triton_device == "cuda" else 3
    )


@pytest.mark.parametrize("layers", [1, 2])
def test_static_buffers_give_the_same_drafts(tmp_path, layers, captures):
    _, head, tensors = tiny.ernie_with_head(tmp_path, layers, backend="torch")
    follow_ragged_texts(mtp.Drafter(head), tensors, rounds=16, layers=layers)
    assert 0 < len(captures) < 16


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_drafts_only_from_the_draft_vocabulary(tmp_path, backend):
    _, head, tensors = tiny.ernie_with_head(tmp_path, backend=backend)
    mtp.Drafter(head)  # What this prepared must not outlive the change.
    allowed = torch.arange(5, tiny.VOCAB, 7)
    head.set_draft_vocab(allowed)
    follow_ragged_texts(mtp.Drafter(head), tensors, allowed=allowed)


@pytest.mark.parametrize("graphs", [False, True])
def test_one_row_survives_the_growth_of_the_cache(tmp_path, graphs, request):
    if graphs:
        request.getfixturevalue("captures")
    _, head, tensors = tiny.ernie_with_head(tmp_path)
    ids, hidden = tiny.random_ids(1, 520), tiny.random_hidden(1, 520)
    drafter = mtp.Drafter(head)
    for start, stop in [(0, 500), *((i, i + 2) for i in range(500, 520, 2))]:
        draft = drafter.propose(ids[:, start:stop], hidden[:, start:stop], 3)
    tokens, confidence = reference.drafts(tensors, ids[0], hidden[0], 3)
    assert draft.tokens[0].tolist() == tokens
    assert draft.confidence[0].tolist() == pytest.approx(confidence, rel=1e-3)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("rows", [30, 40])
def test_int8_drafts_stay_close(tmp_path, backend, rows):
    _, head, _ = tiny.ernie_with_head(tmp_path, backend=backend)
    entries = tiny.random_ids(rows, 1), tiny.random_hidden(rows, 1)
    exact = mtp.Drafter(head).propose(*entries, 1)
    head.set_draft_int8(True)
    rounded = mtp.Drafter(head).propose(*entries, 1)
    assert (rounded.tokens == exact.tokens).float().mean() >= 0.9
    assert_close(rounded.confidence, exact.confidence, rtol=0.1, atol=0)
    assert not torch.equal(rounded.confidence, exact.confidence)


def test_triton_and_torch_draft_the_same_with_fewer_bytes(tmp_path, triton_device):
    base, _, _ = tiny.ernie_with_head(tmp_path)
    entries = tiny.random_ids(1, 3).to(triton_device), tiny.random_hidden(1, 3).to(triton_device)
    drafts = []
    for backend in ("triton", "torch"):
        head = mtp.load_head(base.to(triton_device), backend=backend)
        head.set_draft_int8(True)
        head.set_draft_vocab(range(0, tiny.VOCAB, 3))
        drafts.append(mtp.Drafter(head).propose(*entries, 3))
    assert torch.equal(drafts[0].tokens, drafts[1].tokens)
    assert_close(drafts[0].confidence, drafts[1].confidence, rtol=1e-3, atol=0)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_drafts_follow_biases_scales_and_caps(backend):
    config = replace(
        tiny.guessable_model()[1].config,
        qkv_bias=True,
        embedding_scale=0.01,
        logit_scale=0.3,
        logit_cap=4.0,
    )
    head = mtp.Head(config, *tiny.random_hidden(2, tiny.VOCAB), backend=backend)
    head.layers[0].qkv_bias.normal_()
    entries = tiny.random_ids(2, 5), tiny.random_hidden(2, 5, seed=1)
    expected = head.logits(head(*entries)[:, -1:]).softmax(-1).max(-1)
    draft = mtp.Drafter(head).propose(*entries, 1)
    assert torch.equal(draft.tokens, expected.indices)
    assert_close(draft.confidence, expected.values)


@pytest.mark.parametrize("width", [1, 4])
def test_a_search_never_reads_a_value_on_the_host(triton_device, width):
    """Fake tensors have no values, so any synchronisation raises."""
    config = tiny.guessable_model()[1].config
    with FakeTensorMode():
        matrix = torch.empty(tiny.VOCAB, tiny.HIDDEN, device=triton_device)
        head = mtp.Head(config, matrix, matrix, backend="triton")
        step = FusedStep(prepare_weights(head), "triton", 2)
        step.reserve(64)
        ids = torch.zeros(2, 4, dtype=torch.long, device=triton_device)
        entries = Entries(ids, torch.empty(2, 4, tiny.HIDDEN, device=triton_device), ids)
        beam = search(step, None, entries, DraftSampling(6), 3, width)
    assert beam.tokens.shape == (2, 1 + 2 * width, 6)


def test_a_further_draft_takes_nine_kernels_and_two_small_launches(tmp_path, launches):
    class CountTorch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            if operation.namespace == "aten" and not operation.is_view:
                torch_launches.append(operation)
            return operation(*args, **(kwargs or {}))

    _, head, _ = tiny.ernie_with_head(tmp_path, backend="triton")
    step, torch_launches = FusedStep(head.draft_weights(), "triton", 1), []
    step.reserve(512)
    entries = Entries(tiny.random_ids(1, 1), tiny.random_hidden(1, 1), torch.tensor([[0]]))
    levels = Levels(step, entries, DraftSampling(1))
    launches.clear()
    with CountTorch():
        levels.descend(levels.picks.tokens[..., 0], None)
    expected = [torch.ops.aten.add.Tensor, torch.ops.aten.embedding.default]
    assert (len(launches), torch_launches) == (9, expected)


def test_a_new_drafter_sees_weights_that_were_written_without_a_trace(tmp_path):
    _, head, _ = tiny.ernie_with_head(tmp_path)
    head.set_draft_int8(True)
    entries = tiny.random_ids(2, 3), tiny.random_hidden(2, 3)
    mtp.Drafter(head)
    head.layers[0].projection.data.neg_()
    expected = mtp.Drafter(copy.deepcopy(head)).propose(*entries, 2)
    assert torch.equal(mtp.Drafter(head).propose(*entries, 2).tokens, expected.tokens)


def test_names_bad_calls_and_stays_usable():
    drafter = mtp.Drafter(tiny.guessable_model()[1])
    ids, hidden = tiny.random_ids(2, 3), tiny.random_hidden(2, 3)
    with pytest.raises(ValueError, match="nothing to draft from"):
        drafter.propose(ids[:, :0], hidden[:, :0], 1)
    first = drafter.propose(ids, hidden, 2)
    with pytest.raises(ValueError, match="k must be"):
        drafter.propose(ids, hidden, -1)
    with pytest.raises(ValueError, match="must be integers"):
        drafter.propose(ids.float(), hidden, 1)
    with pytest.raises(ValueError, match="from 0 to 259"):
        drafter.propose(ids + tiny.VOCAB, hidden, 1)
    with pytest.raises(ValueError, match="rows must be from 0 to 1"):
        drafter.reset([2])
    with pytest.raises(ValueError, match=r"call reset\(\)"):
        drafter.propose(ids[:1], hidden[:1], 1)
    assert_close(drafter.propose(ids[:, :0], hidden[:, :0], 2).confidence, first.confidence)
    drafter.reset()
    assert_close(drafter.propose(ids[:1], hidden[:1], 2).confidence, first.confidence[:1])
