import torch
from torch.testing import assert_close
from transformers import LlamaConfig

import mtp
from mtp.train.copying import copying_loss
from mtp.train.corpus import Rows
from mtp.train.loss import distillation_loss
from mtp.train.start import head_config, start_from_regression
from mtp.train.unroll import Chains
from tests import tiny

POSITIONS = torch.arange(20)[None]


def test_training_and_drafting_compute_the_same_steps(tmp_path):
    _, head, _ = tiny.ernie_with_head(tmp_path)
    tokens, hidden = tiny.random_ids(1, 20), tiny.random_hidden(1, 20)
    draft = mtp.Drafter(head).propose(tokens[:, 1:9], hidden[:, :8], 3)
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
        rows, generator = Rows(tokens, states, written == POSITIONS), torch.Generator()
        return distillation_loss(head, rows, POSITIONS, torch.arange(50), generator.manual_seed(0))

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
    start_from_regression(head, [Rows(texts[1:], codes[texts[1:]], texts[1:] >= 0)])

    chains = Chains(head, texts[:1], codes[texts[:1]], torch.arange(40)[None])
    starts = torch.arange(19, 37)
    chains.step(starts[None])
    copying = chains.attention[:, :, 0]
    assert (copying[0].argmax(-1) == starts - 19).float().mean() > 0.9
    wrong = chains.precedents().roll(1, -1)
    assert (copying_loss(copying, chains.precedents()) < copying_loss(copying, wrong)).all()
