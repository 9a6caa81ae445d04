"""The fused target: the base's own weights on our block.

It reads them where they lie: a copy would double the memory, and would go stale unnoticed after a
write through `.data`. People change models between calls, so every call checks each module against
the family's stock code, and every pass checks the weights' addresses. On first use, its logits must
match the base's own, as `checks.py` defines.

On a CPU, a pass is one compiled call for all layers and one for the logits, without padding. On a
GPU it is a graph for each width up to 64, so a greedy step replays two: the head's and the base's.
Sampling, returned scores or a caller's processor add two waits for each token.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import Cache

from mtp.block.cache import KeyValueCache, bucket
from mtp.block.forward import CacheAttention, GatedDelta, Mixer, decoder_block
from mtp.block.graphs import Graphs, Tensors
from mtp.block.recurrent import RecurrentCache
from mtp.block.runner import ProgramRunner, runner_for
from mtp.block.saved import CacheEntries, SavedCache
from mtp.target.exchange import Exchange
from mtp.target.interface import CHECKPOINT_FROM_END, ModelOutput, Tree
from mtp.target.prompts import PromptBatch
from mtp.target.weights import BaseWeights
from mtp_kernels.addresses import Addresses
from mtp_kernels.backend import ResolvedBackend
from mtp_kernels.ops import Ops
from mtp_kernels.settings import AttentionMetadata
from mtp_kernels.torch_norm import rms_norm

_RESERVED_NEW_TOKENS = 384
_MAX_GRAPHED_WIDTH = 64
# A pass's input is one table. For each token it has the id, the slot, the position, the index in
# the text, the row's verified slots and its span, and then the mask of a tree.
_SPAN, _COLUMNS = 5, 7
_Table = NDArray[np.int64]


@dataclass(frozen=True)
class Workspace:
    """What a later call can use again, if it has the same key."""

    key: Hashable
    cache: KeyValueCache
    recurrent: RecurrentCache | None
    graphs: Graphs | None


@dataclass
class _Row:
    length: int  # in slots, with all of its prompt
    shift: int  # from an index to a position
    prefix: SavedCache | None
    # Of its recurrent layers, if it is to be saved.
    checkpoints: dict[int, CacheEntries] | None = None


@dataclass
class _Prompt:
    """What a row has yet to read, and its results so far."""

    table: _Table
    embeds: Tensor | None
    chunk: int
    copies: Sequence[int]  # the rows that have this prompt, its own first
    states: list[Tensor] = field(default_factory=list)


class FusedTarget:
    """A row's text fills its first slots. What the caller masked has none."""

    name: Literal["fused"] = "fused"
    takes_trees, sizes = True, None

    def __init__(
        self,
        weights: BaseWeights,
        backend: ResolvedBackend,
        workspace: Workspace,
        taps: tuple[int, ...] = (),
    ) -> None:
        self.weights, self.workspace, self._backend = weights, workspace, backend
        self._cache, self._graphs = workspace.cache, workspace.graphs
        self._recurrent, self._taps = workspace.recurrent, taps
        self.skips_padding = backend == "cpu" and self._graphs is None
        shared = backend, weights.embeddings.dtype, self._cache
        self._runner = (
            ProgramRunner(self._cache, weights.tensors, pads=False)
            if self.skips_padding
            else runner_for(*shared, weights.tensors)
        )
        # Apart, since a runner looks at all its tensors' addresses before each run.
        self._output_runner = runner_for(*shared, [weights.final_norm.gain, *weights.output[:3]])
        self._graphed = Addresses(weights.tensors if self._graphs else ())
        self._device, self._window = self._cache.entries.device, min(weights.windows)
        self._rows: dict[int, _Row] = {}
        self._prompts: dict[int, _Prompt] = {}

    @torch.inference_mode()
    def add(self, prompt: PromptBatch, room: int) -> list[int]:
        assert prompt.positions is not None
        mask, cached, positions = prompt.mask.numpy(), prompt.cached, prompt.positions.cpu().numpy()
        are_ids = prompt.inputs.ndim == 2
        ids = prompt.inputs.cpu().numpy() if are_ids else np.zeros_like(positions)
        self._check_ids(ids)
        free = (row for row in range(len(self._rows) + len(mask)) if row not in self._rows)
        prefixes = dict(zip(free, prompt.prefixes or [None] * len(mask), strict=False))
        rows, lengths = list(prefixes), mask.sum(1).tolist()
        added = {
            row: _Row(length, int(last) + 1 - length, prefixes[row])
            for row, length, last in zip(rows, lengths, positions[:, -1], strict=True)
        }
        self._reserve(added, min(room, _RESERVED_NEW_TOKENS), int(positions.max()) + 1)
        self._rows |= added
        for row in rows:
            self._start_recurrence(row, prompt)
        for n, padding in enumerate(prompt.padding):
            if n % prompt.copies:
                continue
            if prefix := prefixes[rows[n]]:
                prefix.copy_to(self._entries(rows[n]))
            first = max(padding - cached, 0) + (prefix.length if prefix and not cached else 0)
            indices = mask[n].cumsum()[cached:] - 1
            slots, everything = np.where(mask[n, cached:], indices, -1), indices * 0 + lengths[n]
            table = np.stack([ids[n], slots, positions[n], indices, everything], 1)[first:]
            table = np.pad(table, ((0, 0), (0, _COLUMNS - _SPAN)))
            embeds = None if are_ids else prompt.inputs[n, first:]
            copies = rows[n : n + prompt.copies]
            self._prompts[rows[n]] = _Prompt(table, embeds, prompt.chunk or len(table), copies)
        # A prompt that has a cache is alone in its target.
        self._exchange = Exchange(self.weights, self._cache, self._recurrent, prompt)
        if cached:
            self._exchange.take()
            for own in self._rows.values():
                own.prefix = None  # Its segments may no longer be this row's.
        return rows

    def free(self, rows: Sequence[int]) -> None:
        for row in rows:
            del self._rows[row]
            self._prompts.pop(row, None)

    def unread(self) -> dict[int, int]:
        return {row: len(prompt.table) for row, prompt in self._prompts.items()}

    def max_depth(self, row: int) -> int:
        # Within the shortest window a draft sees all its ancestors, so one mask serves all layers.
        own = self._rows[row]
        return max(min(self._window, self.weights.context - own.length - own.shift), 0) - 1

    @torch.inference_mode()
    def forward(
        self, trees: Mapping[int, Tree], chunks: Mapping[int, int]
    ) -> dict[int, ModelOutput]:
        are_ids = all(self._prompts[row].embeds is None for row in chunks)
        if trees and chunks and not (self.skips_padding and are_ids):
            # Every tree would be padded to a chunk's length.
            return self.forward({}, chunks) | self.forward(trees, {})
        if self._graphed.have_moved():
            self._graphs = None
        width = max((len(tree.tokens) for tree in trees.values()), default=0)
        graphs = self._graphs if 0 < width <= _MAX_GRAPHED_WIDTH else None
        width = bucket(width) if graphs else width
        self._reserve({}, width)
        parts = {row: self._describe(row, tree, width) for row, tree in trees.items()}
        for row, count in chunks.items():
            parts[row] = self._prompts[row].table[: min(count, self._prompts[row].chunk)]
        for row, part in parts.items() if self._recurrent else ():
            part[:, _SPAN:_COLUMNS] = self._span(row, trees.get(row), int(part[-1, 1]) + 1)
        if graphs is None:
            given = [row for row, tree in trees.items() if not tree.needs_logits]
            return self._eager_pass(dict(sorted(parts.items())), width, are_ids, given)
        rows = range(min(bucket(max(self._rows) + 1), self._cache.rows))
        states, logits = graphs.run(self._graphed_pass, (self._table(parts, rows, width, width),))
        return {
            row: ModelOutput(logits[row, : len(part)], states[row, : len(part)])
            for row, part in parts.items()
        }

    @torch.inference_mode()
    def commit(self, paths: Mapping[int, Sequence[int]], stale: Mapping[int, int]) -> None:
        moves = []
        for row, path in paths.items():
            length = self._rows[row].length
            moves += [(row, length + node, length + i) for i, node in enumerate(path) if node != i]
            self._rows[row].length += len(path)
        for row, count in stale.items():
            self._rows[row].length -= count
        self._cache.move(moves)
        if self._recurrent:
            self._recurrent.move(moves)

    def retire(self, rows: Sequence[int]) -> None:
        """A row without tokens is padding, which costs next to nothing."""

    @torch.inference_mode()
    def save(self, row: int) -> SavedCache:
        own = self._rows[row]
        saved = SavedCache.of(self._entries(row), own.length, own.prefix)
        if self._recurrent is None:
            return saved
        checkpoints = (own.checkpoints or {}) | self._recurrent.save(row, own.length)
        return replace(saved, checkpoints=checkpoints)

    def append_to(self, cache: Cache, count: int) -> None:
        self._exchange.give(cache, count, self._backend)

    def _entries(self, row: int) -> CacheEntries:
        return {"all": self._cache.entries[:, :, row]}

    def _reserve(self, added: dict[int, _Row], more: int, positions: int = 0) -> None:
        rows, used = self._rows | added, self._rows
        last = max(row.length + row.shift for row in rows.values())
        self._cache.reserve(
            max(row.length for row in rows.values()) + more,
            max(last + more, positions),
            [used[row].length if row in used else 0 for row in range(max(rows) + 1)],
        )

    def _start_recurrence(self, row: int, prompt: PromptBatch) -> None:
        if self._recurrent is None:
            return
        own = self._rows[row]
        own.checkpoints = {} if prompt.prefixes and not prompt.cached else None
        self._recurrent.clear(row)
        if own.prefix and own.prefix.checkpoints:
            self._recurrent.load(row, first := own.prefix.checkpoints[own.prefix.length])
            if own.checkpoints is not None:
                own.checkpoints[own.prefix.length] = first

    def _span(self, row: int, tree: Tree | None, stop: int) -> tuple[int, int]:
        assert self._recurrent is not None
        own = self._rows[row]
        lag = tree.revocable if tree else CHECKPOINT_FROM_END * (own.checkpoints is not None)
        return self._recurrent.advance(row, min(own.length - lag, stop), stop)

    def _check_ids(self, ids: _Table) -> None:
        """As torch's own lookup would."""
        if not 0 <= ids.min() <= ids.max() < len(self.weights.embeddings):
            raise IndexError(f"token ids must be from 0 to {len(self.weights.embeddings) - 1}")

    def _describe(self, row: int, tree: Tree, width: int) -> _Table:
        length, shift = self._rows[row].length, self._rows[row].shift
        nodes = enumerate(zip(tree.tokens, *tree.ancestry(width), strict=True))
        return np.array(
            [
                [
                    token,
                    length + node,
                    length + depth + shift,
                    length + depth,
                    length,
                    0,
                    0,
                    *ancestors,
                ]
                for node, (token, depth, ancestors) in nodes
            ]
        )

    def _table(self, parts: Mapping[int, _Table], rows: range, count: int, width: int) -> Tensor:
        """Pad the parts to [rows, count, columns]."""
        table = np.zeros((len(rows), count, _COLUMNS + width), np.int64)
        table[..., 1:4:2] = -1
        for row, part in parts.items():
            table[row - rows.start, : len(part), : part.shape[1]] = part
        if self._device.type == "cpu":
            self._check_ids(table[..., 0])
        return torch.from_numpy(table)

    def _eager_pass(
        self, parts: Mapping[int, _Table], width: int, are_ids: bool, given: list[int]
    ) -> dict[int, ModelOutput]:
        """The `given` rows need only their states."""
        counts = {row: len(part) for row, part in parts.items()}
        # A CPU's program is recorded for the cache from its first row on.
        rows = range(0 if self._backend == "cpu" else min(parts), max(parts) + 1)
        table = self._table(parts, rows, max(counts.values()), width)
        embeds = None if are_ids else self._next_embeds(counts, rows)
        x = self._layers(table.to(self._device, non_blocking=True), rows.start, embeds)
        if not self.skips_padding:
            x = torch.cat([x[row - rows.start, :count] for row, count in counts.items()])[None]
        if not given and self._prompts.keys().isdisjoint(counts):
            return self._outputs(x, counts)
        wanted = {}
        for row, own in zip(counts, x[0].split(list(counts.values())), strict=True):
            if prompt := self._prompts.get(row):
                prompt.states.append(self._states(own))
                prompt.table = prompt.table[len(own) :]
                prompt.embeds = None if prompt.embeds is None else prompt.embeds[len(own) :]
            if not prompt or not len(prompt.table):
                wanted[row] = own[-1:] if prompt else own
        outputs = {}
        if given:
            sizes = [counts[row] for row in given]
            states = self._states(torch.cat([wanted.pop(row) for row in given]))
            zeros = states.new_zeros(len(states), 1)
            outputs = dict(
                zip(given, map(ModelOutput, zeros.split(sizes), states.split(sizes)), strict=True)
            )
        if wanted:
            counts = {row: len(own) for row, own in wanted.items()}
            outputs |= self._outputs(torch.cat([*wanted.values()])[None], counts)
        for row in wanted.keys() & self._prompts.keys():
            outputs |= self._end_prompt(row, outputs[row].logits.clone())
        return outputs

    def _next_embeds(self, counts: Mapping[int, int], rows: range) -> Tensor:
        shape = len(rows), max(counts.values()), self.weights.embeddings.shape[1]
        embeds = torch.zeros(shape, dtype=self._runner.dtype, device=self._device)
        for row, count in counts.items():
            unread = self._prompts[row].embeds
            assert unread is not None
            embeds[row - rows.start, :count] = unread[:count]
        return embeds * self.weights.embedding_scale

    def _end_prompt(self, row: int, logits: Tensor) -> dict[int, ModelOutput]:
        prompt, entries, length = (
            self._prompts.pop(row),
            self._cache.entries,
            self._rows[row].length,
        )
        checkpoints = self._rows[row].checkpoints
        if self._recurrent and checkpoints is not None:
            checkpoints |= self._recurrent.save(row, length)
        for copy in prompt.copies[1:]:
            entries[:, :, copy, :, :length] = entries[:, :, row, :, :length]
            if self._recurrent:
                self._recurrent.copy(row, copy)
                self._rows[copy].checkpoints = checkpoints
        return dict.fromkeys(prompt.copies, ModelOutput(logits, torch.cat(prompt.states)))

    def _outputs(self, x: Tensor, counts: Mapping[int, int]) -> dict[int, ModelOutput]:
        states, logits = (rows[0].split_with_sizes([*counts.values()]) for rows in self._project(x))
        return dict(zip(counts, map(ModelOutput, logits, states), strict=True))

    def _layers(self, table: Tensor, first_row: int = 0, embeds: Tensor | None = None) -> Tensor:
        """Run the table's tokens, or those embeddings, through every block.

        Returns the tapped layers' inputs and the last layer's result, end to end.
        """
        ids, slots, positions, indices, verified = table[..., :_SPAN].unbind(2)
        mask = table[..., _COLUMNS:].bool() if table.shape[2] > _COLUMNS else None
        lengths = None if mask is None else verified[:, 0]
        rows = slice(first_row, None if self._backend == "cpu" else first_row + len(table))

        def blocks(ops: Ops, x: Tensor) -> Tensors:
            weights, mixers, tapped = self.weights, self._mixers(rows), {}
            x = ops.embed(x, weights.embeddings, weights.embedding_scale) if embeds is None else x
            for layer, block in enumerate(weights.blocks):
                if layer in self._taps:
                    tapped[layer] = ops.keep(x)
                x = decoder_block(ops, block, mixers[layer], x)
            return (*(tapped[layer] for layer in self._taps), x)

        spans = table[:, 0, _SPAN:_COLUMNS] if self._recurrent else None
        metadata = AttentionMetadata(slots, positions, indices, lengths, mask, spans)
        x = ids if embeds is None else embeds
        *tapped, x = self._runner.run(blocks, embeds is None, (x,), metadata)
        return (
            torch.cat([torch.cat(tapped, -1) * self.weights.stream_scale, x], -1) if tapped else x
        )

    def _states(self, x: Tensor, final: Tensor | None = None) -> Tensor:
        """Turn what the layers gave into a `ModelOutput`'s states."""
        size = self.weights.embeddings.shape[1]
        final = rms_norm(x[..., -size:], *self.weights.final_norm) if final is None else final
        return torch.cat([x[..., :-size], final], -1) if self._taps else final

    def _mixers(self, rows: slice) -> dict[int, Mixer]:
        mixers: dict[int, Mixer] = {}
        for index, layer in enumerate(self.weights.attentions):
            mixers[layer] = CacheAttention(self._cache, index, rows)
        for index, layer in enumerate(self.weights.deltas):
            assert self._recurrent is not None
            mixers[layer] = GatedDelta(self._recurrent.layer(index, rows))
        return mixers

    def _project(self, x: Tensor) -> Tensors:
        """Return the states and the logits."""

        def project(ops: Ops, x: Tensor) -> Tensors:
            return ops.linear(x, self.weights.final_norm, self.weights.output)

        last = x[..., -self.weights.embeddings.shape[1] :] if self._taps else x
        final, logits = self._output_runner.run(project, "logits", (last,))
        divisor = self.weights.logit_divisor
        return self._states(x, final), logits if divisor == 1 else logits.div_(divisor)

    def _graphed_pass(self, table: Tensor) -> Tensors:
        x = self._layers(table)
        if self._recurrent:  # A capture runs this twice, and the states must advance only once.
            table[..., _SPAN] = table[..., _SPAN + 1]
        return self._project(x)
