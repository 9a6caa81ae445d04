"""Linear algebra on a sample's moments, so that the sample itself never has to be held."""

from collections.abc import Iterable

import torch
from torch import Tensor


def means(parts: Iterable[tuple[int, list[Tensor]]]) -> list[Tensor]:
    """Add up sums that are each given with their number of rows, and divide by all rows."""
    count = 0
    totals: list[Tensor] = []
    for rows, sums in parts:
        totals = [total.add_(x) for total, x in zip(totals, sums, strict=True)] if count else sums
        count += rows
    return [total.div_(count) for total in totals]


def mean_square(weight: Tensor, gram: Tensor) -> Tensor:
    """Return that of the outputs of `weight` [out, in], given the mean `x.T @ x` of its inputs."""
    return ((weight @ gram) * weight).sum(1).mean().clamp(min=1e-24)


def ridge(gram: Tensor, cross: Tensor, penalty: float) -> Tensor:
    """Return the weight [out, in] that best maps x to y, given the mean `x.T @ x` and `x.T @ y`."""
    damped = _decomposable(gram).clone()
    damped.diagonal().add_(penalty * damped.diagonal().mean())
    weight: Tensor = torch.linalg.solve(damped, _decomposable(cross)).T
    return weight.to(gram.device)


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(_decomposable(matrix))
    return values.to(matrix.device), vectors.to(matrix.device)


def singular_vectors(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the left and the right ones as columns, the largest first."""
    u, _, vh = torch.linalg.svd(_decomposable(matrix), full_matrices=False)
    return u.to(matrix.device), vh.T.to(matrix.device)


def _decomposable(matrix: Tensor) -> Tensor:
    """torch has all of these decompositions only for CUDA and the CPU. MPS lacks `eigh`."""
    return matrix if matrix.is_cuda else matrix.cpu()
