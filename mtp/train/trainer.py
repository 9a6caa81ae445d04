"""Optimiser steps on a corpus."""

import math
import time
from typing import Any

import torch
from torch import Tensor

from mtp.head.module import Head
from mtp.head.vocabulary import most_frequent
from mtp.train.hardware import fast_dtype, products_in
from mtp.train.loss import distillation_loss
from mtp.train.muon import Muon
from mtp.train.pieces import PIECE_TOKENS, Pieces
from mtp.train.start import start_from_regression
from mtp.train.team import Team

LEARNING_RATE = 3e-3
# For a head that is already trained, which full steps would undo before they repaired it.
REPAIR_LEARNING_RATE = 6e-4
WEIGHT_DECAY = 0.1
BATCH_TOKENS = 3072
CANDIDATE_TOKENS = 4096
START_TOKENS = 36_000
WARMUP_STEPS = 10
DECAY_SHARE = 0.7  # The learning rate falls to zero over this last part of the run.
LONGEST_JUMP = 2048


class Trainer:
    """A piece's loss depends only on the seed and its place in the order.

    So a resumed run is the same run, and it doesn't matter which process takes which piece.
    """

    def __init__(
        self, head: Head, pieces: Pieces, epochs: int, seed: int, team: Team, is_repair: bool
    ) -> None:
        self.head = head.requires_grad_(True)
        self.dtype = fast_dtype(head.output.device)
        self.steps_done = self.tokens_done = self._pieces_done = 0
        self.share_done = 0.0  # of the learning rate's schedule
        self._pieces, self._seed, self._team = pieces, seed, team
        self._total_pieces = epochs * len(pieces)
        self._batch_pieces = math.ceil(BATCH_TOKENS / PIECE_TOKENS / team.size) * team.size

        self.token_counts = pieces.token_counts(head.config.vocab_size)
        frequent = most_frequent(self.token_counts, CANDIDATE_TOKENS)
        self.frequent = frequent.token_ids.to(head.output.device)
        self._is_repair = is_repair
        self._rate = REPAIR_LEARNING_RATE if is_repair else LEARNING_RATE
        matrices = [p for p in head.parameters() if p.ndim == 2]
        gains = [p for p in head.parameters() if p.ndim == 1]
        self._optimizers = (
            Muon(matrices, self._rate, WEIGHT_DECAY),
            torch.optim.AdamW(gains, self._rate, betas=(0.9, 0.95), weight_decay=0.0),
        )

    @property
    def steps_left(self) -> int:
        """Until the last epoch ends."""
        return max(1, math.ceil((self._total_pieces - self._pieces_done) / self._batch_pieces))

    def start(self, deadline: float = math.inf) -> None:
        """Give a new head its first weights, from the pieces that can be read by `deadline`."""
        if self._team.leads and not self._is_repair:
            sample, tokens = [], 0
            for serial in range(len(self._pieces)):
                sample.append(self._pieces.training(serial))
                tokens += sample[-1].tokens.numel()
                if tokens >= START_TOKENS or time.monotonic() >= deadline:
                    break
            start_from_regression(self.head, sample)
        self._team.copy_from_leader(self.head.parameters())

    def step(self, steps_left: int) -> float:
        """Train on the next batch, as one of `steps_left` more, and return its loss."""
        first = self._pieces_done
        batch = range(first, max(first + 1, min(first + self._batch_pieces, self._total_pieces)))
        sums = self.head.output.new_zeros(2)  # the loss, and the tokens
        for serial in batch[self._team.rank :: self._team.size]:
            rows = self._pieces.training(serial)
            generator = torch.Generator().manual_seed(hash((self._seed, serial)))
            positions = _jumping_positions(rows.tokens, generator)
            with products_in(self.dtype, sums.device):
                loss = distillation_loss(self.head, rows, positions, self.frequent, generator)
            (loss / len(batch)).backward()
            sums[0] += loss.detach() / len(batch)
            sums[1] += rows.tokens.numel()
        parameters = list(self.head.parameters())
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        self._team.add_up([sums, *gradients])
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        if not (torch.nn.utils.clip_grad_norm_(parameters, 1.0) + sums[0]).isfinite():
            raise FloatingPointError(
                f"the loss is not finite at step {self.steps_done + 1}, and nothing of that step "
                "was saved; if the base ran in float16, start a new run with --dtype bfloat16 or "
                "float32, and otherwise with another --seed"
            )
        warmup, decay = (self.steps_done + 1) / WARMUP_STEPS, (1 - self.share_done) / DECAY_SHARE
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = self._rate * min(1.0, warmup, decay)
            optimizer.step()
            optimizer.zero_grad()
        self.steps_done, self._pieces_done = self.steps_done + 1, batch.stop
        self.tokens_done += int(sums[1])
        self.share_done = 1 - (1 - self.share_done) * (1 - 1 / steps_left)
        return float(sums[0])

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps_done": self.steps_done,
            "tokens_done": self.tokens_done,
            "pieces_done": self._pieces_done,
            "share_done": self.share_done,
            "head": self.head.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        # Run format 1 counted only steps, of four pieces each.
        self.steps_done = state["steps_done"]
        self._pieces_done = state.get("pieces_done", 4 * self.steps_done)
        self.tokens_done = state.get("tokens_done", self._pieces_done * PIECE_TOKENS)
        by_steps = self.steps_done / math.ceil(self._total_pieces / 4)
        self.share_done = state.get("share_done", by_steps)
        self.head.load_state_dict(state["head"])
        for optimizer, stored in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(stored)


def _jumping_positions(tokens: Tensor, generator: torch.Generator) -> Tensor:
    """Skip positions once in half of the rows, so that short rows teach long distances too."""
    count, length = tokens.shape
    index = torch.arange(length)
    where = torch.randint(length, (count, 1), generator=generator)
    jump = torch.randint(-LONGEST_JUMP, LONGEST_JUMP, (count, 1), generator=generator)
    return (index + (index >= where) * jump.clamp(min=0)).to(tokens.device)
