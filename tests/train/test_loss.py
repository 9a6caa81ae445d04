from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from transformers import LlamaConfig

import mtp
from mtp.train.corpus.shards import Microbatch
from mtp.train.objective import held_out
from mtp.train.objective.copying import copying_loss
from mtp.train.objective.held_out import Score, measure, verdict
from mtp.train.objective.loss import distillation_loss
from mtp.train.objective.regression import start_from_regression
from mtp.train.objective.unroll import Chains
from mtp.train.recipe import Recipe
from mtp.train.start import head_config
from tests import tiny

POSITIONS = torch.arange(20)[None]


@pytest.mark.parametrize("before_norm", [False, True])
def test_training_and_drafting_compute_the_same_steps(tmp_path, before_norm):
    _, head, _ = tiny.ernie_with_head(tmp_path)
    tokens, hidden = tiny.random_ids(1, 20), tiny.random_hidden(1, 20)
    draft = mtp.Drafter(head).propose(tokens[:, 1:9], hidden[:, :8], 3)
    if before_norm:  # The corpus has what the base's final norm made of those states.
        gain = torch.linspace(0.2, 3, tiny.HIDDEN)
        weights, hidden = (
            head.state_dict() | {"base_gain": gain},
            torch.rms_norm(hidden, [64], gain),
        )
        head = mtp.Head(replace(head.config, hidden_before_norm=True), head.embeddings, head.output)
        head.load_state_dict(weights)
    tokens[:, 9:12] = draft.tokens
    chains = Chains(head, tokens, hidden, POSITIONS)
    # The chain from entry 7 is followed while the others are reordered and dropped.
    for step, (keep, place) in enumerate([([12, 7, 3], 1), ([1, 2], 0), ([0], 0)]):
        best = head.logits(chains.step(torch.tensor([keep]))[0, place]).softmax(-1).max(-1)
        assert best.indices == draft.tokens[0, step]
        assert_close(best.values, draft.confidence[0, step])


def test_a_position_carries_loss_when_the_token_it_predicts_was_written(tmp_path):
    _, head, _ = tiny.ernie_with_head(tmp_path)
    tokens, hidden = tiny.random_ids(1, 20), tiny.random_hidden(1, 20)

    def loss(written, changed=None):
        states = hidden.clone()
        if changed is not None:  # Trading two states keeps the batch's statistics.
            states[0, [changed, 19]] = hidden[0, [19, changed]]
        rows, generator = Microbatch(tokens, states, written == POSITIONS), torch.Generator()
        return distillation_loss(
            head, rows, POSITIONS, torch.arange(50), Recipe(), generator.manual_seed(0)
        )

    assert loss(written=-1) == 0
    # Token 10 comes from state 9, which is therefore the target. Later states play no part.
    assert not torch.isclose(loss(10, changed=9), loss(10))
    assert_close(loss(10, changed=10), loss(10))


def test_precedents_are_the_visible_entries_with_the_same_two_tokens(tmp_path):
    _, head, _ = tiny.ernie_with_head(tmp_path)
    tokens = torch.tensor([[5, 6, 7, 6, 8, 5, 6, 7, 5, 6, 7]])
    chains = Chains(head, tokens, tiny.random_hidden(1, 11), POSITIONS[:, :11])
    chains.step(torch.tensor([[4]]))  # It takes 5 and should draft 6.
    assert chains.precedents()[0, 0].nonzero().flatten().tolist() == [0]
    chains.step(torch.tensor([[0]]))  # It takes 6 and should draft 7.
    assert chains.precedents()[0, 0].nonzero().flatten().tolist() == [1]


def test_a_new_head_attends_to_what_followed_its_token_before():
    """The states tell their own token and nothing else, so only attention can know the next."""
    generator = torch.Generator().manual_seed(0)
    embeddings, codes = torch.randn(2, 60, 128, generator=generator)
    sizes = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    head = mtp.Head(
        head_config(LlamaConfig(intermediate_size=8, **sizes), 60, 128), *[embeddings] * 2
    )
    texts = torch.rand(65, 60, generator=generator).argsort()[:, :20].repeat(1, 2)
    start_from_regression(head, [Microbatch(texts[1:], codes[texts[1:]], texts[1:] >= 0)])

    chains = Chains(head, texts[:1], codes[texts[:1]], torch.arange(40)[None])
    starts = torch.arange(19, 37)
    chains.step(starts[None])
    copying = chains.first_heads_attention()
    assert (copying[0].argmax(-1) == starts - 19).float().mean() > 0.9
    wrong = chains.precedents().roll(1, -1)
    assert (copying_loss(copying, chains.precedents()) < copying_loss(copying, wrong)).all()


@pytest.mark.parametrize("vocab", [None, range(0, tiny.VOCAB, 2)])
def test_held_out_passes_are_those_that_decoding_takes(vocab, monkeypatch):
    monkeypatch.setattr(held_out, "_VOCABULARY_CHUNK", 100)
    base, head = tiny.guessable_model()
    head.set_draft_vocab(vocab and list(vocab))
    outs = [
        mtp.generate(base, head, tiny.random_ids(1, n), 3, lookup=False, max_new_tokens=50 - n)
        for n in (5, 9, 20)
    ]
    tokens = torch.nn.functional.pad(torch.cat([out.sequences for out in outs]), (0, 4))
    written = (torch.arange(54) >= torch.tensor([[5], [9], [20]])) & (torch.arange(54) < 50)
    (score,) = measure([head], [Microbatch(tokens, base.model(tokens)[0].detach(), written)])
    assert score.passes == [out.stats.passes for out in outs]
    assert score.tokens == sum(out.stats.new_tokens for out in outs) > 1.1 * sum(score.passes)


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ([90, 92, 88, 91], "gain"),
        ([99, 99, 99, 99], "unclear"),  # too small
        ([60, 110, 105, 100], "unclear"),  # too uneven
        ([50, 50], "unclear"),  # too few
        ([100, 100, 99, 101], "none"),
    ],
)
def test_the_verdict(after, expected):
    before = Score(tokens=1000, passes=[100] * len(after))
    assert verdict(before, Score(tokens=1000, passes=after)) == expected
