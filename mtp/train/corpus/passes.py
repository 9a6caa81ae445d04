"""The base's passes for a corpus. They run on a target, so on the fused one where it applies."""

import inspect
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import Cache, PreTrainedModel

from mtp.target.interface import Target, Tree, UndraftableError
from mtp.target.prompts import PromptBatch
from mtp.target.runner import input_device
from mtp.target.selection import Targets
from mtp.train.corpus.shards import STATE_DTYPE

NOT_FINITE = (
    "the base's {} are not finite; if it ran in float16, start a new run with --dtype bfloat16 "
    "or float32"
)
_ROLLBACK_COPIES = 3  # of a recurrent state

# Takes the rows that go on and their logits, and gives a token for each, or None to end it.
Chooser = Callable[[list[int], Tensor], list[int | None]]


def no_use_for_a_head(reason: str) -> ValueError:
    return ValueError(f"this base would never use a head, as {reason}; choose another base")


class Passes:
    def __init__(self, base: PreTrainedModel) -> None:
        self._base, self.device = base, input_device(base)
        self._targets = Targets(takes_bf16=True)  # The states are stored in bf16 anyway.
        # What a row's cache needs for each token, and whatever its length.
        self.token_bytes, self.row_bytes = self._cache_bytes()
        self.takes_batches = True
        try:
            self.prefill([[3, 4, 5], [6, 7]])
        except UndraftableError:  # Some bases are exact only for one text at a time.
            self.takes_batches = False
            try:
                self.prefill([[3, 4, 5]])
            except UndraftableError as error:
                raise no_use_for_a_head(str(error)) from error

    def release(self) -> None:
        """Free the cache and the graphs that a GPU keeps from one batch to the next."""
        self._targets = Targets(takes_bf16=True)

    def prefill(self, texts: list[list[int]]) -> list[Tensor]:
        """Return each text's states [length, H] on the CPU, rounded as they are stored."""
        if len(texts) > 1 and not self.takes_batches:
            return [self.prefill([text])[0] for text in texts]
        with self._open(texts, 0) as target:
            return [_stored(reading.states) for reading in target.read_prompt()]

    def extend(
        self, prompts: list[list[int]], room: int, choose: Chooser, deadline: float
    ) -> list[tuple[list[int], Tensor]]:
        """Add up to `room` tokens to each prompt, one a pass. Return those, and all states."""
        count, live = len(prompts), list(range(len(prompts)))
        added: list[list[int]] = [[] for _ in prompts]
        with self._open(prompts, room) as target:
            readings = target.read_prompt()
            opening = [_stored(reading.states) for reading in readings]
            hidden = opening[0].new_empty(count, room, opening[0].shape[1])
            # Made once: a fresh one would fault on every page, at every step.
            logits = readings[0].logits.new_empty(count, readings[0].logits.shape[-1])
            for step in range(room):
                if time.monotonic() >= deadline:
                    break
                last = [readings[row].logits[-1] for row in live]
                chosen = choose(live, torch.stack(last, out=logits[: len(live)]))
                tokens = {row: t for row, t in zip(live, chosen, strict=True) if t is not None}
                if not (live := list(tokens)):
                    break
                target.retire([row for row in range(count) if row not in tokens])
                trees = [Tree([], [])] * count
                for row, token in tokens.items():
                    added[row].append(token)
                    trees[row] = Tree([token], [-1])
                readings = target.verify(trees)
                hidden[live, step] = _stored(torch.cat([readings[row].states for row in live]))
                target.keep([[0] * len(tree.tokens) for tree in trees], [0] * count)
        rows = zip(added, opening, hidden, strict=True)
        return [(new, torch.cat([first, rest[: len(new)]])) for new, first, rest in rows]

    @torch.no_grad()
    def _cache_bytes(self) -> tuple[float, float]:
        sizes = []
        for length in (8, 16):
            ids = torch.arange(3, 3 + length, device=self.device)[None]
            output = self._base(input_ids=ids, use_cache=True, return_dict=True)
            if not output.logits.amax(-1).isfinite().all():
                raise FloatingPointError(NOT_FINITE.format("logits"))
            caches: list[Any] = [value for value in output.values() if isinstance(value, Cache)]
            held = tree_leaves([vars(layer) for cache in caches for layer in cache.layers])
            # On a CPU the fused target's cache is fp32, whatever the weights are.
            size = 4 if self.device.type == "cpu" else 0
            tensors = filter(torch.is_tensor, held)
            sizes.append(sum(x.numel() * max(size, x.itemsize) for x in tensors))
        per_token = (sizes[1] - sizes[0]) / 8
        return per_token, _ROLLBACK_COPIES * max(0.0, sizes[0] - 8 * per_token)

    @contextmanager
    def _open(self, prompts: list[list[int]], room: int) -> Iterator[Target]:
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.arange(width) >= torch.tensor([[width - len(prompt)] for prompt in prompts])
        positions = None
        if "position_ids" in inspect.signature(type(self._base).forward).parameters:
            positions = (mask.cumsum(1) - 1).clamp(min=0).to(self.device)
        copies = len(prompts) if prompts.count(prompts[0]) == len(prompts) else 1
        batch = PromptBatch(ids.to(self.device), positions, mask, copies=copies)
        with self._targets.open(self._base, batch, room) as (target, _):
            yield target


def _stored(states: Tensor) -> Tensor:
    # A copy that is made outside inference mode may be trained on.
    stored = states.to("cpu", STATE_DTYPE, copy=True)
    if not stored.isfinite().all():
        raise FloatingPointError(NOT_FINITE.format("states"))
    return stored
