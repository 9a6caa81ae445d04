"""Cache layers for the general target, which can be rolled back and rearranged."""

import sys
from typing import Any, cast

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, PreTrainedModel, StaticCache
from transformers.cache_utils import (
    CacheLayerMixin,
    DynamicLayer,
    LinearAttentionLayer,
    StaticLayer,
)

UNLIMITED = sys.maxsize

# These hold nothing but keys and values for each position, and convolutional or recurrent states.
_UNDERSTOOD = frozenset(
    f"transformers.cache_utils.{name}Layer"
    for name in (
        *("Dynamic", "DynamicSlidingWindow", "Static", "StaticSlidingWindow", "Dummy"),
        *("LinearAttention", "LinearAttentionAndFullAttention"),
        *("LinearAttentionAndSlidingWindowAttention", "LinearAttentionAndStaticFullAttention"),
        "LinearAttentionAndStaticSlidingWindowAttention",
    )
)


class InPlaceLayer(DynamicLayer):
    """A cache layer that appends in place, where `DynamicLayer` copies itself at every pass.

    `keys` and `values` stay views of the filled part. A layer with a `window` keeps every position
    too, so that it rolls back, but shows only those that the window reaches.
    """

    def __init__(self, capacity: int, window: int) -> None:
        DynamicLayer.__init__(self)
        self.capacity, self._window, self.is_sliding = capacity, window, window < UNLIMITED
        self._stores: tuple[Tensor, Tensor] | None = None

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if not self.is_initialized:
            DynamicLayer.lazy_initialization(self, key_states, value_states)
        if self._stores is None or end > self._stores[0].shape[2]:
            self.capacity = max(self.capacity, end + end // 4)
            self._stores = (
                self._allocate(key_states, self.keys, start),
                self._allocate(value_states, self.values, start),
            )
        keys, values = self._stores
        keys[:, :, start:end] = key_states
        values[:, :, start:end] = value_states
        self.keys, self.values = keys[:, :, :end], values[:, :, :end]
        if start < self._window:
            return self.keys, self.values
        first = start - self._window + 1
        return keys[:, :, first:end], values[:, :, first:end]

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        length = self.get_seq_length()
        first = max(length - self._window + 1, 0)
        return length - first + query_length, first

    def hold(self, keys: Tensor, values: Tensor) -> None:
        """Replace the contents."""
        DynamicLayer.lazy_initialization(self, keys, values)
        self.keys, self.values, self._stores = keys, values, None

    def release(self) -> tuple[Tensor, Tensor]:
        """Hand over the keys and values, so that their memory is freed when they are."""
        keys, values = cast(Tensor, self.keys), cast(Tensor, self.values)
        self.hold(keys.new_empty(0), values.new_empty(0))
        return keys, values

    def _allocate(self, like: Tensor, filled: Tensor | None, length: int) -> Tensor:
        store = like.new_empty(*like.shape[:2], self.capacity, like.shape[3])
        if filled is not None and length:
            store[:, :, :length] = filled
        return store


class HybridLayer(InPlaceLayer, LinearAttentionLayer):  # type: ignore[misc]
    """For a block that has both attention and a recurrence."""

    lazy_initialization = LinearAttentionLayer.lazy_initialization  # type: ignore[assignment]

    def __init__(self, capacity: int, window: int, states: int) -> None:
        InPlaceLayer.__init__(self, capacity, window)
        LinearAttentionLayer.__init__(self, states)


class FixedLayer(StaticLayer):
    """A layer whose tensors never move, for compiled passes. Masks must supply any window."""

    def __init__(self, capacity: int, start: Tensor, keys: Tensor, values: Tensor) -> None:
        """A pass writes from the slot `start`, which all layers share and none advances."""
        super().__init__(capacity)
        self.lazy_initialization(keys, values)
        self.cumulative_length = start
        self.hold(keys, values)

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = self.release()
        slots = torch.arange(key_states.shape[2], device=keys.device)
        slots = slots + self.cumulative_length.to(keys.device)
        return keys.index_copy_(2, slots, key_states), values.index_copy_(2, slots, value_states)

    def hold(self, keys: Tensor, values: Tensor) -> None:
        for store, entries in zip(self.release(), (keys, values), strict=True):
            store[:, :, : entries.shape[2]] = entries

    def release(self) -> tuple[Tensor, Tensor]:
        return cast(Tensor, self.keys), cast(Tensor, self.values)


def stock_layers(base: PreTrainedModel) -> list[Any]:
    return DynamicCache(config=base.config).layers


def window_of(layer: Any) -> int:
    return int(getattr(layer, "sliding_window", UNLIMITED))


def own_layer(stock: Any, capacity: int) -> Any:
    """Return an empty layer to stand in for one of `stock_layers`."""
    has_states = isinstance(stock, LinearAttentionLayer)
    if not isinstance(stock, CacheLayerMixin):
        return LinearAttentionLayer(stock.number_of_states) if has_states else stock
    if isinstance(stock, LinearAttentionLayer):
        return HybridLayer(capacity, window_of(stock), stock.number_of_states)
    return InPlaceLayer(capacity, window_of(stock))


def strange_part(cache: Cache) -> str | None:
    """Name the class of a cache, or of its layer, if that may hold more than we can roll back."""
    if type(cache) not in (DynamicCache, StaticCache):
        return type(cache).__name__
    kinds = map(type, cache.layers)
    return next(
        (k.__name__ for k in kinds if f"{k.__module__}.{k.__name__}" not in _UNDERSTOOD), None
    )
