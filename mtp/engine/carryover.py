"""What a call leaves for one that continues from its cache, as a conversation's next turn does."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mtp.draft.lookup import LENGTHS
from mtp.engine.row import Row
from mtp.target.prompts import PromptBatch


class _End(NamedTuple):
    rows: list[Row]
    mask: Tensor
    entries: list[Tensor]  # Held, so that no other tensor can come to lie at their addresses.
    stamps: list[Hashable]


class Carryover:
    """Applies while the cache seems as the call left it, or merely cropped.

    An edit that goes unnoticed can cost only drafts: the target reads the cache itself.
    """

    def __init__(self) -> None:
        self._end: _End | None = None

    def record(self, prompt: PromptBatch, rows: list[Row], new_tokens: int) -> None:
        """Note the end of a call, once it has filled the prompt's cache."""
        mask = torch.nn.functional.pad(prompt.mask, (0, new_tokens - 1), value=True)
        entries = _entries(prompt.cache)
        self._end = _End(rows, mask, entries, list(map(_stamp, entries)))

    def applies_to(self, prompt: PromptBatch) -> bool:
        end, cached = self._end, prompt.cached
        return (
            end is not None
            and 0 < cached <= end.mask.shape[1]
            and torch.equal(prompt.mask[:, :cached], end.mask[:, :cached])
            and list(map(_stamp, _entries(prompt.cache))) == end.stamps
        )

    def hand_over(self, prompt: PromptBatch, rows: Sequence[Row], has_head_cache: bool) -> None:
        """Give new rows their earlier states and lookup, before they have read anything."""
        assert self._end is not None
        cropped = self._end.mask.shape[1] - prompt.cached
        for old, new in zip(self._end.rows, rows, strict=True):
            known = len(old.tokens) - 1 - cropped
            if known <= 0 or new.tokens[:known] != old.tokens[:known]:
                continue  # The caller has left the cached tokens out.
            new.states = old.states[: max(len(old.states) - cropped, 0)]
            if has_head_cache:  # Its last entry holds a token that the new text may not.
                new.states_in_head = max(min(old.states_in_head, len(new.states) - 1), 0)
            if old.lookup is not None and new.lookup is not None:
                # After a crop the index holds some text that is gone, which can only cost a draft.
                goes_on = new.tokens[: len(old.tokens)] == old.tokens
                new.lookup = old.lookup
                new.indexed = len(old.tokens) if goes_on else max(known - LENGTHS[-1], 0)


def _entries(cache: Any) -> list[Tensor]:
    pairs = ((getattr(one, "keys", None), getattr(one, "values", None)) for one in cache.layers)
    return [entries for pair in pairs for entries in pair if entries is not None]


def _stamp(entries: Tensor) -> Hashable:
    """A crop makes a view that has the same. An edit in place changes the version."""
    version = 0 if entries.is_inference() else entries._version
    return entries.data_ptr(), entries.stride(), entries.shape[:2], version
