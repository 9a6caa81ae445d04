"""The keys and values of decoder blocks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mtp.block.rope import Rope

_NARROWEST = 16  # The CPU kernels read a whole vector of a head, and need zeros after it.
_BUCKET = 256  # Capacities are multiples of this, so that calls can share graphs.


class KeyValueCache:
    """Static buffers. Drafts lie past a row's verified slots, so dropping them is free."""

    def __init__(
        self, layers: int, batch: int, kv_heads: int, rope: Rope, like: Tensor, head_dim: int = 0
    ) -> None:
        """`head_dim` is needed only where RoPE turns less than a whole head."""
        self._rope, turned = rope, 2 * len(rope.frequencies)
        # Keys, then values. One buffer lets one copy move a token in every layer.
        self.entries = like.new_empty(layers, 2, batch, kv_heads, 0, head_dim or turned)
        self.layers: list[tuple[Tensor, Tensor]] = []
        self.cos_sin = like.new_empty(0, turned, dtype=torch.float32)
        self.version = 0  # Changes when the buffers move.

    @property
    def capacity(self) -> int:
        return self.entries.shape[4]

    def reserve(self, slots: int, positions: int = 0) -> None:
        """Make room for `slots` entries in each row, and for as many positions or `positions`."""
        if slots > self.capacity:
            old, capacity = self.entries, _grown(self.capacity, slots)
            allocate = old.new_zeros if (size := old.shape[5]) < _NARROWEST else old.new_empty
            self.entries = allocate(*old.shape[:4], capacity, max(size, _NARROWEST))[..., :size]
            self.entries[..., : old.shape[4], :] = old
            self.layers = [(keys, values) for keys, values in self.entries]
            self.version += 1
        if (positions := max(positions, self.capacity)) > len(self.cos_sin):
            every = torch.arange(_grown(len(self.cos_sin), positions), device=self.entries.device)
            self.cos_sin = self._rope.cos_sin(every)
            self.version += 1

    def move(self, moves: Sequence[tuple[int, int, int]]) -> None:
        """Copy entries in every layer. A move is a row, a slot to read and a slot to write."""
        if moves:
            rows, sources, targets = (
                torch.tensor(moves).to(self.entries.device, non_blocking=True).T
            )
            self.entries[:, :, rows, :, targets] = self.entries[:, :, rows, :, sources]


def _grown(size: int, needed: int) -> int:
    return -(-max(needed, size + size // 2) // _BUCKET) * _BUCKET
