"""The head's key/value cache."""

import torch
from torch import Tensor

from mtp.head.config import HeadConfig
from mtp.head.rope import cos_sin

_MIN_CAPACITY = 512


class HeadCache:
    """Static buffers in which an entry's slot is its position.

    A query sees the slots up to its own position. Speculative entries lie past a row's verified
    length, so rolling back is free: the next entries overwrite them.
    """

    def __init__(self, config: HeadConfig, batch: int, like: Tensor) -> None:
        self._config = config
        shape = (config.num_nextn_predict_layers, batch, config.num_key_value_heads)
        self.keys = like.new_empty(*shape, 0, config.head_dim)
        self.values = torch.empty_like(self.keys)
        self.cos_sin = like.new_empty(0, config.head_dim, dtype=torch.float32)

    @property
    def capacity(self) -> int:
        return self.keys.shape[3]

    def reserve(self, slots: int) -> None:
        """Make room for `slots` entries in each row. Growing moves the buffers."""
        if slots <= self.capacity:
            return
        capacity = max(_MIN_CAPACITY, 1 << (slots - 1).bit_length())
        growth = (0, 0, 0, capacity - self.capacity)
        self.keys = torch.nn.functional.pad(self.keys, growth)
        self.values = torch.nn.functional.pad(self.values, growth)
        self.cos_sin = cos_sin(self._config, torch.arange(capacity, device=self.keys.device))
