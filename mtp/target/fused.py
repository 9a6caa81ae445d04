"""The fused target: the base's own weights on our block."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from mtp.block.cache import KeyValueCache
from mtp.block.forward import CacheAttention, decoder_block
from mtp.block.graphs import Graphs, Tensors, bucket
from mtp.block.runner import runner_for
from mtp.target.interface import Reading, Tree
from mtp.target.prompts import PromptBatch
from mtp.target.weights import BaseWeights
from mtp_kernels.addresses import Addresses
from mtp_kernels.backend import Path
from mtp_kernels.ops import Ops
from mtp_kernels.settings import Placement
from mtp_kernels.torch_norm import rms_norm

# Of a prompt at a time. On a CPU, few enough for the activations to stay in its caches.
_CPU_PROMPT_TOKENS, _GPU_PROMPT_TOKENS = 384, 4096
_RESERVED_NEW_TOKENS = 384
_MAX_GRAPHED_WIDTH = 64
_COLUMNS = 5  # A pass's input is one table, with these for each token and then its mask.


@dataclass(frozen=True)
class Workspace:
    """What a later call can use again."""

    cache: KeyValueCache
    graphs: Graphs | None


class FusedTarget:
    """A row's text fills its first slots. What the caller masked has none."""

    name: Literal["fused"] = "fused"
    takes_trees, sizes = True, None

    @torch.inference_mode()
    def __init__(
        self,
        weights: BaseWeights,
        path: Path,
        workspace: Workspace,
        prompt: PromptBatch,
        room: int,
        is_continued: bool = False,
    ) -> None:
        """If it `is_continued`, the prompt's cache was filled from this workspace."""
        self._is_continued = is_continued
        assert prompt.positions is not None
        self._weights, self._prompt = weights, prompt
        self._cache, self._graphs = workspace.cache, workspace.graphs
        runner = partial(runner_for, path, weights.embeddings.dtype, self._cache)
        self._runner = runner(weights.tensors())
        # Apart, since a runner looks at all its tensors' addresses before each run.
        self._output_runner = runner([weights.final_norm.gain, *weights.output[:3]])
        self._graphed = Addresses(weights.tensors() if self._graphs else ())
        self.skips_padding = path == "cpu" and self._graphs is None
        self._device = self._cache.entries.device
        self._positions = prompt.positions.cpu().long()
        self._lengths: list[int] = prompt.mask.sum(1).tolist()
        ends = zip(self._positions[:, -1].tolist(), self._lengths, strict=True)
        self._shifts = [last + 1 - length for last, length in ends]  # from an index to a position
        self._reserve(min(room, _RESERVED_NEW_TOKENS), int(self._positions.max()) + 1)

    def max_depths(self) -> list[int]:
        # Within the shortest window a draft sees all its ancestors, so one mask serves all layers.
        window, context = self._weights.window, self._weights.context
        ends = zip(self._lengths, self._shifts, strict=True)
        return [max(min(window, context - length - shift), 0) - 1 for length, shift in ends]

    @torch.inference_mode()
    def read_prompt(self) -> list[Reading]:
        copies, weights = self._prompt.copies, self._weights
        self._take_cached()
        texts = self._read_distinct_prompts()
        _, logits = self._project(torch.stack([x[-1:] for x in texts]))
        states = (rms_norm(x, *weights.final_norm) for x in texts)
        readings, entries = list(map(Reading, logits.clone(), states)), self._cache.entries
        for row, length in enumerate(self._lengths):
            if copy := row % copies:
                entries[:, :, row, :, :length] = entries[:, :, row - copy, :, :length]
        return [readings[row // copies] for row in range(len(self._lengths))]

    @torch.inference_mode()
    def verify(self, trees: Sequence[Tree]) -> list[Reading]:
        counts = [len(tree.tokens) for tree in trees]
        if self._graphed.have_moved():
            self._graphs = None
        graphs = self._graphs if max(counts) <= _MAX_GRAPHED_WIDTH else None
        width = max(counts) if graphs is None else bucket(max(counts))
        self._reserve(width)
        table = torch.tensor([self._describe(row, tree, width) for row, tree in enumerate(trees)])
        if graphs is not None:
            states, logits = graphs.run(self._graphed_pass, (table,))
            return [Reading(logits[row, :n], states[row, :n]) for row, n in enumerate(counts)]
        x = self._layers(table.to(self._device, non_blocking=True))
        if min(counts) == width:
            return list(map(Reading, *self._project(x)[::-1]))
        x = torch.cat([x[row : row + 1, :n] for row, n in enumerate(counts)], 1)
        parts = (rows[0].split_with_sizes(counts) for rows in self._project(x)[::-1])
        return list(map(Reading, *parts))

    @torch.inference_mode()
    def keep(self, paths: Sequence[Sequence[int]], stale: Sequence[int]) -> None:
        moves = []
        for row, path in enumerate(paths):
            length = self._lengths[row]
            moves += [(row, length + node, length + i) for i, node in enumerate(path) if node != i]
            self._lengths[row] += len(path) - stale[row]
        self._cache.move(moves)

    def retire(self, rows: Sequence[int]) -> None:
        """A row without tokens is padding, which costs next to nothing."""

    def append_to(self, cache: Cache, count: int) -> None:
        mask = F.pad(self._prompt.mask, (0, count - self._prompt.inputs.shape[1]), value=True)
        slots = (mask.cumsum(1) - 1).clamp_min(0)[:, -count:].to(self._device)
        rows = torch.arange(len(slots), device=self._device)[:, None]
        dtype = self._weights.embeddings.dtype
        for index, layer in enumerate(self._cache.layers):
            keys, values = (entries[rows, :, slots].transpose(1, 2).to(dtype) for entries in layer)
            cache.update(keys, values, index)

    def _reserve(self, more: int, positions: int = 0) -> None:
        last = max(map(sum, zip(self._lengths, self._shifts, strict=True)))
        self._cache.reserve(max(self._lengths) + more, max(last + more, positions))

    def _take_cached(self) -> None:
        """Even a cache that we filled is read again, as an edit to it may leave no other trace."""
        visible, every = self._prompt.mask[:, : self._prompt.cached], slice(None)
        slots: tuple[Tensor | slice, ...] = every, every, slice(self._prompt.cached)
        columns = slots
        if not visible.all():
            rows, places = (index.to(self._device) for index in visible.nonzero(as_tuple=True))
            slots = rows, every, (visible.cumsum(1) - 1).to(self._device)[rows, places]
            columns = rows, every, places
        for index, *given in self._prompt.cached_entries():
            for ours, whole in zip(self._cache.layers[index], given, strict=True):
                theirs = whole.to(self._device)[columns]
                if self._is_continued and theirs.dtype != ours.dtype:
                    exact = ours[slots]  # Keep the digits that their dtype has rounded off.
                    theirs = exact.where(exact.to(theirs.dtype) == theirs, theirs)
                ours[slots] = theirs.to(ours.dtype)

    def _read_distinct_prompts(self) -> list[Tensor]:
        """Return the last block's results [seq, H] for the first of each row's copies."""
        prompt, (batch, width) = self._prompt, self._prompt.inputs.shape[:2]
        skipped = [max(padding - prompt.cached, 0) for padding in prompt.padding]
        # Rows are moved to the left, so that the padding comes last.
        columns = torch.tensor(skipped)[:, None] + torch.arange(width - min(skipped))
        is_live = (columns < width) & (torch.arange(batch) % prompt.copies == 0)[:, None]
        columns = columns.clamp_max(width - 1)
        indices = (prompt.mask.cumsum(1) - 1).gather(1, prompt.cached + columns).where(is_live, -1)
        slots = indices.where(prompt.mask.gather(1, prompt.cached + columns), -1)
        table = torch.stack([columns, slots, self._positions.gather(1, columns), indices])

        tokens = _CPU_PROMPT_TOKENS if self._device.type == "cpu" else _GPU_PROMPT_TOKENS
        computed = batch // prompt.copies if self.skips_padding else batch
        step = min(max(tokens // computed, 16), prompt.chunk or tokens)
        inputs, pieces = prompt.inputs.to(self._device), []
        inputs = inputs.to(self._runner.dtype) if inputs.ndim == 3 else inputs
        rows = torch.arange(batch, device=self._device)[:, None]
        for piece in table.to(self._device).chunk(-(-table.shape[2] // step), dim=2):
            x = self._forward(inputs[rows, piece[0]], Placement(*piece[1:]))
            pieces.append(x[:: prompt.copies].clone())
        pairs = zip(torch.cat(pieces, 1), skipped[:: prompt.copies], strict=True)
        return [x[: width - count] for x, count in pairs]

    def _describe(self, row: int, tree: Tree, width: int) -> list[list[int]]:
        length, shift = self._lengths[row], self._shifts[row]
        nodes = enumerate(zip(tree.tokens, *tree.ancestry(width), strict=True))
        table = [
            [token, length + node, length + depth + shift, length + depth, length, *ancestors]
            for node, (token, depth, ancestors) in nodes
        ]
        return table + [[0, -1, 0, -1, length, *[0] * width]] * (width - len(table))

    def _layers(self, table: Tensor) -> Tensor:
        tokens, slots, positions, indices, verified = table[..., :_COLUMNS].unbind(2)
        placement = Placement(
            slots, positions, indices, verified[:, 0], table[..., _COLUMNS:].bool()
        )
        return self._forward(tokens, placement)

    def _forward(self, inputs: Tensor, placement: Placement) -> Tensor:
        """Run token ids or embeddings through every block."""
        weights, are_ids = self._weights, inputs.ndim == 2
        if are_ids and inputs.is_cpu:  # As torch's own lookup would.
            ids = inputs.numpy()
            if not 0 <= ids.min() <= ids.max() < len(weights.embeddings):
                raise IndexError(f"token ids must be from 0 to {len(weights.embeddings) - 1}")

        def blocks(ops: Ops, x: Tensor) -> Tensors:
            x = ops.embed(x, weights.embeddings) if are_ids else x
            for layer, block in enumerate(weights.blocks):
                x = decoder_block(ops, block, CacheAttention(self._cache, layer), x)
            return (x,)

        return self._runner.run(blocks, are_ids, (inputs,), placement)[0]

    def _project(self, x: Tensor) -> Tensors:
        """Return the final states and the logits."""

        def project(ops: Ops, x: Tensor) -> Tensors:
            return ops.linear(x, self._weights.final_norm, self._weights.output)

        return self._output_runner.run(project, "logits", (x,))

    def _graphed_pass(self, table: Tensor) -> Tensors:
        return self._project(self._layers(table))
