"""The prompts of one request."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import CacheLayerMixin

from mtp.block.saved import SavedCache


class Compilation(NamedTuple):
    """How plain decoding would run its passes, if it has a static cache and compiles them."""

    call: Callable[..., Any]
    length: int  # of that cache


@dataclass(frozen=True)
class PromptBatch:
    inputs: Tensor  # what `cache` lacks: ids [batch, seq] or embeddings [batch, seq, H]
    positions: Tensor | None  # [batch, seq], if the base takes them
    mask: Tensor  # [batch, cached + seq], boolean and on the CPU
    cache: Cache | None = None
    copies: int = 1  # Each row comes this many times over.
    chunk: int | None = None
    # [planes, batch, 1]: what a multimodal base adds to `positions` for each of its own planes.
    planes: Tensor | None = None
    compilation: Compilation | None = None
    # If the rows are to be saved: for each, what the prefix cache holds of it.
    prefixes: Sequence[SavedCache | None] = ()

    @classmethod
    def of_tokens(cls, texts: list[list[int]], copies: int = 1) -> "PromptBatch":
        width = max(map(len, texts))
        ids = torch.tensor([[0] * (width - len(text)) + text for text in texts])
        mask = torch.arange(width) >= torch.tensor([[width - len(text)] for text in texts])
        ids, mask = (rows.repeat_interleave(copies, 0) for rows in (ids, mask))
        return cls(ids, (mask.cumsum(1) - 1).clamp_min(0), mask, copies=copies)

    @property
    def is_plain(self) -> bool:
        """Whether each row's tokens are all that its cache depends on."""
        mask, positions = self.mask, self.positions
        if self.cached or self.inputs.ndim > 2 or (mask[:, :-1] & ~mask[:, 1:]).any():
            return False
        if self.planes is not None and self.planes.any():
            return False
        return positions is None or positions.cpu()[mask].equal((mask.cumsum(1) - 1)[mask])

    @property
    def cached(self) -> int:
        return self.mask.shape[1] - self.inputs.shape[1]

    @property
    def padding(self) -> list[int]:
        """The number of masked positions that each row starts with."""
        return self.mask.byte().argmax(1).tolist()

    @property
    def cache_layers(self) -> list[Any]:
        """Those of a cache with tokens in it."""
        return getattr(self.cache, "layers", []) if self.cached else []

    def cached_entries(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield the number, keys and values of each layer that has any."""
        for index, layer in enumerate(self.cache_layers):
            if isinstance(layer, CacheLayerMixin) and (length := int(layer.get_seq_length())):
                # A static layer has room to spare. A sliding one has dropped its oldest positions,
                # which the window hides anyway.
                pair: Any = layer.keys, layer.values
                keys, values = (fit(entries[:, :, :length], length) for entries in pair)
                yield index, keys, values


def fit(entries: Tensor, length: int) -> Tensor:
    """Cut or pad keys or values on the left."""
    return F.pad(entries, (0, 0, length - entries.shape[2], 0))
