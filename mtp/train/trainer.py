"""Fitting a head to a corpus, resumably."""

import random
from pathlib import Path
from pickle import UnpicklingError

import torch
from torch import Tensor

from mtp.head.folder import replacing
from mtp.head.module import Head
from mtp.head.vocabulary import most_frequent
from mtp.train.corpus import Rows, Shard
from mtp.train.loss import count_right_drafts, distillation_loss
from mtp.train.muon import Muon
from mtp.train.start import start_from_regression

LEARNING_RATE = 3e-3
WEIGHT_DECAY = 0.1
BATCH_TOKENS = 3072
# A batch is made of several small pieces, so that it mixes shards and its logits stay small.
PIECE_TOKENS = 768
CANDIDATE_TOKENS = 4096
_HELD_OUT_SHARDS = 6
_START_PIECES = 48
_WARMUP_STEPS = 10
_LONGEST_JUMP = 2048

Piece = tuple[Shard, int, int]


class Trainer:
    """Each step depends only on the seed and its number, so a resumed run is the same run."""

    def __init__(self, head: Head, shards: list[Shard], epochs: int, seed: int) -> None:
        self.head = head.requires_grad_(True)
        self.steps_done = 0
        self._seed = seed
        pieces, self._held_out = _split(shards)
        rng = random.Random(seed)
        order = [piece for _ in range(epochs) for piece in rng.sample(pieces, len(pieces))]
        size = BATCH_TOKENS // PIECE_TOKENS
        self._batches = [order[start : start + size] for start in range(0, len(order), size)]
        self.total_steps = len(self._batches)

        written = torch.cat([shard.tokens[shard.written] for shard in shards])
        self.token_counts = written.bincount(minlength=head.config.vocab_size)
        frequent = most_frequent(self.token_counts, CANDIDATE_TOKENS)
        self._frequent = frequent.token_ids.to(head.output.device)
        start_from_regression(head, [self._read(piece) for piece in order[:_START_PIECES]])
        matrices = [p for p in head.parameters() if p.ndim == 2]
        gains = [p for p in head.parameters() if p.ndim == 1]
        self._optimizers = (
            Muon(matrices, LEARNING_RATE, WEIGHT_DECAY),
            torch.optim.AdamW(gains, LEARNING_RATE, betas=(0.9, 0.95), weight_decay=0.0),
        )

    def step(self) -> float:
        """Train on the next batch and return its loss."""
        generator = torch.Generator().manual_seed(hash((self._seed, self.steps_done)))
        batch = self._batches[self.steps_done]
        total = 0.0
        for piece in batch:
            rows = self._read(piece)
            positions = _jumping_positions(rows.tokens, generator)
            loss = distillation_loss(self.head, rows, positions, self._frequent, generator)
            (loss / len(batch)).backward()
            total += loss.item() / len(batch)
        if not torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0).isfinite():
            raise FloatingPointError(
                f"the loss is not finite at step {self.steps_done + 1}; if the base ran in "
                "float16, start a new run with --dtype bfloat16 or float32"
            )
        warmup = (self.steps_done + 1) / _WARMUP_STEPS
        decay = (1 - self.steps_done / self.total_steps) / 0.7
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1.0, warmup, decay)
            optimizer.step()
            optimizer.zero_grad()
        self.steps_done += 1
        return total

    def held_out_acceptance(self) -> list[float]:
        """Return how often each draft is right on held-out text, given that the earlier were."""
        counts = [count_right_drafts(self.head, self._read(piece)) for piece in self._held_out]
        tried, right = (torch.stack(column).sum(0) for column in zip(*counts, strict=True))
        return [round(share, 4) for share in (right / tried.clamp(min=1)).tolist()]

    def save(self, path: Path) -> None:
        state = {
            "steps_done": self.steps_done,
            "head": self.head.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
        }
        with replacing(path) as partial:
            torch.save(state, partial)

    def load(self, path: Path) -> None:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except (EOFError, RuntimeError, UnpicklingError) as error:
            raise ValueError(
                f"{path} is damaged; delete it to train again on the corpus"
            ) from error
        self.steps_done = state["steps_done"]
        self.head.load_state_dict(state["head"])
        for optimizer, stored in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(stored)

    def _read(self, piece: Piece) -> Rows:
        shard, start, stop = piece
        return shard.read(start, stop, self.head.output.device)


def _split(shards: list[Shard]) -> tuple[list[Piece], list[Piece]]:
    """Cut the shards into pieces to train on, and a few to hold out."""
    training: list[Piece] = []
    held_out: list[Piece] = []
    for index, shard in enumerate(shards):
        count, length = shard.tokens.shape
        size = max(1, min(PIECE_TOKENS // length, count // 2))
        pieces = [(shard, start, start + size) for start in range(0, count, size)]
        held = min(2, len(pieces) // 2) if index < _HELD_OUT_SHARDS else 0
        held_out += pieces[:held]
        training += pieces[held:]
    return training, held_out


def _jumping_positions(tokens: Tensor, generator: torch.Generator) -> Tensor:
    """Skip positions once in half of the rows, so that short rows teach long distances too."""
    count, length = tokens.shape
    index = torch.arange(length)
    where = torch.randint(length, (count, 1), generator=generator)
    jump = torch.randint(-_LONGEST_JUMP, _LONGEST_JUMP, (count, 1), generator=generator)
    return (index + (index >= where) * jump.clamp(min=0)).to(tokens.device)
