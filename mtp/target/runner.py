"""Passes of the base model that return its final hidden states and can be rolled back."""

import inspect
import sys
import threading
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from mtp.target.cpu_view import cpu_view

UNLIMITED = sys.maxsize


class InPlaceLayer(DynamicLayer):
    """A cache layer that appends in place, where `DynamicLayer` copies itself at every pass.

    `keys` and `values` stay views of the filled part, so the inherited `crop` works unchanged.
    A layer with a `window` keeps every position too, so that it rolls back, but shows only those
    that the window reaches.
    """

    def __init__(self, capacity: int, window: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.capacity, self._window, self.is_sliding = capacity, window, window < UNLIMITED
        self._stores: tuple[Tensor, Tensor] | None = None

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[2]
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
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

    def batch_repeat_interleave(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)
        self._stores = None

    def hold(self, keys: Tensor, values: Tensor) -> None:
        """Replace the contents."""
        self.lazy_initialization(keys, values)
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


def can_roll_back(cache: Cache) -> bool:
    kinds = {type(layer) for layer in getattr(cache, "layers", [None])}
    return type(cache) is DynamicCache and kinds <= {DynamicLayer, DynamicSlidingWindowLayer}


def attention_windows(base: PreTrainedModel) -> list[int]:
    """Return how far back each layer looks, or refuse a base that can't be rolled back."""
    stock = DynamicCache(config=base.config)
    if getattr(base, "_is_stateful", False) or not can_roll_back(stock):
        raise ValueError(
            f"{type(base).__name__} keeps a state that can't be rolled back when a draft is "
            "rejected; use a base with full or sliding-window attention only"
        )
    return [getattr(layer, "sliding_window", UNLIMITED) for layer in stock.layers]


def context_length(base: PreTrainedModel) -> int:
    return int(getattr(base.config.get_text_config(), "max_position_embeddings", UNLIMITED))


class BaseRunner:
    """One run of a base model over a growing text."""

    def __init__(self, base: PreTrainedModel, capacity: int) -> None:
        """`capacity` is the number of positions to reserve; the cache grows past it if needed."""
        self._model = cpu_view(base)
        # Offloaded weights are on the meta device, and accelerate moves the inputs itself.
        self._device = torch.device("cpu") if base.device.type == "meta" else base.device
        self.windows = attention_windows(base)
        self.capacity, self.cache = capacity, self.new_cache(capacity)
        self.context_length = context_length(base)
        parameters = inspect.signature(base.forward).parameters
        self._cache_name = "cache" if "cache" in parameters else "past_key_values"

    def new_cache(self, capacity: int) -> Any:
        cache = DynamicCache()
        cache.layers = [InPlaceLayer(capacity, window) for window in self.windows]
        return cache

    @torch.no_grad()
    def forward(self, token_ids: Tensor, keep: int, **inputs: Any) -> tuple[Tensor, Tensor]:
        """Append `token_ids` [batch, seq], or embeddings [batch, seq, H], with any other `inputs`.

        Returns the logits of the last `keep` positions and the hidden states of all of them.
        """
        inputs["input_ids" if token_ids.ndim == 2 else "inputs_embeds"] = token_ids
        arguments = tree_map_only(Tensor, lambda tensor: tensor.to(self._device), inputs)
        arguments[self._cache_name] = self.cache
        seen: list[Tensor] = []
        caller = threading.get_ident()

        def record(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
            if threading.get_ident() != caller:
                return None
            seen.append(inputs[0])
            return (inputs[0][:, -keep:], *inputs[1:])

        # `output_hidden_states` would keep every layer's states and leave hooks on the base.
        with self._model.get_output_embeddings().register_forward_pre_hook(record):
            output = self._model(**arguments, use_cache=True, return_dict=True)
        if not seen:
            raise ValueError(
                f"{type(self._model).__name__} does not call its output embeddings as a module, "
                "so its final hidden states can't be read; use the model without compiling it"
            )
        return output.logits, seen[0]

    def drop(self, count: int) -> None:
        """Forget the last `count` positions."""
        if count:
            self.cache.crop(-count)
