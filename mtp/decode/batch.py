"""The base's cache for rows that grow by different amounts."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, PreTrainedModel

from mtp.decode.base_model import BaseRunner
from mtp.decode.prompt import Prompt
from mtp_kernels.cpu_linear import LinearTuner

# What a slot of the cache holds for a row. One that the caller masked still counts in a window.
_GAP, _MASKED, _VISIBLE = 0, 1, 2
_MAX_GAP_SHARE = 0.2
_RESERVED_NEW_TOKENS = 256
# The tokens that cost about as much as starting another pass does.
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 16, 512


class Batch:
    """Gives the base what any model takes: a rectangle of tokens, a mask and positions.

    A rejected draft leaves a gap in its row, which is masked. Closing the gaps copies the cache,
    so it waits until there are many, unless the base measures distances in slots.
    """

    def __init__(
        self, base: PreTrainedModel, tuner: LinearTuner, prompt: Prompt, room: int
    ) -> None:
        self._prompt = prompt
        length = prompt.mask.shape[1]
        self._runner = BaseRunner(base, length + min(room, _RESERVED_NEW_TOKENS), tuner)
        self._pass_tokens = _CPU_PASS_TOKENS if base.device.type == "cpu" else _GPU_PASS_TOKENS
        # Inference mode makes small operations cheaper, but must not see weights being repacked.
        is_plain = not getattr(base, "is_quantized", False) and base.device.type != "meta"
        self._mode = torch.inference_mode if is_plain else nullcontext
        # An older model may have a window or a bias by distance that its cache doesn't tell of.
        is_standard = getattr(base, "_supports_attention_backend", False)
        self._longest_with_gaps = min(self._runner.windows) if is_standard else 0
        is_started = torch.arange(length) >= torch.tensor(prompt.padding)[:, None]
        self._slots = torch.where(prompt.mask, _VISIBLE, _MASKED) * is_started
        self._next_positions = [length] * len(prompt.mask)
        if prompt.positions is not None:
            self._next_positions = (prompt.positions[:, -1] + 1).tolist()

    def context_room(self) -> list[int]:
        """Return how many more tokens each row can read within the base's context."""
        return [self._runner.context_length - position for position in self._next_positions]

    def read_prompt(self) -> list[tuple[Tensor, Tensor]]:
        """Return each row's next logits [vocabulary] and its states [seq, H], without padding."""
        prompt, runner, padding = self._prompt, self._runner, self._prompt.padding
        groups, length = self._prompt_groups(), prompt.mask.shape[1]
        results, caches = {}, []
        for rows in groups:
            runner.cache = runner.new_cache(runner.capacity if len(groups) == 1 else 0)
            if prompt.cache is not None and prompt.cached:
                _copy_cache(prompt.cache, runner.cache)
            skipped = 0 if prompt.cached else padding[rows[0]]
            logits, states = self._read_group(rows, skipped)
            caches.append(runner.cache)
            for index, row in enumerate(rows):
                results[row] = logits[index, 0], states[index, padding[row] - length :]
        sources = [row - row % prompt.copies for row in range(len(padding))]
        places = {row: place for place, row in enumerate(results)}
        order = [places[row] for row in sources]
        width = caches[0].get_seq_length()
        self._slots = self._slots[:, -width:]
        if len(groups) > 1 or order != list(range(len(order))):
            runner.cache = runner.new_cache(runner.capacity)
            for layer, *parts in zip(runner.cache.layers, *(c.layers for c in caches), strict=True):
                held = [part.release() for part in parts if part.is_initialized]
                if held:
                    layer.hold(*(_join(kind, width)[order] for kind in zip(*held, strict=True)))
        return [results[row] for row in sources]

    def extend(self, tokens: list[list[int]]) -> tuple[Tensor, Tensor]:
        """Append each row's tokens, if any. Return logits and states, padded on the right."""
        width = max(map(len, tokens))
        self._tidy(width)
        ids = torch.tensor([row + [0] * (width - len(row)) for row in tokens])
        counts = [len(row) for row in tokens]
        offsets = torch.arange(width)
        is_real = offsets < torch.tensor(counts)[:, None]
        positions = (torch.tensor(self._next_positions)[:, None] + offsets) * is_real
        # Filler comes after a row's tokens, so they can't see it.
        mask = F.pad(self._slots == _VISIBLE, (0, width), value=True)
        result = self._forward(ids, width, mask, positions)
        self._slots = torch.cat([self._slots, is_real * _VISIBLE], dim=1)
        self._move_positions(counts, 1)
        return result

    def forget(self, counts: list[int]) -> None:
        """Forget the last `counts[row]` tokens of each row."""
        if any(counts):
            from_end = (self._slots != _GAP).flip(1).cumsum(1).flip(1)
            self._slots = self._slots.masked_fill(from_end <= torch.tensor(counts)[:, None], _GAP)
            self._move_positions(counts, -1)

    def keep(self, rows: list[int]) -> None:
        """Drop all other rows."""
        self._next_positions = [self._next_positions[row] for row in rows]
        self._close_gaps(torch.tensor(rows))

    def append_to(self, cache: Cache, count: int) -> None:
        """Give `cache` each row's last `count` positions, as plain decoding would have."""
        self._close_gaps(torch.arange(len(self._slots)))
        for index, layer in enumerate(self._runner.cache.layers):
            if layer.is_initialized:
                keys, values = (_fit(states, count) for states in layer.release())
                cache.update(keys, values, index)

    def _prompt_groups(self) -> list[list[int]]:
        """Group the distinct rows, longest first, so that little padding is computed."""
        prompt, padding = self._prompt, self._prompt.padding
        if prompt.cached:
            return [list(range(len(padding)))]
        groups: list[list[int]] = []
        for row in sorted(range(0, len(padding), prompt.copies), key=padding.__getitem__):
            if groups and padding[row] - padding[groups[-1][0]] <= self._pass_tokens:
                groups[-1].append(row)
            else:
                groups.append([row])
        return groups

    def _read_group(self, rows: list[int], skipped: int) -> tuple[Tensor, Tensor]:
        prompt, states = self._prompt, []
        count = prompt.inputs.shape[1]
        for start in range(skipped, count, prompt.chunk or count):
            stop = start + (prompt.chunk or count)
            logits, hidden = self._forward(
                prompt.inputs[rows, start:stop],
                1,
                prompt.mask[rows, skipped : prompt.cached + stop],
                None if prompt.positions is None else prompt.positions[rows, start:stop],
            )
            states.append(hidden)
        return logits, torch.cat(states, dim=1)

    def _forward(
        self, inputs: Tensor, keep: int, mask: Tensor, positions: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        options = {} if mask.all() else {"attention_mask": mask.long()}
        if positions is not None and self._prompt.positions is not None:
            options["position_ids"] = positions
        with self._mode():
            logits, states = self._runner.forward(inputs, keep, **options)
        logits[0, 0, 0].item()  # Waits for the device, so that the pass can be timed.
        return logits, states

    def _move_positions(self, counts: list[int], sign: int) -> None:
        pairs = zip(self._next_positions, counts, strict=True)
        self._next_positions = [position + sign * count for position, count in pairs]

    def _tidy(self, coming: int) -> None:
        is_used = self._slots != _GAP
        length = int(is_used.any(0).nonzero()[-1]) + 1
        self._runner.drop(self._slots.shape[1] - length)
        self._slots, is_used = self._slots[:, :length], is_used[:, :length]
        is_wasteful = is_used.sum(1).max() < (1 - _MAX_GAP_SHARE) * length
        has_gaps = (is_used[:, :-1] & ~is_used[:, 1:]).any()
        if is_wasteful or (has_gaps and length + coming > self._longest_with_gaps):
            self._close_gaps(torch.arange(len(is_used)))

    def _close_gaps(self, rows: Tensor) -> None:
        """Make `rows` a batch that is padded only on the left."""
        is_used = self._slots[rows] != _GAP
        order = is_used.sort(dim=1, stable=True).indices[:, -int(is_used.sum(1).max()) :]
        self._slots = self._slots[rows[:, None], order]
        for layer in self._runner.cache.layers:
            if layer.is_initialized:
                layer.hold(*(s[rows[:, None], :, order].transpose(1, 2) for s in layer.release()))


def _fit(states: Tensor, length: int) -> Tensor:
    """Cut or pad keys or values on the left."""
    return F.pad(states, (0, 0, length - states.shape[2], 0))


def _join(parts: tuple[Tensor, ...], length: int) -> Tensor:
    return torch.cat([_fit(part, length) for part in parts])


def _copy_cache(source: Any, target: Any) -> None:
    for old, new in zip(source.layers, target.layers, strict=False):
        # A sliding layer has dropped its oldest positions, which the window hides anyway.
        if length := old.get_seq_length():
            new.hold(_fit(old.keys, length), _fit(old.values, length))
