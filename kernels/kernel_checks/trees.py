"""Random draft trees, laid out as a verify pass hands them to the operations."""

import random

import torch
from torch import Tensor


def random_trees(
    batch: int, tokens: int, capacity: int, window: int | None, seed: int, device: str
) -> dict[str, Tensor]:
    """Return `positions`, `slots`, `verified` and `mask` of one tree for each sequence.

    The first tree fills the end of the cache. The int64 tensors are views of a single one.
    """
    rng = random.Random(seed)
    table, masks = [], []
    for sequence in range(batch):
        verified = rng.randint(0, capacity - tokens) if sequence else capacity - tokens
        paths = [[0]][:tokens]  # each node's ancestors, then itself
        for node in range(1, tokens):
            paths.append([*rng.choice(paths), node])
        positions = [verified + len(path) - 1 for path in paths]
        table.append([verified, *positions, *range(verified, verified + tokens)])
        seen = [set(path[-window:] if window else path) for path in paths]
        masks.append([[node in nodes for node in range(tokens)] for nodes in seen])
    packed = torch.tensor(table, dtype=torch.int64, device=device).view(batch, 1 + 2 * tokens)
    return {
        "verified": packed[:, 0],
        "positions": packed[:, 1 : 1 + tokens],
        "slots": packed[:, 1 + tokens :],
        "mask": torch.tensor(masks, dtype=torch.bool, device=device).view(batch, tokens, tokens),
    }
