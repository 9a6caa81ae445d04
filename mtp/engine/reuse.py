"""Starting a request's sequences from the prefix cache, and leaving them there when they end."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np
import torch
from transformers import PreTrainedModel

from mtp.block.saved import SavedCache
from mtp.engine.batch import Batch
from mtp.engine.prefix_cache import Prefix, PrefixCache
from mtp.engine.request import Request
from mtp.engine.runtime import Runtime
from mtp.target.abilities import fingerprint
from mtp.target.prompts import PromptBatch
from mtp.target.runner import rope_switches


class Reuse:
    """There are two sources: the engine's own prefix cache, and the one of a caller's cache.

    The caller's cache itself is always read, since an edit to it may leave no trace. What comes
    with it serves drafting, and gives back the digits that a 16-bit cache has rounded off.
    """

    def __init__(
        self,
        base: PreTrainedModel,
        runtime: Runtime,
        cache: PrefixCache | None,
        head: object,
        taps: tuple[int, ...],
    ) -> None:
        """`head` stands for the weights that drafting reads, and `taps` for the states."""
        self._runtime, self._head_weights, self._taps = runtime, head, taps
        self._model: Hashable = cache and fingerprint(base)
        self._cache = cache if self._model else None
        self._longest = min(rope_switches(base).values(), default=None) if cache else None
        self._is_rounded = base.device.type == "cpu" and base.dtype.itemsize < 4

    def find(self, request: Request, batch: Batch) -> PromptBatch:
        """Return the request's prompt, with what its target needn't read."""
        prompt, sequences, name = request.prompt, request.sequences, batch.target.name
        conversation = self._runtime.conversation(prompt.cache)
        if cache := self._cache_for(prompt, name):
            for sequence in sequences:
                sequence.prefix = cache.find((self._model, name, self._taps), sequence.tokens[:-1])
            read = (sequence.prefix for sequence in sequences[:: prompt.copies])
            request.stats.cached_tokens += sum(len(prefix.tokens) for prefix in read if prefix)
        elif conversation and prompt.cached:
            for sequence, padding in zip(sequences, prompt.padding, strict=True):
                known = max(prompt.cached - padding, 0)
                prefix = conversation.find(self._taps, sequence.tokens[:known])
                sequence.prefix = prefix if prefix and len(prefix.tokens) == known else None
        if not cache and (name != "fused" or not prompt.cached):
            return prompt
        return replace(prompt, prefixes=[s.prefix.base if s.prefix else None for s in sequences])

    def restore(self, batch: Batch, row: int) -> None:
        """Give drafting what it knew of a row's prefix."""
        sequence = batch.sequences[row]
        if (prefix := sequence.prefix) is None:
            return
        sequence.states = list(prefix.states.unbind())
        if prefix.lookup and sequence.lookup:
            sequence.lookup = prefix.lookup.copy()
            sequence.lookup.rewind(sequence.tokens, len(prefix.tokens))
        if batch.proposer and (saved := self._head_of(prefix)):
            batch.proposer.restore(row, saved)
            sequence.observed = saved.length

    def store(self, request: Request, batch: Batch) -> None:
        """Save a request's sequences, whose prompts must have been read, and fill its cache."""
        prompt, target = request.prompt, batch.target
        cache, filled = self._cache_for(prompt, target.name), request.fills_cache
        if cache is None and not filled:
            return
        has_digits = filled and self._is_rounded and target.name == "fused"
        prefixes = [
            self._save(batch, n, bool(cache or has_digits)) for n in batch.requests[request]
        ]
        if cache is not None:
            for prefix in prefixes:
                cache.store((self._model, target.name, self._taps), prefix)
        if filled and prompt.cache is not None:
            target.append_to(prompt.cache, prompt.inputs.shape[1] + request.gained - 1)
            conversation = self._runtime.new_conversation(prompt.cache)
            for prefix in prefixes:
                conversation.store(self._taps, prefix if has_digits else replace(prefix, base=None))

    def _save(self, batch: Batch, row: int, with_keys: bool) -> Prefix:
        sequence, head = batch.sequences[row], None
        if batch.proposer and sequence.observed:
            earlier = self._head_of(sequence.prefix) if sequence.prefix else None
            head = batch.proposer.save(row, sequence.observed, earlier)
        tokens = np.array(sequence.tokens[:-1], np.int64)
        base = batch.target.save(row) if with_keys else None
        states = torch.stack(sequence.states)
        return Prefix(tokens, base, states, head, self._head_weights, sequence.lookup)

    def _head_of(self, prefix: Prefix) -> SavedCache | None:
        is_usable = prefix.head and prefix.head.length and prefix.head_weights is self._head_weights
        return prefix.head if is_usable else None

    def _cache_for(self, prompt: PromptBatch, target: str) -> PrefixCache | None:
        if self._cache is None or not prompt.is_plain:
            return None
        is_steady = self._longest is None or prompt.mask.shape[1] <= self._longest
        is_alone = len(prompt.mask) == 1 and bool(prompt.mask.all())
        return self._cache if is_steady and (target == "fused" or is_alone) else None
