"""Passes of the base's own `forward` that return its final hidden states and can be rolled back."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import Cache, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer

from mtp.target.interface import UndraftableError
from mtp.target.layers import (
    UNLIMITED,
    FixedLayer,
    InPlaceLayer,
    own_layer,
    stock_layers,
    window_of,
)
from mtp.target.recurrent import set_length
from mtp.target.view import fast_view

# It differs between transformers releases, and between families.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


def attention_windows(base: PreTrainedModel) -> list[int]:
    """Return how far back each layer that holds keys and values looks."""
    return [window_of(layer) for layer in stock_layers(base) if isinstance(layer, DynamicLayer)]


def context_length(base: PreTrainedModel) -> int:
    length = getattr(base.config.get_text_config(), "max_position_embeddings", None)
    return length if isinstance(length, int) and length > 0 else UNLIMITED


def rope_switches(base: PreTrainedModel) -> dict[str, int]:
    """For each kind of RoPE that goes by a pass's longest position, the length that changes it."""
    config = base.config.get_text_config()
    settings, switches = getattr(config, "rope_parameters", None) or {}, {}
    for rope in (settings, *(value for value in settings.values() if isinstance(value, dict))):
        if (kind := rope.get("rope_type")) == "dynamic":
            switches[kind] = config.max_position_embeddings
        elif kind == "longrope":
            longest = config.max_position_embeddings
            switch = rope.get("original_max_position_embeddings", longest)
            switches[kind] = min(switch, switches.get(kind, switch))
    return switches


def takes_positions(base: PreTrainedModel) -> bool:
    return "position_ids" in inspect.signature(type(base).forward).parameters


def cache_name(base: PreTrainedModel) -> str:
    parameters = inspect.signature(type(base).forward).parameters
    return next((name for name in CACHE_NAMES if name in parameters), "past_key_values")


def input_device(base: PreTrainedModel) -> torch.device:
    """Offloaded weights are on the meta device, and accelerate moves the inputs itself."""
    return torch.device("cpu") if base.device.type == "meta" else base.device


@contextmanager
def final_states(model: PreTrainedModel, keep: int) -> Iterator[list[Tensor]]:
    """Collect the states of this thread's passes, which compute only their last `keep` logits."""
    seen: list[Tensor] = []
    caller = threading.get_ident()

    def record(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if threading.get_ident() != caller:
            return None
        seen.append(inputs[0])
        return (inputs[0][:, -keep:], *inputs[1:])

    # `output_hidden_states` would keep every layer's states and leave hooks on the base.
    with model.get_output_embeddings().register_forward_pre_hook(record):
        yield seen


@contextmanager
def layer_inputs(model: PreTrainedModel, taps: tuple[int, ...]) -> Iterator[dict[int, Tensor]]:
    """Collect the inputs of those decoder layers, in this thread's passes."""
    seen: dict[int, Tensor] = {}
    caller = threading.get_ident()

    def record(tap: int, _: nn.Module, inputs: tuple[Tensor, ...], named: dict[str, Any]) -> None:
        if threading.get_ident() == caller:
            seen[tap] = inputs[0] if inputs else named["hidden_states"]

    with ExitStack() as hooks:
        for tap in taps:
            hook = partial(record, tap)
            hooks.enter_context(
                _decoder_layers(model)[tap].register_forward_pre_hook(hook, with_kwargs=True)
            )
        yield seen


def _decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) >= count:
            return module
    raise UndraftableError("the head reads the model's layers, which aren't in a list")


def _joined(tapped: list[Tensor], final: Tensor) -> Tensor:
    return torch.cat([*(state.to(final) for state in tapped), final], -1) if tapped else final


class BaseRunner:
    """One run of a base over a growing text, in eager mode."""

    def __init__(self, base: PreTrainedModel, capacity: int, taps: tuple[int, ...] = ()) -> None:
        """`capacity` is the number of positions to reserve; the cache grows past it if needed."""
        self._model, self._device, self._taps = fast_view(base), input_device(base), taps
        self._stock, self._cache_name = stock_layers(base), cache_name(base)
        self.capacity, self.cache = capacity, self.new_cache(capacity)

    @property
    def attention_layers(self) -> list[Any]:
        kinds = InPlaceLayer, FixedLayer
        return [one for one in self.cache.layers if isinstance(one, kinds) and one.is_initialized]

    def new_cache(self, capacity: int) -> Any:
        cache = DynamicCache()
        cache.layers = [own_layer(layer, capacity) for layer in self._stock]
        return cache

    @torch.no_grad()
    def forward(self, token_ids: Tensor, keep: int, **inputs: Any) -> tuple[Tensor, Tensor]:
        """Append `token_ids` [batch, seq], or embeddings [batch, seq, H], with any other `inputs`.

        Returns the logits of the last `keep` positions and the hidden states of all of them.
        """
        with (
            final_states(self._model, keep) as seen,
            layer_inputs(self._model, self._taps) as tapped,
        ):
            output = self._model(**self._arguments(token_ids, inputs))
        if not seen:
            raise UndraftableError("the model doesn't call its output layer as a module")
        return output.logits, _joined([tapped[tap] for tap in self._taps], seen[0])

    def cut(self, length: int) -> None:
        """Forget all but the first `length` positions."""
        for layer in self.attention_layers:
            layer.keys, layer.values = layer.keys[:, :, :length], layer.values[:, :, :length]
        for layer in self.cache.layers:
            set_length(layer, length)

    def _arguments(self, token_ids: Tensor, inputs: dict[str, Any]) -> dict[str, Any]:
        inputs["input_ids" if token_ids.ndim == 2 else "inputs_embeds"] = token_ids
        moved: dict[str, Any] = tree_map_only(Tensor, lambda t: t.to(self._device), inputs)
        return moved | {self._cache_name: self.cache, "use_cache": True, "return_dict": True}


class CompiledRunner(BaseRunner):
    """Reads the prompt eagerly, and then runs passes of fixed shapes through a compiled call."""

    def __init__(
        self, base: PreTrainedModel, call: Callable[..., Any], taps: tuple[int, ...]
    ) -> None:
        super().__init__(base, 0, taps)
        self._call = call
        self._start: Tensor | None = None

    def fix(self, capacity: int) -> None:
        """Move the cache to buffers that stay where they are."""
        self._start = torch.zeros((), dtype=torch.long, device=self._device)
        torch._dynamo.mark_static_address(self._start)
        attention, start = self.attention_layers, self._start
        self.cache = Cache(
            [
                FixedLayer(capacity, start, *layer.release()) if layer in attention else layer
                for layer in self.cache.layers
            ]
        )

    @torch.no_grad()
    def forward(self, token_ids: Tensor, keep: int, **inputs: Any) -> tuple[Tensor, Tensor]:
        if self._start is None:
            return super().forward(token_ids, keep, **inputs)
        # A hook of ours would break the graph. transformers' own are made to be traced.
        output = self._call(**self._arguments(token_ids, inputs), output_hidden_states=True)
        states = output.hidden_states
        return output.logits, _joined([states[tap] for tap in self._taps], states[-1])

    def cut(self, length: int) -> None:
        assert self._start is not None
        self._start.fill_(length)

    def erase(self, start: int, count: int) -> None:
        """Attention multiplies unused slots by zero, so they must not keep a draft's overflow."""
        for layer in self.attention_layers:
            for entries in layer.release():
                entries[:, :, start : start + count] = 0
