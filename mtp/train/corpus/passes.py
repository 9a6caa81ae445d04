"""The base's passes for a corpus, on the engine."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import Cache, PreTrainedModel

from mtp.draft.tree import Drafting
from mtp.engine.engine import Engine
from mtp.engine.request import Request
from mtp.engine.runtime import Runtime
from mtp.engine.sampler import Sampler, SamplingParams
from mtp.target.interface import UndraftableError
from mtp.target.prompts import PromptBatch
from mtp.target.runner import input_device
from mtp.train.corpus.shards import STATE_DTYPE

NOT_FINITE = (
    "the model's {} are not finite; if it ran in float16, start a new run with --dtype bfloat16 "
    "or float32"
)
_ROLLBACK_COPIES = 3  # of a recurrent state


def no_use_for_a_head(reason: str) -> ValueError:
    return ValueError(f"this model would never use a head, as {reason}; choose another model")


class Passes:
    def __init__(self, base: PreTrainedModel) -> None:
        self._base, self.device = base, input_device(base)
        self.release()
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
        self._runtime = Runtime(takes_bf16=True)  # The states are stored in bf16 anyway.

    def prefill(self, texts: list[list[int]]) -> list[Tensor]:
        """Return each text's states [length, H] on the CPU, rounded as they are stored."""
        if len(texts) > 1 and not self.takes_batches:
            return [self.prefill([text])[0] for text in texts]
        samplers = [Sampler(SamplingParams(1)) for _ in texts]
        return [states for _, states in self.extend(texts, samplers)]

    def extend(
        self,
        prompts: list[list[int]],
        samplers: Sequence[Sampler],
        deadline: float = math.inf,
        advance: Callable[[int], None] = lambda tokens: None,
    ) -> list[tuple[list[int], Tensor]]:
        """Return the tokens that each sampler adds, but for its last, and all the states."""
        if prompts.count(prompts[0]) == len(prompts):
            request = Request.of_tokens(prompts[0], samplers)
        else:
            request = Request(PromptBatch.of_tokens(prompts), samplers)
        # A large batch is bound by arithmetic, so drafts would gain nothing.
        engine = Engine(self._base, Drafting(None, 0, lookup=False), runtime=self._runtime)
        engine.add(request)
        while engine.has_work:
            before = request.stats.new_tokens
            engine.step()
            advance(request.stats.new_tokens - before)
            if all(sampler.tokens for sampler in samplers) and time.monotonic() >= deadline:
                engine.abort(request)
        if isinstance(request.error, FloatingPointError):
            raise FloatingPointError(NOT_FINITE.format("logits")) from request.error
        if request.error is not None:
            raise request.error
        pairs = zip(samplers, request.sequences, strict=True)
        return [(sampler.tokens[:-1], _stored(torch.stack(own.states))) for sampler, own in pairs]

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


def _stored(states: Tensor) -> Tensor:
    # A copy that is made outside inference mode may be trained on.
    stored = states.to("cpu", STATE_DTYPE, copy=True)
    if not stored.isfinite().all():
        raise FloatingPointError(NOT_FINITE.format("states"))
    return stored
