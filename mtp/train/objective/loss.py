"""Distilling the base into a head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp.head.module import Head
from mtp.train.corpus.shards import Microbatch
from mtp.train.objective.copying import copying_loss
from mtp.train.objective.unroll import Chains, take
from mtp.train.recipe import Recipe


def distillation_loss(
    head: Head,
    batch: Microbatch,
    positions: Tensor,
    frequent: Tensor,
    recipe: Recipe,
    generator: torch.Generator,
) -> Tensor:
    """Return the mean loss per draft.

    Logits cover only the `frequent` tokens and the batch's own, never the whole vocabulary.
    """
    length, steps = batch.tokens.shape[1], len(recipe.step_shares)
    candidates = head.output[torch.cat([frequent, batch.tokens.flatten()]).unique()].float()

    def logits(states: Tensor) -> Tensor:
        return head.config.scale_logits(F.linear(states, candidates))

    # A channel's error counts by how much that channel moves the logits.
    importance = (candidates - candidates.mean(0)).square().mean(0)  # `var` is slow down columns.
    importance = importance / (importance @ batch.hidden.var(dim=(0, 1))).clamp(min=1e-6)
    chains = Chains(head, batch.tokens, batch.hidden, positions)
    # A chain needs a token to predict at each of its steps.
    alive = chains.starts < length - 1 - steps
    right = torch.ones_like(alive)
    total, count = batch.hidden.new_zeros(()), batch.hidden.new_zeros(())
    for step, share in enumerate(recipe.step_shares):
        supervised = alive & take(batch.written, (chains.starts + step + 2).clamp(max=length - 1))
        noise = torch.rand(alive.shape, generator=generator).to(alive.device)
        priority = 4.0 * alive + 2.0 * supervised + right + noise
        keep = priority.topk(max(1, int(share * (length - 1 - steps)))).indices
        alive, supervised = take(alive, keep), take(supervised, keep)
        output = chains.step(keep)
        target = take(batch.hidden, chains.starts + step + 1)
        teacher = (logits(target) / recipe.teacher_temperature).softmax(-1)
        log_probs = logits(output).log_softmax(-1)
        distance = (output - target).square() @ importance
        loss = recipe.state_weight * distance - (teacher * log_probs).sum(-1)
        if recipe.copying_weight:
            found = copying_loss(chains.first_heads_attention(), chains.precedents())
            loss = loss + recipe.copying_weight * found
        total = total + (loss * supervised).sum()
        count = count + supervised.sum()
        right = take(right, keep) & (log_probs.argmax(-1) == teacher.argmax(-1))
    return total / count.clamp(min=1)
