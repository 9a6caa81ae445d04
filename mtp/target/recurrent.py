"""Rolling back convolutional and recurrent states, each row of a batch by its own amount."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import LinearAttentionLayer

from mtp.block.saved import CacheEntries
from mtp.target.interface import UndraftableError

MAX_LEAD = 4  # A row that is further ahead of the slowest waits, as each token of that is a state.


class RecurrentStates:
    """A pass records its state after each token, and each row goes on from the one it accepted.

    A row that runs ahead of the others may have to go back further, so it also keeps its states
    since the slowest row's length. Nothing older is held.
    """

    def __init__(self, layers: Sequence[Any], batch: int) -> None:
        """`layers` have read the prompt."""
        self._layers = [layer for layer in layers if isinstance(layer, LinearAttentionLayer)]
        self._convolutions = list(_initialised(self._layers, "conv_states"))
        self._recurrences = list(_initialised(self._layers, "recurrent_states"))
        if self._recurrences and not hasattr(Cache, "get_recurrent_states_to_keep"):
            raise UndraftableError(
                "this release of transformers can't roll a recurrent state back; upgrade it"
            )
        self._trails: list[list[list[Tensor]]] = [[] for _ in range(batch)]
        self._width = 0  # of the last pass, until it is kept
        self._before: list[Tensor] = []

    def lead(self, row: int) -> int:
        return len(self._trails[row])

    def record(self, width: int) -> None:
        """Prepare for a pass over that many tokens."""
        self._width = width
        # Some families' step for one token updates a state in place, before it is recorded.
        self._before = [layer.recurrent_states[index].clone() for layer, index in self._recurrences]
        options = {"recurrent_states_to_keep": width} if self._recurrences else {}
        for layer in self._layers:
            layer.activate_past_recording(**options)

    def keep(self, gained: Sequence[int], lost: Sequence[int], retired: Collection[int]) -> None:
        """Keep that many of the pass's tokens in each row, or take that many earlier ones off."""
        if not self._width and not any(lost):
            return
        leads = [len(t) + up - down for t, up, down in zip(self._trails, gained, lost, strict=True)]
        slowest = min(lead for row, lead in enumerate(leads) if row not in retired)
        current = []
        for row, trail in enumerate(self._trails):
            *past, last = [
                trail[index] if index < len(trail) else self._after(row, index - len(trail))
                for index in range(min(slowest, leads[row]), leads[row] + 1)
            ]
            current.append(last)
            # Views would hold on to the whole pass's record, and the next pass overwrites its end.
            known = len(trail[slowest:])
            self._trails[row] = past[:known] + [[s.clone() for s in new] for new in past[known:]]
        stacked = map(torch.stack, zip(*current, strict=True))
        for layer, index in self._convolutions:
            layer.conv_states[index] = next(stacked)
        for layer, index in self._recurrences:
            layer.recurrent_states[index] = next(stacked)
            layer.recurrent_states_history[index] = []
        self._width, self._before = 0, []

    def _after(self, row: int, tokens: int) -> list[Tensor]:
        """Return a row's states after that many of the pass's tokens."""
        states = [
            layer.conv_states[index][row].narrow(-1, tokens, layer.conv_kernel_size[index])
            for layer, index in self._convolutions
        ]
        for number, (layer, index) in enumerate(self._recurrences):
            history = self._before[number : number + 1]
            history += [*layer.recurrent_states_history[index][1:], layer.recurrent_states[index]]
            if len(history) != self._width + 1:
                raise UndraftableError("the model doesn't record its recurrent state by token")
            states.append(history[tokens][row])
        return states


def copy_states(source: Any, target: Any) -> None:
    """Give one cache layer the states of another, if that has any."""
    if not isinstance(source, LinearAttentionLayer):
        return
    for name in ("conv_states", "recurrent_states"):
        for _, index in _initialised([source], name):
            _set_state(target, name, index, getattr(source, name)[index])
    target.has_previous_state.update(source.has_previous_state)


def save_states(layers: Sequence[Any]) -> CacheEntries:
    return {
        (number, name, index): getattr(layer, name)[index].clone()
        for number, layer in enumerate(layers)
        if isinstance(layer, LinearAttentionLayer)
        for name in ("conv_states", "recurrent_states")
        for _, index in _initialised([layer], name)
    }


def load_states(layers: Sequence[Any], saved: Any, length: int) -> None:
    """Give empty layers what `save_states` returned after that many tokens."""
    for (number, name, index), state in saved.items():
        _set_state(layers[number], name, index, state)
        layers[number].has_previous_state[index] = True
        set_length(layers[number], length)


def _set_state(layer: Any, name: str, index: int, state: Tensor) -> None:
    if not getattr(layer, f"is_{name}_initialized")[index]:
        layer.lazy_initialization(**{name: state}, state_idx=index)
    getattr(layer, name)[index].copy_(state)


def set_length(layer: Any, length: int) -> None:
    """Newer releases count a recurrent layer's tokens, and may take the cache's length from it."""
    if hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(length)


def _initialised(layers: Sequence[Any], name: str) -> Iterator[tuple[Any, int]]:
    for layer in layers:
        flags = getattr(layer, f"is_{name}_initialized")
        yield from ((layer, index) for index, is_set in flags.items() if is_set)
