import torch
from torch.testing import assert_close

import mtp
from mtp.train.corpus import Rows
from mtp.train.loss import distillation_loss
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
