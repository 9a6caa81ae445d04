"""The sampler's shortlist against transformers' own warpers."""

import random

import pytest
import torch
from torch.testing import assert_close
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from mtp.engine.sampler import SamplingParams, shortlist


@pytest.mark.parametrize("seed", range(60))
def test_the_same_tokens_are_left_with_the_same_chances(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    scores = 3 * torch.randn(rng.choice([3, 259, 5003]), generator=generator)
    scores[1:][
        torch.rand(len(scores) - 1, generator=generator) < rng.choice([0, 0.99])
    ] = -torch.inf
    scores = scores.mul(4).round().div(4) if seed % 2 else scores  # with ties
    temperature, top_k = rng.choice([0.05, 0.7, 2.0]), rng.choice([0, 1, 7, 50, 9000])
    top_p, min_p = rng.choice([1.0, 0.9, 0.01]), rng.choice([0.0, 0.1, 1.0])
    warped = TopKLogitsWarper(top_k or len(scores))(None, scores[None] / temperature)
    warped = TopPLogitsWarper(top_p)(None, warped) if top_p < 1 else warped
    expected = MinPLogitsWarper(min_p)(None, warped).softmax(-1)[0]
    tokens, odds = shortlist(scores.numpy(), SamplingParams(1, temperature, top_k, top_p, min_p))
    chances = torch.zeros_like(scores).index_put((torch.tensor(tokens),), torch.tensor(odds))
    if seed % 2:  # Its sort isn't stable, so any of the tokens that tie at the cut may stay.
        chances, expected = chances.sort().values, expected.sort().values
    assert_close(chances / chances.sum(), expected, atol=1e-5, rtol=1e-3)
