"""The keys and values of decoder blocks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mtp.block.rope import Rope

_NARROWEST = 16  # The CPU kernels read a whole vector of a head, and need zeros after it.
GRANULE = 256  # Capacities are multiples of this, so that calls can share graphs.


class KeyValueCache:
    """Static buffers. Drafts lie past a row's verified slots, so dropping them is free."""

    def __init__(
        self,
        layers: int,
        batch: int,
        kv_heads: int,
        rope: Rope,
        like: Tensor,
        head_dim: int = 0,
        granule: int = GRANULE,
    ) -> None:
        """`head_dim` is needed only where RoPE turns less than a whole head."""
        self._rope, self._granule, turned = rope, granule, 2 * len(rope.frequencies)
        # Keys, then values. One buffer lets one copy move a token in every layer.
        self.entries = like.new_empty(layers, 2, batch, kv_heads, 0, head_dim or turned)
        self.layers: list[tuple[Tensor, Tensor]] = []
        self.cos_sin = like.new_empty(0, turned, dtype=torch.float32)
        self.version = 0  # Changes when the buffers move.

    @property
    def capacity(self) -> int:
        return self.entries.shape[4]

    @property
    def rows(self) -> int:
        return self.entries.shape[2]

    def reserve(self, slots: int, positions: int = 0, used: Sequence[int] = ()) -> None:
        """Make room for `slots` entries in each row, and for as many positions or `positions`.

        `used` has a count for each row that is needed. Only that many entries are then copied, so
        that a short row takes no memory for a long one's sake.
        """
        if slots > self.capacity or len(used) > self.rows:
            old, (layers, _, rows, heads, capacity, size) = self.entries, self.entries.shape
            rows = max(len(used), bucket(rows + 1)) if len(used) > rows else rows
            capacity = self._grown(capacity, slots) if slots > capacity else capacity
            allocate = old.new_zeros if size < _NARROWEST else old.new_empty
            wide = allocate(layers, 2, rows, heads, capacity, max(size, _NARROWEST))
            self.entries = wide[..., :size]
            if not used:
                self.entries[..., : old.shape[4], :] = old
            for row, count in enumerate(used[: old.shape[2]] if old.numel() else ()):
                kept = old[:, :, row, :, :count]
                self.entries[:, :, row, :, : kept.shape[3]] = kept
            self.layers = [(keys, values) for keys, values in self.entries]
            self.version += 1
        if (positions := max(positions, self.capacity)) > len(self.cos_sin):
            every = torch.arange(
                self._grown(len(self.cos_sin), positions), device=self.entries.device
            )
            self.cos_sin = self._rope.cos_sin(every)
            self.version += 1

    def move(self, moves: Sequence[tuple[int, int, int]]) -> None:
        """Copy entries in every layer. A move is a row, a slot to read and a slot to write."""
        if moves:
            rows, sources, targets = (
                torch.tensor(moves).to(self.entries.device, non_blocking=True).T
            )
            self.entries[:, :, rows, :, targets] = self.entries[:, :, rows, :, sources]

    def _grown(self, size: int, needed: int) -> int:
        return -(-max(needed, size + size // 2) // self._granule) * self._granule


def bucket(width: int) -> int:
    """Round a width up. Few widths mean few captures."""
    return 1 << (width - 1).bit_length()
