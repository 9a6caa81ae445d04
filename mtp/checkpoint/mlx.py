"""Qwen's gains are stored less one. Some of MLX's converters add it, and leave no mark of that."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

# A whole gain is hardly ever below zero, and one that is stored less one often is.
_MOST_NEGATIVE = 0.02


def undo_shift(source: str, gains: Sequence[Tensor]) -> None:
    """Take the one off a head's gains again, if their values show that it was added."""
    is_shifted = (torch.cat(list(gains)) < 0).float().mean() < _MOST_NEGATIVE
    for gain in gains if is_shifted else ():
        gain -= 1
    warnings.warn(
        f"{source} was saved by MLX, which adds 1 to the norms of some heads. Going by their "
        f"values, these are read as {'having' if is_shifted else 'not having'} had it added. If "
        "few drafts are accepted, load the head from the original checkpoint with "
        "mtp.load_head(model, ORIGINAL) or --head ORIGINAL.",
        stacklevel=4,
    )
