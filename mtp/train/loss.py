"""Distilling the base into a head, and scoring the head on held-out text."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp.head.module import Head
from mtp.train.copying import copying_loss
from mtp.train.corpus import Rows
from mtp.train.start import ROPE_THETA
from mtp.train.unroll import Chains, take

# For each draft step, the share of a row's positions that it trains on. A later draft matters
# only where the earlier ones were right, so most chains can be dropped.
STEP_SHARES = (0.75, 0.25, 0.125)
# A draft is right only if it is the base's choice, so the likeliest tokens get extra weight.
TEACHER_TEMPERATURE = 0.7
# Predicting the base's next state also teaches the tokens that are too rare to be candidates.
STATE_WEIGHT = 2.0
COPYING_WEIGHT = 0.3


def distillation_loss(
    head: Head,
    rows: Rows,
    positions: Tensor,
    frequent: Tensor,
    generator: torch.Generator,
) -> Tensor:
    """Return the mean loss per draft.

    Logits cover only the `frequent` tokens and the batch's own, never the whole vocabulary.
    """
    length = rows.tokens.shape[1]
    candidates = head.output[torch.cat([frequent, rows.tokens.flatten()]).unique()]

    def logits(states: Tensor) -> Tensor:
        return head.config.scale_logits(F.linear(states, candidates))

    # Other heads have no attention that was started to copy, and steering theirs would harm it.
    copies = head.config.rope_parameters["rope_theta"] == ROPE_THETA
    # A channel's error counts by how much that channel moves the logits.
    importance = candidates.var(0)
    importance = importance / (importance @ rows.hidden.var(dim=(0, 1))).clamp(min=1e-6)
    chains = Chains(head, rows.tokens, rows.hidden, positions)
    # A chain needs a token to predict at each of its steps.
    alive = chains.starts < length - 1 - len(STEP_SHARES)
    right = torch.ones_like(alive)
    total, count = rows.hidden.new_zeros(()), rows.hidden.new_zeros(())
    for step, share in enumerate(STEP_SHARES):
        supervised = alive & take(rows.written, (chains.starts + step + 2).clamp(max=length - 1))
        noise = torch.rand(alive.shape, generator=generator).to(alive.device)
        priority = 4.0 * alive + 2.0 * supervised + right + noise
        keep = priority.topk(max(1, int(share * (length - 1 - len(STEP_SHARES))))).indices
        alive, supervised = take(alive, keep), take(supervised, keep)
        output = chains.step(keep)
        target = take(rows.hidden, chains.starts + step + 1)
        teacher = (logits(target) / TEACHER_TEMPERATURE).softmax(-1)
        log_probs = logits(output).log_softmax(-1)
        distance = (output - target).square() @ importance
        loss = STATE_WEIGHT * distance - (teacher * log_probs).sum(-1)
        if copies:
            found = copying_loss(chains.attention[:, :, 0], chains.precedents())
            loss = loss + COPYING_WEIGHT * found
        total = total + (loss * supervised).sum()
        count = count + supervised.sum()
        right = take(right, keep) & (log_probs.argmax(-1) == teacher.argmax(-1))
    return total / count.clamp(min=1)


@torch.no_grad()
def count_right_drafts(head: Head, rows: Rows) -> tuple[Tensor, Tensor]:
    """Per draft step, count the chains that got that far, and those whose draft was right.

    A chain goes on while its drafts are both the base's greedy choice and the text's token.
    """
    batch, length = rows.tokens.shape
    index = torch.arange(length, device=rows.tokens.device).expand(batch, -1)
    chains = Chains(head, rows.tokens, rows.hidden, index)
    keep = index[:, : length - 1 - len(STEP_SHARES)]
    best = head.logits(rows.hidden).argmax(-1)
    alive = torch.ones_like(keep, dtype=torch.bool)
    tried, right = [], []
    for step in range(len(STEP_SHARES)):
        drafts = head.logits(chains.step(keep)).argmax(-1)
        alive = alive & take(rows.written, keep + step + 2)
        tried.append(alive.sum())
        alive = alive & (drafts == take(best, keep + step + 1))
        right.append(alive.sum())
        alive = alive & (drafts == take(rows.tokens, keep + step + 2))
    return torch.stack(tried), torch.stack(right)
