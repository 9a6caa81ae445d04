"""Knowing a base under any name and in any dtype, by a few values of its embeddings."""

from typing import Literal

import torch
from torch import Tensor

from mtp_kernels.packing import dequantize, unpack
from mtp_kernels.quantized import QuantizedTensor

Kinship = Literal["same", "tuned", "other", "unknown"]

_VALUES = 16
_FEWEST_VALUES = 8
_BF16_ROUNDING = 2**-7
# Unrelated samples reach this about once in a million with 16 values, and in 2,000 with 8.
_RELATED_COSINE = 0.9
# Rounding moves a value by half a step, and a quantiser may also clip a group's extremes.
_MOST_STEPS = 1.5


def fingerprint_cells(vocab_size: int, hidden_size: int) -> tuple[Tensor, Tensor]:
    """Return the rows and columns to sample. The last rows, often padding, are left out."""
    rows, columns = (
        torch.linspace(0, (size - 1) * 0.9, _VALUES, dtype=torch.float32, device="cpu").long()
        for size in (vocab_size, hidden_size)
    )
    return rows, columns


def fingerprint(embeddings: Tensor, vocab_size: int | None = None) -> list[float]:
    """Sample the embeddings, as if they had been padded or trimmed to `vocab_size` rows.

    Returns nothing if they were trimmed by so much that sampled rows are gone.
    """
    values = _sample(embeddings, vocab_size or len(embeddings))
    return values if len(values) == _VALUES else []


def same_fingerprint(first: list[float], second: list[float]) -> bool:
    """Compare to within bf16's rounding."""
    return len(first) == len(second) and torch.allclose(
        torch.tensor(first), torch.tensor(second), rtol=_BF16_ROUNDING, atol=1e-6
    )


def compare(made_for: list[float], embeddings: Tensor, vocab_size: int) -> Kinship:
    """Tell how `embeddings` relate to those of `vocab_size` rows whose fingerprint is `made_for`.

    If they have been trimmed, the values in the remaining rows decide.
    """
    found = _sample(embeddings, vocab_size)
    if len(made_for) != _VALUES or len(found) < _FEWEST_VALUES:
        return "unknown"
    made_for = made_for[: len(found)]
    if same_fingerprint(made_for, found):
        return "same"
    cosine = torch.cosine_similarity(torch.tensor(made_for), torch.tensor(found), dim=0)
    if not cosine > _RELATED_COSINE:
        return "other"
    return "same" if _is_rounded(made_for, found, embeddings, vocab_size) else "tuned"


def _is_rounded(
    made_for: list[float], found: list[float], embeddings: Tensor, vocab_size: int
) -> bool:
    """Tell whether quantising accounts for the difference."""
    if not isinstance(embeddings, QuantizedTensor):
        return False
    rows, columns = (
        cells[: len(found)] for cells in fingerprint_cells(vocab_size, embeddings.shape[1])
    )
    codes = unpack(embeddings.contents, embeddings.format, rows.to(embeddings.device))
    zero, one = (
        dequantize(codes._replace(values=torch.full_like(codes.values, value)), embeddings.format)
        for value in (0, 1)
    )
    steps = (one - zero).abs().cpu()[torch.arange(len(rows)), columns]
    expected = torch.tensor(made_for)
    allowed = _MOST_STEPS * steps + _BF16_ROUNDING * expected.abs()
    return bool(((torch.tensor(found) - expected).abs() <= allowed).all())


def _sample(embeddings: Tensor, vocab_size: int) -> list[float]:
    rows, columns = fingerprint_cells(vocab_size, embeddings.shape[1])
    kept = rows < len(embeddings)
    return [float(f"{value:.4g}") for value in embeddings[rows[kept], columns[kept]].tolist()]
