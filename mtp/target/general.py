"""The general target: any base, through its own `forward`.

What a base allows is found by trial, and not from a list: it gets trees if it takes a 4-D mask, or
else chains, or else plain decoding.

Rejected drafts leave masked gaps in its cache, which are closed when they grow many.
"""

from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.cache_utils import LinearAttentionLayer

from mtp.block.cache import bucket
from mtp.block.saved import CacheEntries, SavedCache
from mtp.target.interface import CHECKPOINT_FROM_END, ModelOutput, Tree
from mtp.target.layers import UNLIMITED
from mtp.target.prompts import PromptBatch, fit
from mtp.target.recurrent import (
    MAX_LEAD,
    RecurrentStates,
    copy_states,
    load_states,
    save_states,
    set_length,
)
from mtp.target.runner import BaseRunner, CompiledRunner, attention_windows, context_length
from mtp.target.slots import Slots

_RESERVED_NEW_TOKENS = 256
# The tokens that cost about as much as starting another pass does.
_CPU_PASS_TOKENS, _GPU_PASS_TOKENS = 16, 512
# Each width is a graph to compile, and each token of a recurrent pass a state to hold.
_COMPILED_SIZES, _RECURRENT_SIZES = (0, 3, 7, 15), range(8)


class Abilities(NamedTuple):
    """What a base allows beyond chains in the batch as it was given."""

    trees: bool = False  # A mask and positions are all that places a token.
    moves_rows: bool = False  # Rows may be regrouped and dropped: nothing in it belongs to one.
    compiles: bool = False  # Its passes may have a static cache and fixed shapes.


