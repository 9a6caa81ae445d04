"""The prompts of one call."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import Cache


@dataclass(frozen=True)
class PromptBatch:
    inputs: Tensor  # what `cache` lacks: ids [batch, seq] or embeddings [batch, seq, H]
    positions: Tensor | None  # [batch, seq], if the base takes them
    mask: Tensor  # [batch, cached + seq], boolean and on the CPU
    cache: Cache | None = None
    copies: int = 1  # Each row comes this many times over.
    chunk: int | None = None

    @property
    def cached(self) -> int:
        return self.mask.shape[1] - self.inputs.shape[1]

    @property
    def padding(self) -> list[int]:
        """The number of masked positions that each row starts with."""
        return self.mask.byte().argmax(1).tolist()

    def cached_layers(self) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Yield the number, keys and values of each layer that has any."""
        layers: list[Any] = getattr(self.cache, "layers", []) if self.cached else []
        for index, layer in enumerate(layers):
            # A sliding layer has dropped its oldest positions, which the window hides anyway.
            if length := layer.get_seq_length():
                yield index, fit(layer.keys, length), fit(layer.values, length)


def fit(entries: Tensor, length: int) -> Tensor:
    """Cut or pad keys or values on the left."""
    return F.pad(entries, (0, 0, length - entries.shape[2], 0))
