"""Optimiser steps on a corpus."""

import math
import sys
import time
from typing import Any

import torch
from torch import Tensor

from mtp.head.module import Head
from mtp.head.vocabulary import most_frequent
from mtp.train.corpus.loader import Loader
from mtp.train.distributed import World
from mtp.train.hardware import fast_dtype, products_in
from mtp.train.objective.loss import distillation_loss
from mtp.train.objective.muon import Muon
from mtp.train.objective.regression import start_from_regression
from mtp.train.recipe import Recipe


class Trainer:
    """A microbatch's loss depends only on the seed and its place in the order.

    So a resumed run is the same run, and it doesn't matter which process takes which microbatch.
    """

    def __init__(
        self, head: Head, loader: Loader, recipe: Recipe, epochs: float, seed: int, world: World
    ) -> None:
        """`epochs` is infinite if only a deadline ends the run."""
        self.head, device = head, head.output.device
        self.dtype = fast_dtype(device)
        self.steps_done = self.tokens_done = self._microbatches_done = 0
        self.share_done = 0.0  # of the learning rate's schedule
        self._loader, self._recipe, self._seed, self._world = loader, recipe, seed, world
        self._total = int(min(epochs * len(loader), sys.maxsize))
        self._per_step = math.ceil(recipe.microbatches / world.size) * world.size

        self.token_counts = loader.token_counts(head.config.vocab_size)
        frequent = most_frequent(self.token_counts, recipe.candidate_tokens)
        self.frequent = frequent.token_ids.to(device)

        self._parameters = [p.requires_grad_(True) for p in head.parameters() if is_trained(p)]
        self._bucket: Tensor | None = None
        matrices, gains = ([p for p in self._parameters if p.ndim == n] for n in (2, 1))
        self._optimizers: tuple[torch.optim.Optimizer, ...] = (
            Muon(matrices, recipe.learning_rate, recipe.weight_decay, self.dtype),
            torch.optim.AdamW(gains, recipe.learning_rate, (0.9, 0.95), weight_decay=0.0),
        )

    @property
    def steps_left(self) -> int:
        """Until the last epoch ends."""
        return max(1, math.ceil((self._total - self._microbatches_done) / self._per_step))

    @property
    def epochs_done(self) -> float:
        return self._microbatches_done / len(self._loader)

    def start(self, deadline: float = math.inf) -> None:
        """Give a new head its first weights, from the text that can be read by `deadline`."""
        if self._world.is_main:
            sample, tokens = [], 0
            for serial in range(len(self._loader)):
                sample.append(self._loader.training(serial))
                tokens += sample[-1].tokens.numel()
                if tokens >= self._recipe.start_tokens or time.monotonic() >= deadline:
                    break
            start_from_regression(self.head, sample, copying=self._recipe.copying_weight > 0)
        self._world.broadcast(self.head.parameters())

    def step(self, steps_left: int) -> float:
        """Train on the next batch, as one of `steps_left` more, and return its loss."""
        first, recipe = self._microbatches_done, self._recipe
        serials = range(first, max(first + 1, min(first + self._per_step, self._total)))
        bucket = self._cleared_bucket()
        sums = bucket[-2:]  # the loss, and the tokens
        for serial in serials[self._world.rank :: self._world.size]:
            batch = self._loader.training(serial)
            generator = torch.Generator().manual_seed(hash((self._seed, serial)))
            positions = _jumping_positions(batch.tokens, recipe.longest_jump, generator)
            with products_in(self.dtype, bucket.device):
                loss = distillation_loss(
                    self.head, batch, positions, self.frequent, recipe, generator
                )
            (loss / len(serials)).backward()
            sums[0] += loss.detach() / len(serials)
            sums[1] += batch.tokens.numel()
        self._world.all_reduce(bucket)
        if not (torch.nn.utils.clip_grad_norm_(self._parameters, 1.0) + sums[0]).isfinite():
            raise FloatingPointError(
                f"the loss is not finite at step {self.steps_done + 1}, and nothing of that step "
                "was saved; if the model ran in float16, start a new run with --dtype bfloat16 or "
                "float32, and otherwise with another --seed"
            )
        warmup = (self.steps_done + 1) / recipe.warmup_steps
        decay = (1 - self.share_done) / recipe.decay_share
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = recipe.learning_rate * min(1.0, warmup, decay)
            optimizer.step()
        self.steps_done, self._microbatches_done = self.steps_done + 1, serials.stop
        self.tokens_done += int(sums[1])
        self.share_done = 1 - (1 - self.share_done) * (1 - 1 / steps_left)
        return float(sums[0])

    def release(self) -> None:
        """Free the gradients and the momentum, once training has ended."""
        self.head.zero_grad()
        self._bucket, self._optimizers = None, ()

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps_done": self.steps_done,
            "tokens_done": self.tokens_done,
            "microbatches_done": self._microbatches_done,
            "share_done": self.share_done,
            "head": self.head.state_dict(),
            "optimizers": [optimizer.state_dict() for optimizer in self._optimizers],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps_done, self.tokens_done = state["steps_done"], state["tokens_done"]
        self._microbatches_done, self.share_done = state["microbatches_done"], state["share_done"]
        self.head.load_state_dict(state["head"])
        for optimizer, stored in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(stored)

    def _cleared_bucket(self) -> Tensor:
        """All gradients and two sums lie in one tensor, so that a step reduces them in one call."""
        if self._bucket is None:
            sizes = [parameter.numel() for parameter in self._parameters]
            self._bucket = self._parameters[0].new_empty(sum(sizes) + 2)
            for parameter, part in zip(
                self._parameters, self._bucket[:-2].split(sizes), strict=True
            ):
                parameter.grad = part.view_as(parameter)
        return self._bucket.zero_()


def is_trained(parameter: Tensor) -> bool:
    """Routed experts are left as they are: each would see few tokens, at the cost of them all."""
    return parameter.ndim < 3


def _jumping_positions(tokens: Tensor, longest: int, generator: torch.Generator) -> Tensor:
    """Skip positions once in half of the rows, so that short rows teach long distances too."""
    count, length = tokens.shape
    index = torch.arange(length)
    where = torch.randint(length, (count, 1), generator=generator)
    jump = torch.randint(-longest, max(longest, 1), (count, 1), generator=generator)
    return (index + (index >= where) * jump.clamp(min=0)).to(tokens.device)