class GeneralTarget:
    """Gives the base what any model takes: a rectangle of tokens, a mask and positions.

    It serves one request, and has a prefix only if that is one row without padding.
    """

    name: Literal["general"] = "general"
    skips_padding = False

    def __init__(
        self,
        base: PreTrainedModel,
        prompt: PromptBatch,
        room: int,
        abilities: Abilities,
        taps: tuple[int, ...] = (),
    ) -> None:
        self._prompt, self._dtype, self.takes_trees = prompt, base.dtype, abilities.trees
        self._moves_rows, (batch, length) = abilities.moves_rows, prompt.mask.shape
        self._rows = list(range(batch))  # those that the base still computes
        self._retired: Sequence[int] = []
        self._windows, self._context = attention_windows(base) or [UNLIMITED], context_length(base)
        self._pass_tokens = _CPU_PASS_TOKENS if base.device.type == "cpu" else _GPU_PASS_TOKENS
        self._recurrent: RecurrentStates | None = None
        self._capacity: int | None = None  # of a static cache
        self.sizes: Sequence[int] | None = None
        if abilities.compiles and prompt.compilation is not None:
            self._capacity = max(prompt.compilation.length, length + room) + _COMPILED_SIZES[-1] + 1
            self._runner: BaseRunner = CompiledRunner(base, prompt.compilation.call, taps)
            self.sizes = _COMPILED_SIZES
        else:
            self._runner = BaseRunner(base, length + min(room, _RESERVED_NEW_TOKENS), taps)
        # Inference mode makes small operations cheaper, but must not see weights being repacked.
        is_plain = not getattr(base, "is_quantized", False) and base.device.type != "meta"
        self._mode = torch.inference_mode if is_plain and not self._capacity else nullcontext
        # An older model may have a window or a bias by distance that its cache doesn't tell of.
        is_standard = getattr(base, "_supports_attention_backend", False)
        self._longest_with_gaps = min(self._windows) if is_standard else 0
        self._slots = Slots(prompt.mask, keeps_padding=not self._moves_rows)
        self._next_positions = [length] * batch
        if prompt.positions is not None:
            self._next_positions = (prompt.positions[:, -1] + 1).tolist()

    def add(self, prompt: PromptBatch, room: int) -> list[int]:
        """Take the prompts that it was made for."""
        self._given, self._prefix = prompt.cached, next(iter(prompt.prefixes), None)
        prompt = replace(self._prompt, prefixes=prompt.prefixes, chunk=prompt.chunk)
        if self._prefix:
            new = slice(self._prefix.length, None)
            positions = None if prompt.positions is None else prompt.positions[:, new]
            prompt = replace(prompt, inputs=prompt.inputs[:, new], positions=positions, cache=None)
        self._prompt, self._unread = prompt, prompt.inputs.shape[1]
        self._prefill = self._read_prompt()
        self._checkpoints: dict[int, CacheEntries] = {}
        return list(self._rows)

    def free(self, rows: Sequence[int]) -> None:
        del self._prefill  # It refers back to us, and would keep the cache until a collection.

    def unread(self) -> dict[int, int]:
        return dict.fromkeys(self._rows if self._unread else (), self._unread)

    def max_depth(self, row: int) -> int:
        index = self._rows.index(row)
        if self._recurrent is not None and self._recurrent.lead(row) > MAX_LEAD:
            return -1
        # Within the shortest window a draft sees all its ancestors, so a tree's mask is simple.
        window = min(self._windows) if self.takes_trees else self._context
        return max(min(window, self._context - self._next_positions[index]), 0) - 1

    def forward(
        self, trees: Mapping[int, Tree], chunks: Mapping[int, int]
    ) -> dict[int, ModelOutput]:
        """It reads the prompt's own size of chunk, so that rounding doesn't depend on company."""
        return next(self._prefill) if chunks else self._verify(trees)

    def _read_prompt(self) -> Iterator[dict[int, ModelOutput]]:
        prompt, runner, padding = self._prompt, self._runner, self._prompt.padding
        groups, length = self._prompt_groups(), prompt.mask.shape[1]
        results, caches = {}, []
        for rows in groups:
            runner.cache = runner.new_cache(runner.capacity if len(groups) == 1 else 0)
            self._take_cached()
            skipped = padding[rows[0]] if self._regroups else 0
            logits, states = yield from self._read_group(rows, skipped)
            caches.append(runner.cache)
            for index, row in enumerate(rows):
                results[row] = ModelOutput(logits[index], states[index, padding[row] - length :])
        copies = prompt.copies if self._regroups else 1
        sources = [row - row % copies for row in range(len(padding))]
        places = {row: place for place, row in enumerate(results)}
        order = [places[row] for row in sources]
        width = length - min(padding) * self._regroups
        self._slots.keep_last(width)
        if len(groups) > 1 or order != list(range(len(order))):
            self._join(caches, order, width)
        if isinstance(runner, CompiledRunner) and self._capacity:
            runner.fix(self._capacity)
        if any(isinstance(layer, LinearAttentionLayer) for layer in runner.cache.layers):
            self._recurrent = RecurrentStates(runner.cache.layers, len(padding))
            self.sizes = _RECURRENT_SIZES
        self._unread = 0
        yield {row: results[source] for row, source in enumerate(sources)}

    def _verify(self, trees: Mapping[int, Tree]) -> dict[int, ModelOutput]:
        live = [trees.get(row, Tree([], [])) for row in self._rows]
        width = max(len(tree.tokens) for tree in live)
        if self._capacity and width > 1:
            width = max(bucket(width), _COMPILED_SIZES[1] + 1)
        self._tidy(width)
        ids, depths = torch.zeros(2, len(live), width, dtype=torch.long)
        ancestors = torch.eye(width, dtype=torch.bool).repeat(len(live), 1, 1)
        is_real = torch.arange(width) < torch.tensor([[len(tree.tokens)] for tree in live])
        for index, tree in enumerate(live):
            if count := len(tree.tokens):
                values = map(torch.tensor, (tree.tokens, *tree.ancestry(width)))
                ids[index, :count], depths[index, :count], ancestors[index, :count] = values
        positions = (torch.tensor(self._next_positions)[:, None] + depths) * is_real
        # A window may be the cache's alone, and then even a chain needs our mask.
        slides = width > 1 and self._slots.length + width > min(self._windows)
        if self.takes_trees and (self._capacity or slides or not all(t.is_chain for t in live)):
            mask: Any = self._slots.masks(
                depths, ancestors, self._windows, self._dtype, self._capacity
            )
        elif self._runner.attention_layers:  # Filler follows a row's tokens, so they can't see it.
            mask = F.pad(self._slots.visible, (0, width), value=True)
        else:
            mask = torch.ones_like(is_real)
        if self._recurrent is not None:
            self._recurrent.record(width)
        # `zeros` made the ids a view, whose offset a compiled call would be guarded by.
        logits, states = self._forward(self._rows, ids.clone(), width, mask, positions)
        self._slots.unverified = width
        places = {row: index for index, row in enumerate(self._rows)}
        parts = {row: (places[row], slice(len(tree.tokens))) for row, tree in trees.items()}
        return {row: ModelOutput(logits[part], states[part]) for row, part in parts.items()}

    def commit(self, paths: Mapping[int, Sequence[int]], stale: Mapping[int, int]) -> None:
        if not (self._slots.unverified or any(stale.values())):
            return
        live, start = [paths.get(row, ()) for row in self._rows], self._slots.length
        moves = [
            (index, start + node, start + depth)
            for index, path in enumerate(live)
            for depth, node in enumerate(path)
            if node != depth
        ]
        gained, lost = [len(path) for path in live], [stale.get(row, 0) for row in self._rows]
        with self._mode():
            if moves:
                self._move(*torch.tensor(moves).T)
            if self._recurrent is not None:
                self._recurrent.keep(gained, lost, self._retired)
        if isinstance(self._runner, CompiledRunner) and not any(gained):
            self._runner.erase(start, self._slots.unverified)
        self._slots.settle(gained, lost)
        changes = zip(self._next_positions, gained, lost, strict=True)
        self._next_positions = [position + up - down for position, up, down in changes]

    def retire(self, rows: Sequence[int]) -> None:
        self._retired = rows
        kept = [index for index, row in enumerate(self._rows) if row not in rows]
        if len(kept) < len(self._rows) and self._moves_rows and not self._capacity:
            self._rows = [self._rows[index] for index in kept]
            self._next_positions = [self._next_positions[index] for index in kept]
            self._close_gaps(kept)

    def save(self, row: int) -> SavedCache:
        self._slots.drop_trailing_gaps()
        length, layers = self._slots.length, self._runner.cache.layers
        entries: CacheEntries = {
            (layers.index(layer), name): getattr(layer, name)
            for layer in self._runner.attention_layers
            for name in ("keys", "values")
        }
        saved = SavedCache.of(entries, length, self._prefix)
        if self._recurrent is None:
            return saved
        return replace(saved, checkpoints=self._checkpoints | {length: save_states(layers)})

    def append_to(self, cache: Cache, count: int) -> None:
        self._close_gaps(range(len(self._rows)))
        attention, length = self._runner.attention_layers, self._slots.length
        for index, layer in enumerate(self._runner.cache.layers):
            if layer in attention:
                keys, values = (fit(entries[:, :, :length], count) for entries in layer.release())
                cache.update(keys, values, index)
            if isinstance(layer, LinearAttentionLayer):
                copy_states(layer, cache.layers[index])
                set_length(cache.layers[index], self._given + count)

    @property
    def _regroups(self) -> bool:
        return self._moves_rows and not self._prompt.cached

    def _take_cached(self) -> None:
        layers = self._runner.cache.layers
        if prefix := self._prefix:
            entries: Any = prefix.joined()
            for index in {index for index, _ in entries}:
                layers[index].hold(entries[index, "keys"], entries[index, "values"])
            if prefix.checkpoints is not None:
                self._checkpoints[prefix.length] = prefix.checkpoints[prefix.length]
                load_states(layers, prefix.checkpoints[prefix.length], prefix.length)
        for index, keys, values in self._prompt.cached_entries():
            layers[index].hold(keys, values)
        for theirs, ours in zip(self._prompt.cache_layers, layers, strict=False):
            copy_states(theirs, ours)
            set_length(ours, self._prompt.cached)

    def _prompt_groups(self) -> list[list[int]]:
        """Group the distinct rows, longest first, so that little padding is computed."""
        prompt, padding = self._prompt, self._prompt.padding
        if not self._regroups:
            return [list(range(len(padding)))]
        groups: list[list[int]] = []
        for row in sorted(range(0, len(padding), prompt.copies), key=padding.__getitem__):
            if groups and padding[row] - padding[groups[-1][0]] <= self._pass_tokens:
                groups[-1].append(row)
            else:
                groups.append([row])
        return groups

    def _read_group(
        self, rows: list[int], skipped: int
    ) -> Generator[dict[int, ModelOutput], None, tuple[Tensor, Tensor]]:
        prompt, layers = self._prompt, self._runner.cache.layers
        count, states = prompt.inputs.shape[1], list[Tensor]()
        starts, checkpoint = {*range(skipped, count, prompt.chunk or count)}, None
        if prompt.prefixes and any(isinstance(layer, LinearAttentionLayer) for layer in layers):
            starts.add(checkpoint := max(count - CHECKPOINT_FROM_END, skipped))
        for start, stop in pairwise([*sorted(starts), count]):
            if states:
                if start == checkpoint:
                    self._checkpoints[prompt.cached + start] = save_states(layers)
                self._unread = count - start
                yield {}
            logits, hidden = self._forward(
                rows,
                prompt.inputs[rows, start:stop],
                1,
                prompt.mask[rows, skipped : prompt.cached + stop],
                None if prompt.positions is None else prompt.positions[rows, start:stop],
            )
            states.append(hidden)
        return logits, torch.cat(states, dim=1)

    def _join(self, caches: list[Any], order: list[int], width: int) -> None:
        runner = self._runner
        runner.cache = runner.new_cache(runner.capacity)
        for layer, *parts in zip(runner.cache.layers, *(c.layers for c in caches), strict=True):
            held = [part.release() for part in parts if part.keys is not None]
            kinds = zip(*held, strict=True)
            if joined := [torch.cat([fit(e, width) for e in kind])[order] for kind in kinds]:
                layer.hold(*joined)

    def _forward(
        self, rows: list[int], inputs: Tensor, keep: int, mask: Any, positions: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        options, planes = {"attention_mask": mask}, self._prompt.planes
        if torch.is_tensor(mask) and mask.ndim == 2:
            options = {} if mask.all() else {"attention_mask": mask.long()}
        if positions is not None and self._prompt.positions is not None:
            if planes is not None:
                positions = positions + planes[:, rows].to(positions.device)
            options["position_ids"] = positions
        with self._mode():
            return self._runner.forward(inputs, keep, **options)

    def _move(self, rows: Tensor, sources: Tensor, targets: Tensor) -> None:
        for layer in self._runner.attention_layers:
            for entries in (layer.keys, layer.values):
                entries[rows, :, targets] = entries[rows, :, sources]

    def _tidy(self, coming: int) -> None:
        """Closing gaps copies the cache, so it waits until they are many, or would be counted."""
        slots = self._slots
        slots.drop_trailing_gaps()
        is_full = slots.length + coming > (self._capacity or UNLIMITED)
        is_counted = slots.has_gaps and slots.length + coming > self._longest_with_gaps
        if slots.is_wasteful or is_counted or is_full:
            self._close_gaps(range(len(self._rows)))
        if self._capacity and slots.length + coming > self._capacity:  # a larger tree than usual
            assert isinstance(self._runner, CompiledRunner)
            self._capacity += coming
            self._runner.fix(self._capacity)
        with self._mode():
            self._runner.cut(slots.length)

    def _close_gaps(self, kept: Sequence[int]) -> None:
        """Make those rows a batch that is padded only on the left."""
        rows = torch.tensor(kept)[:, None]
        order = self._slots.close_gaps(rows)
        for layer in self._runner.attention_layers:
            layer.hold(*(entries[rows, :, order].transpose(1, 2) for entries in layer.release()))
