"""What each slot of the general target's cache holds for each row."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

# One that the caller masked still counts in a window.
_GAP, _MASKED, _VISIBLE = 0, 1, 2
_MAX_GAP_SHARE = 0.2


class Slots:
    """All rows write to the same slots, so a rejected draft leaves a gap in its row."""

    def __init__(self, mask: Tensor, keeps_padding: bool) -> None:
        is_used = (mask.cumsum(1) > 0) | keeps_padding
        self._table = torch.where(mask, _VISIBLE, _MASKED) * is_used
        self.unverified = 0  # slots past the table's, which hold the last pass

    @property
    def length(self) -> int:
        return self._table.shape[1]

    @property
    def visible(self) -> Tensor:
        return self._table == _VISIBLE

    @property
    def has_gaps(self) -> bool:
        """Whether any come after a row's first token."""
        is_used = self._table != _GAP
        return bool((is_used[:, :-1] & ~is_used[:, 1:]).any())

    @property
    def is_wasteful(self) -> bool:
        return bool((self._table != _GAP).sum(1).max() < (1 - _MAX_GAP_SHARE) * self.length)

    def keep_last(self, count: int) -> None:
        self._table = self._table[:, -count:]

    def settle(self, gained: Sequence[int], lost: Sequence[int]) -> None:
        """Add each row's first `gained` unverified slots to it, or take its last `lost` off."""
        from_end = (self._table != _GAP).flip(1).cumsum(1).flip(1)
        old = self._table.masked_fill(from_end <= torch.tensor(lost)[:, None], _GAP)
        new = (torch.arange(self.unverified) < torch.tensor(gained)[:, None]) * _VISIBLE
        self._table, self.unverified = torch.cat([old, new], dim=1), 0

    def drop_trailing_gaps(self) -> None:
        self._table = self._table[:, : int((self._table != _GAP).any(0).nonzero()[-1]) + 1]

    def close_gaps(self, rows: Tensor) -> Tensor:
        """Keep `rows` [n, 1], move their gaps to the left, and return where each slot was."""
        is_used = self._table[rows[:, 0]] != _GAP
        order = is_used.sort(dim=1, stable=True).indices[:, -int(is_used.sum(1).max()) :]
        self._table = self._table[rows, order]
        return order

    def masks(
        self,
        depths: Tensor,
        ancestors: Tensor,
        windows: Sequence[int],
        dtype: torch.dtype,
        capacity: int | None,
    ) -> Tensor | dict[str, Tensor]:
        """Return what to add to attention's scores; if the layers differ, for each type of them.

        A static cache shows attention all of its `capacity`, and any other what its window reaches.
        """
        ages, masks = self.length + depths[..., None] - torch.arange(self.length), []
        for window in sorted(set(windows)):
            visible = torch.cat([self.visible[:, None] & (ages < window), ancestors], dim=2)
            if capacity:
                visible = F.pad(visible, (0, capacity - visible.shape[2]))
            else:
                visible = visible[..., max(self.length - window + 1, 0) :]
            scores = torch.zeros(visible.shape, dtype=dtype)
            masks.append(scores.masked_fill(~visible, torch.finfo(dtype).min)[:, None])
        kinds = ("sliding_attention", "full_attention")
        return masks[0] if len(masks) == 1 else dict(zip(kinds, masks, strict=True))
