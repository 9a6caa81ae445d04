"""The base's greedy answers to some prompts, as batches that heads can be scored on."""

import math

import torch

from mtp.train.corpus.local import LocalGenerator
from mtp.train.corpus.shards import Microbatch, Text
from mtp.train.objective.held_out import DRAFTS


def answers(base, prompts, new_tokens):
    asked = [Text(ids, [False] * len(ids)) for ids in prompts]
    for text in LocalGenerator(base).answer(asked, new_tokens, 0.0, 0, math.inf):
        parts = torch.tensor(text.tokens), text.hidden.float(), torch.tensor(text.written)
        padded = (torch.cat([x, x.new_zeros(DRAFTS + 1, *x.shape[1:])]) for x in parts)
        yield Microbatch(*(x[None].to(base.device) for x in padded))
