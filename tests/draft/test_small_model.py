"""A smaller model's guesses, against its own plain forward at every node."""

import copy

import pytest
import torch
from torch.testing import assert_close

import mtp
from mtp.draft.small_model import SmallModel, SmallModelProposer
from mtp.draft.tree import Drafting, TreeBuilder
from mtp.engine.engine import Engine
from mtp.engine.prefix_cache import PrefixCache
from tests import bases, tiny
from tests.engine.test_engine import ask, finish, ids
from tests.generation.test_against_plain import Meddler, padded

KINDS = {
    "llama": {},
    "mistral": {"sliding_window": 9},
    "gpt2": {},
    "qwen3_5_text": bases.QWEN_HYBRID,
}


@pytest.fixture
def compared(monkeypatch):
    """Check every guess of every round, and list the depths of their nodes."""
    depths, build = [], TreeBuilder.build

    def checking(builder, limits):
        trees, proposer = build(builder, limits), builder._proposers[0]
        for (row, branch), guesses in proposer.known.items():
            model, text = proposer._model, [*builder._rows[row].tokens, *branch]
            known = [token if token < model.config.vocab_size else 0 for token in text]
            logits = model(torch.tensor([known])).logits[0, -1, : tiny.VOCAB]
            assert_close(
                torch.tensor([p for _, p in guesses]),
                logits.softmax(0).topk(8).values,
                rtol=1e-3,
                atol=0,
            )
            assert guesses[0][0] == logits.argmax()
            depths.append(len(branch))
        return trees

    monkeypatch.setattr(TreeBuilder, "build", checking)
    return depths


def sibling(base, vocabulary=tiny.VOCAB):
    small = copy.deepcopy(base)
    for parameter in small.parameters():
        parameter.data += 0.003 * torch.randn_like(parameter)
    small.resize_token_embeddings(vocabulary, mean_resizing=False)
    return SmallModel(small, tiny.VOCAB)


@pytest.mark.parametrize("kind", KINDS)
def test_guesses_hold_in_a_batch_whose_rows_go_back(kind, compared):
    base = tiny.guessable_model(kind, **KINDS[kind])[0]
    small, options = sibling(base), padded([3, 40]) | {"max_new_tokens": 14, "pad_token_id": 0}
    torch.manual_seed(0)
    out = mtp.generate(base, small, tree_size=5, logits_processor=[Meddler()], **options)
    torch.manual_seed(0)
    assert torch.equal(out.sequences, base.generate(logits_processor=[Meddler()], **options))
    assert max(compared) > 0 < out.stats.accepted_by_source["head"]


@pytest.mark.parametrize("vocabulary", [tiny.VOCAB - 40, tiny.VOCAB + 12])
def test_vocabularies_may_differ_at_their_ends(vocabulary, compared):
    base, prompt = tiny.guessable_model()[0], torch.tensor([[5, tiny.VOCAB - 1, 7]])
    out = mtp.generate(base, sibling(base, vocabulary), prompt, 3, max_new_tokens=20)
    assert torch.equal(out.sequences, base.generate(prompt, max_new_tokens=20))
    assert out.stats.tokens_per_pass > 1.5
    assert max(compared) == 2


def test_a_twin_foresees_every_draw():
    base, options = tiny.guessable_model()[0], {"do_sample": True, "top_k": 0, "max_new_tokens": 21}
    torch.manual_seed(0)
    twin = SmallModel(copy.deepcopy(base), tiny.VOCAB)
    out = mtp.generate(base, twin, tiny.random_ids(1, 5), 3, lookup=False, **options)
    torch.manual_seed(0)
    assert torch.equal(out.sequences, base.generate(tiny.random_ids(1, 5), **options))
    assert out.stats.accepted == out.stats.drafted == [5, 5, 5]


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_a_servers_rows_come_and_go_and_a_next_turn_reads_only_what_is_new(
    kind, compared, monkeypatch
):
    base = tiny.guessable_model(kind, **KINDS[kind])[0]
    engine = Engine(base, Drafting(sibling(base), 3), PrefixCache(), 2)
    first, *_ = finish(engine, *(ask(ids(n, n), max_tokens=n // 5) for n in (60, 20, 30)))
    restored, restore = [], SmallModelProposer.restore

    def noting(proposer, row, saved):
        restored.append(saved.length)
        restore(proposer, row, saved)

    monkeypatch.setattr(SmallModelProposer, "restore", noting)
    count = len(compared)
    finish(engine, ask(ids(60, 60) + first.samplers[0].tokens + ids(40)))
    assert restored[0] >= 60
    assert len(compared) > count > 0


def test_past_its_own_context_it_leaves_the_base_alone():
    base, small = (tiny.guessable_model("gpt2", max_position_embeddings=n)[0] for n in (64, 16))
    with pytest.warns(UserWarning, match="reads only 16 tokens"):
        out = mtp.generate(
            base, SmallModel(small, tiny.VOCAB), tiny.random_ids(1, 9), 4, max_new_tokens=30
        )
    assert torch.equal(out.sequences, base.generate(tiny.random_ids(1, 9), max_new_tokens=30))
    assert out.stats.drafted_by_source["head"] > 0
