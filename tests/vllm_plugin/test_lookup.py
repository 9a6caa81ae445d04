import pytest
import torch

from tests.vllm_plugin.plain_lookup import chosen

GUESS, VOCAB = 77, 100


def choose(device, probabilities, texts, lengths, slots, drafts, step):
    from mtp.vllm_plugin.lookup import choose_drafts

    guesses = torch.full((len(slots),), GUESS)
    tensors = guesses, probabilities, texts.int(), lengths.int(), slots, drafts, torch.tensor(step)
    return choose_drafts(*(t.to(device) for t in tensors), VOCAB).tolist()


@pytest.mark.parametrize("step", [0, 2, 9])
def test_the_longest_and_then_newest_match_is_weighed_against_the_head(triton_device, step):
    torch.manual_seed(step)
    lengths = torch.tensor([1, 2, 3, 9, 14, 40, 300, 1024, 1025, 1300])
    texts, drafts = torch.randint(3, (10, 1300)), torch.randint(3, (10, 10))
    slots, probabilities = torch.randperm(10), torch.rand(10)
    expected = [
        chosen(GUESS, chance, texts[slot, : lengths[slot]].tolist(), own[:step].tolist())
        for chance, slot, own in zip(probabilities, slots, drafts, strict=True)
    ]
    assert choose(triton_device, probabilities, texts, lengths, slots, drafts, step) == expected
    assert 0 < expected.count(GUESS) < 8


def test_padding_a_full_row_and_an_id_that_is_no_token(triton_device):
    texts = torch.tensor([[5, 6, 4, 5], [5, VOCAB, 4, 5]])
    lengths, slots = torch.tensor([6, 4]), torch.tensor([-1, 0, 1])
    drafts = torch.zeros(3, 2, dtype=torch.int64)
    found = choose(triton_device, torch.zeros(3), texts, lengths, slots, drafts, 0)
    assert found == [GUESS, 6, GUESS]
