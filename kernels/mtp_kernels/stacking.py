"""Stacked weights, biases and scales as views, so that back ends see only separate ones."""

from torch import Tensor


def unstack(stacked: Tensor | None, rows: tuple[int, ...]) -> tuple[Tensor | None, ...]:
    """Split the first axis into parts of these sizes; without a tensor, give `None` for each."""
    return (None,) * len(rows) if stacked is None else tuple(stacked.split_with_sizes(rows))
