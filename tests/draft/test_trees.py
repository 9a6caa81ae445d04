"""What trees hold, and what they gain."""

from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import mtp
from mtp.draft.step import DraftSampling, FusedStep
from mtp.draft.stepwise import StepProposer
from tests import bases, reference, tiny

PROMPT = tiny.random_ids(1, 9)


def expected_guesses(tensors, tokens, hidden, branch):
    """Feed the reference its own states down one branch, with no cache and no siblings."""
    states = reference.layer_output(tensors, tokens, hidden)
    for token in branch:
        tokens = torch.cat([tokens, torch.tensor([token])])
        hidden = torch.cat([hidden.double(), states[-1:]])
        states = reference.layer_output(tensors, tokens, hidden)
    return (tensors["model.embed_tokens.weight"].double() @ states[-1]).softmax(-1).topk(3)


@pytest.mark.parametrize("way", ["cpu", "torch", "graphs", "triton"])
@pytest.mark.parametrize("lengths", [(3, 8), (49, 32)])
def test_guesses_at_every_node_match_the_reference(tmp_path, way, lengths, request, monkeypatch):
    monkeypatch.setattr("mtp.draft.unread._PIECE", 48)  # The longer texts are read in pieces.
    device = request.getfixturevalue("triton_device") if way == "triton" else "cpu"
    _, head, tensors = tiny.ernie_with_head(tmp_path)
    texts = [(tiny.random_ids(n, seed=n), tiny.random_hidden(n, seed=n)) for n in lengths]
    rows = {
        row: SimpleNamespace(tokens=tokens.tolist(), states=[*hidden.to(device)], observed=0)
        for row, (tokens, hidden) in zip((0, 2), texts, strict=True)
    }  # A row between them is free.
    step = FusedStep(head.to(device).draft_weights(), "torch" if way == "graphs" else way, 1)
    proposer = StepProposer(step, tiny.replaying_capture if way == "graphs" else None)
    with torch.inference_mode():
        proposer.start(rows, DraftSampling(3), 4, 2)
        for depth, widths in enumerate([] if way == "graphs" else [(1, 1), (3, 1), (2, 3)]):
            level = [
                [
                    (*b, t)
                    for (r, b), g in proposer.known.items()
                    if (r, len(b)) == (row, depth)
                    for t, _ in g
                ]
                for row in rows
            ]
            parts = zip(rows, level, widths, strict=True)
            proposer.descend([(row, b) for row, some, width in parts for b in some[::-1][:width]])
    assert len(proposer.known) >= 13
    assert max(len(branch) for _, branch in proposer.known) == 3
    for (row, branch), guesses in proposer.known.items():
        chances, tokens = expected_guesses(tensors, *texts[row // 2], branch)
        assert [token for token, _ in guesses] == tokens.tolist()
        assert_close([chance for _, chance in guesses], chances.tolist(), rtol=1e-3, atol=0)


@pytest.mark.parametrize("target", ["fused", "general"])
def test_text_is_equal_and_gains_follow_the_head_from_useless_to_nearly_perfect(target):
    gains = []
    for quality in ("useless", "fair", "nearly perfect"):
        base, head = tiny.guessable_model()
        if quality == "useless":
            head.layers[0].projection.normal_()
        # The layers disturb the head's rule. Branches gain where its first guess is often wrong.
        disturbance = 0.02 if quality == "nearly perfect" else 2.0
        for layer in base.model.layers:
            layer.self_attn.o_proj.weight.data.mul_(disturbance)
            layer.mlp.down_proj.weight.data.mul_(disturbance)
        base, options = bases.on_target(target, base), {"lookup": False, "max_new_tokens": 90}
        chain = mtp.generate(base, head, PROMPT, 24, **options)
        tree = mtp.generate(base, head, PROMPT, tree_size=24, **options)
        assert tree.stats.target == target
        for out in (chain, tree, mtp.generate(base, head, PROMPT, **options)):
            assert torch.equal(out.sequences, base.generate(PROMPT, max_new_tokens=90))
        gains.append((chain.stats.tokens_per_pass, tree.stats.tokens_per_pass))
    (_, useless), (fair_chain, fair), (perfect_chain, _) = gains
    assert useless < 1.2 < fair_chain < fair < 6 < perfect_chain


@pytest.mark.parametrize("size", [0, 1, 5, 40])
def test_a_pass_verifies_as_many_drafts_as_asked_and_counts_by_depth(size):
    base, head = tiny.guessable_model()
    widths = []
    base.model.norm.register_forward_hook(lambda _, __, out: widths.append(out.shape[1]))
    stats = mtp.generate(base, head, PROMPT, tree_size=size, max_new_tokens=60).stats
    assert max(widths[1 - stats.passes :]) == size + 1
    assert stats.new_tokens == stats.passes + sum(stats.accepted)
    # Every pass offers a first draft, except one that has room for only the last token.
    assert sum(stats.drafted[:1]) in ((stats.passes - 1, stats.passes - 2) if size else (0,))
    assert all(
        later <= earlier for later, earlier in zip(stats.drafted[1:], stats.accepted, strict=False)
    )
    assert sum(stats.drafted_by_source.values()) == sum(stats.drafted)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tree_size": 4, "num_draft_tokens": 4}, "give only one"),
        ({"tree_size": -1}, "from 0 to 255"),
        ({"tree_size": 10**9}, "from 0 to 255"),
        ({"tree_size": 2.0}, "tree_size must be"),
    ],
)
def test_bad_sizes_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        mtp.decoder(None, **options)
