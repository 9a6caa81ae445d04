"""The general target: any base, through its own `forward`."""

import inspect
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from mtp.target.interface import Reading, Tree
from mtp.target.prompts import PromptBatch, fit
from mtp.target.runner import BaseRunner, context_length

# What a slot of the cache holds for a row. One that the caller masked still counts in a window.
_GAP, _MASKED, _VISIBLE = 0, 1, 2
_SHORTEST_CONTEXT = 40  # that holds the tokens by which trees are checked
_MAX_GAP_SHARE = 0.2
_RESERVED_NEW_TOKENS = 256
# The tokens that cost about as much as starting another pass does.
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 16, 512


def may_take_trees(base: PreTrainedModel) -> bool:
    """Say whether a mask and positions should be all that places a token in this base."""
    config = base.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    return (
        getattr(base, "_supports_attention_backend", False)
        and config._attn_implementation in ("sdpa", "eager")
        and context_length(base) >= _SHORTEST_CONTEXT
        and kinds <= {"full_attention", "sliding_attention"}
        and "position_ids" in inspect.signature(base.forward).parameters
    )


class GeneralTarget:
    """Gives the base what any model takes: a rectangle of tokens, a mask and positions.

    A rejected draft leaves a gap in its row, which is masked. Closing the gaps copies the cache,
    so it waits until there are many, unless the base measures distances in slots.
    """

    name: Literal["general"] = "general"
    skips_padding = False

    def __init__(
        self, base: PreTrainedModel, prompt: PromptBatch, room: int, takes_trees: bool
    ) -> None:
        self._prompt, self._dtype, self.takes_trees = prompt, base.dtype, takes_trees
        self._rows = list(range(len(prompt.mask)))  # those that the base still computes
        # transformers makes no mask for an attention function that it doesn't know.
        attention = base.config.get_text_config()._attn_implementation or "eager"
        self._is_masked = attention in ALL_MASK_ATTENTION_FUNCTIONS
        self._drafts = 0  # slots past `_slots`, which hold the last pass
        length = prompt.mask.shape[1]
        self._runner = BaseRunner(base, length + min(room, _RESERVED_NEW_TOKENS))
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

    def max_depths(self) -> list[int]:
        depths, runner = [-1] * len(self._prompt.mask), self._runner
        # Within the shortest window a draft sees all its ancestors, so a tree's mask is simple.
        window = min(runner.windows) if self.takes_trees else runner.context_length
        window = window if self._is_masked else 1
        for row, position in zip(self._rows, self._next_positions, strict=True):
            depths[row] = max(min(window, runner.context_length - position), 0) - 1
        return depths

    def read_prompt(self) -> list[Reading]:
        prompt, runner, padding = self._prompt, self._runner, self._prompt.padding
        groups, length = self._prompt_groups(), prompt.mask.shape[1]
        results, caches = {}, []
        for rows in groups:
            runner.cache = runner.new_cache(runner.capacity if len(groups) == 1 else 0)
            for index, keys, values in prompt.cached_layers():
                runner.cache.layers[index].hold(keys, values)
            skipped = 0 if prompt.cached else padding[rows[0]]
            logits, states = self._read_group(rows, skipped)
            caches.append(runner.cache)
            for index, row in enumerate(rows):
                results[row] = Reading(logits[index], states[index, padding[row] - length :])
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

    def verify(self, trees: Sequence[Tree]) -> list[Reading]:
        live = [trees[row] for row in self._rows]
        width = max(len(tree.tokens) for tree in live)
        self._tidy(width)
        ids, depths = torch.zeros(2, len(live), width, dtype=torch.long)
        ancestors = torch.eye(width, dtype=torch.bool).repeat(len(live), 1, 1)
        is_real = torch.arange(width) < torch.tensor([[len(tree.tokens)] for tree in live])
        for index, tree in enumerate(live):
            if count := len(tree.tokens):
                values = map(torch.tensor, (tree.tokens, *tree.ancestry(width)))
                ids[index, :count], depths[index, :count], ancestors[index, :count] = values
        positions = (torch.tensor(self._next_positions)[:, None] + depths) * is_real
        slides = width > 1 and self._slots.shape[1] + width > min(self._runner.windows)
        if all(tree.is_chain for tree in live) and not (slides and self.takes_trees):
            # Filler comes after a row's tokens, so they can't see it.
            mask: Any = F.pad(self._slots == _VISIBLE, (0, width), value=True)
        else:
            mask = self._tree_masks(depths, ancestors)
        logits, states = self._forward(ids, width, mask, positions)
        self._drafts = width
        places = {row: index for index, row in enumerate(self._rows)}
        parts = [(places.get(row, 0), slice(len(tree.tokens))) for row, tree in enumerate(trees)]
        return [Reading(logits[part], states[part]) for part in parts]

    def keep(self, paths: Sequence[Sequence[int]], stale: Sequence[int]) -> None:
        live, start = [paths[row] for row in self._rows], self._slots.shape[1]
        moves = [
            (index, start + node, start + depth)
            for index, path in enumerate(live)
            for depth, node in enumerate(path)
            if node != depth
        ]
        if moves:
            self._move(*torch.tensor(moves).T)
        gained = torch.tensor([len(path) for path in live])
        lost = torch.tensor([stale[row] for row in self._rows])
        from_end = (self._slots != _GAP).flip(1).cumsum(1).flip(1)
        old = self._slots.masked_fill(from_end <= lost[:, None], _GAP)
        new = (torch.arange(self._drafts) < gained[:, None]) * _VISIBLE
        self._slots, self._drafts = torch.cat([old, new], dim=1), 0
        self._next_positions = (torch.tensor(self._next_positions) + gained - lost).tolist()

    def retire(self, rows: Sequence[int]) -> None:
        kept = [index for index, row in enumerate(self._rows) if row not in rows]
        if len(kept) < len(self._rows):
            self._rows = [self._rows[index] for index in kept]
            self._next_positions = [self._next_positions[index] for index in kept]
            self._close_gaps(torch.tensor(kept))

    def append_to(self, cache: Cache, count: int) -> None:
        self._close_gaps(torch.arange(len(self._slots)))
        for index, layer in enumerate(self._runner.cache.layers):
            if layer.is_initialized:
                keys, values = (fit(states, count) for states in layer.release())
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
        self, inputs: Tensor, keep: int, mask: Any, positions: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        options = {"attention_mask": mask}
        if torch.is_tensor(mask) and mask.ndim == 2:
            options = {} if mask.all() else {"attention_mask": mask.long()}
        if positions is not None and self._prompt.positions is not None:
            options["position_ids"] = positions
        with self._mode():
            return self._runner.forward(inputs, keep, **options)

    def _tree_masks(self, depths: Tensor, ancestors: Tensor) -> Tensor | dict[str, Tensor]:
        """Return what to add to attention's scores; if the layers differ, for each type of them."""
        length, windows = self._slots.shape[1], sorted(set(self._runner.windows))
        ages = length + depths[..., None] - torch.arange(length)
        masks = []
        for window in windows:
            text = (self._slots == _VISIBLE)[:, None] & (ages < window)
            visible = torch.cat([text[..., max(length - window + 1, 0) :], ancestors], dim=2)
            scores = torch.zeros(visible.shape, dtype=self._dtype)
            masks.append(scores.masked_fill(~visible, torch.finfo(self._dtype).min)[:, None])
        kinds = ("sliding_attention", "full_attention")
        return masks[0] if len(masks) == 1 else dict(zip(kinds, masks, strict=True))

    def _move(self, rows: Tensor, sources: Tensor, targets: Tensor) -> None:
        with self._mode():
            for layer in self._runner.cache.layers:
                for entries in (layer.keys, layer.values) if layer.is_initialized else ():
                    entries[rows, :, targets] = entries[rows, :, sources]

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


def _join(parts: tuple[Tensor, ...], length: int) -> Tensor:
    return torch.cat([fit(part, length) for part in parts])
