"""DFlash: one step fills a block of masks after the newest token, and so guesses at every depth.

DSpark adds to each depth's logits a Markov term, which depends on the token before.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from mtp.block.forward import decoder_block
from mtp.block.graphs import Capture, Graphs, Tensors
from mtp.block.saved import SavedCache
from mtp.block.weights import AttentionWeights, BlockWeights
from mtp.draft.model import DraftSampling, Guesses, ModelProposer
from mtp.draft.proposer import Branch, Expansion, Text
from mtp.draft.published import PublishedDraft, TensorReader, Workspace
from mtp.draft.published_config import PublishedDrafter, Shapes
from mtp.draft.step import run_on_entries
from mtp.draft.unread import older_entries, unread_entries
from mtp.errors import CheckpointError
from mtp_kernels.backend import Backend, ResolvedBackend
from mtp_kernels.ops import Ops
from mtp_kernels.settings import AttentionMetadata, Norm, Ranking
from mtp_kernels.weight import Weight

_FEW_ROWS = 4  # On a CPU, a product with this many costs little more than reading its matrix.
_GRAPHED_NODES = 8


class StoredDFlash(PublishedDrafter):
    kind, methods = "DFlash", ("dflash",)

    def read_settings(self) -> None:
        is_dspark, is_nested = self.method == "dspark", self.is_nested
        self.block_size = self.size("block_size", 8 if is_nested else 16)
        self.mask_token = self.setting("mask_token_id", int)
        if not 0 <= self.mask_token < self.vocabulary:
            raise self.invalid("mask_token_id", f"an id below {self.vocabulary}")
        self._taps = self._read_taps()
        has_bonus = self.setting("dspark_bonus_anchor", bool, is_nested or not is_dspark)
        # The slot that guesses the next token: the newest token's own, or the first mask.
        self.first_slot = 0 if self.setting("sample_from_anchor", bool, not has_bonus) else 1
        self.depth = self.block_size - self.first_slot
        if not self.depth:
            raise self.invalid("block_size", "2 or more")
        if any(self.sliding) and (self.window or self.block_size) < self.block_size:
            raise self.unknown("a sliding window that is shorter than its block")
        sees_block = self.setting("sliding_window_non_causal", bool, is_nested)
        self.causal = [
            self.setting("is_causal", bool, self.setting("causal", bool, slides and not sees_block))
            for slides in self.sliding
        ]
        self.embedding_scale = self.setting("input_embedding_scale", float, 1.0)
        self.logit_scale *= self.setting("output_multiplier", float, 1.0)
        self.logit_cap = max(self.setting("final_logit_softcapping", float, 0.0), 0) or None
        self.markov_rank = self.setting("markov_rank", int, 256) if is_dspark else 0
        if self.markov_rank and self.logit_cap:
            raise self.unknown("both a Markov head and final_logit_softcapping")
        if self.checkpoint.folder.has("mask_embedding.pt"):
            raise self.unknown("the file mask_embedding.pt")

    def own_shapes(self) -> Shapes:
        hidden, joined, rank = self.hidden, len(self._taps) * self.base_hidden, self.markov_rank
        shapes: Shapes = {"fc.weight": (hidden, joined), "hidden_norm.weight": (hidden,)}
        for index in range(self.layers):
            shapes |= self.layer_shapes(f"layers.{index}", hidden, has_head_norms=True)
        if rank:
            shapes["markov_head.markov_w1.weight"] = self.vocabulary, rank
            shapes["markov_head.markov_w2.weight"] = self.draft_vocabulary, rank
        return shapes

    def taps(self, base_layers: int) -> tuple[int, ...]:
        return self._taps

    def load(self, base: PreTrainedModel, backend: Backend, draft_vocab: int | None) -> "DFlash":
        return DFlash(self, base, backend, draft_vocab)

    def facts(self) -> dict[str, Any]:
        return self.common_facts(self._taps) | {"drafts_per_step": self.depth}

    def vllm_method(self) -> dict[str, Any]:
        if self.method == "dflash" and not self.first_slot:
            raise CheckpointError(
                f"{self.checkpoint.source} has sample_from_anchor, which vLLM doesn't take for "
                "DFlash; serve it with `mtp serve`"
            )
        return {"method": self.method, "num_speculative_tokens": self.depth}

    def _read_taps(self) -> tuple[int, ...]:
        """speculators numbers the layers' inputs, and the others their outputs."""
        states, ids = map(self.layer_ids, ("aux_hidden_state_layer_ids", "target_layer_ids"))
        if states or ids:
            return states or tuple(n + 1 for n in ids)
        if self.is_nested or not self.base_layers:
            name = "aux_hidden_state_layer_ids" if self.is_nested else "target_layer_ids"
            raise self.invalid(name, "a list of the model's layers")
        if self.layers == 1:
            return (self.base_layers // 2 + 1,)
        span, gaps = self.base_layers - 4, self.layers - 1
        return tuple(round(1 + n * span / gaps) + 1 for n in range(self.layers))


class StoredDSpark(StoredDFlash):
    kind, methods = "DSpark", ("dspark",)

    def load(self, base: PreTrainedModel, backend: Backend, draft_vocab: int | None) -> "DSpark":
        return DSpark(self, base, backend, draft_vocab)


class Markov(NamedTuple):
    embeddings: Tensor  # [base's tokens, rank]
    output: Weight  # [draft tokens, rank]


class DFlash(PublishedDraft):
    kind = "DFlash"
    stored: StoredDFlash

    def read_layers(self, reader: TensorReader, rows: Tensor | None) -> None:
        self.blocks = [reader.block(f"layers.{n}", n) for n in range(self.stored.layers)]
        self.hidden_norm, self.markov = reader.norm("hidden_norm"), None
        if self.stored.markov_rank:
            name = "markov_head.markov_w"
            self.markov = Markov(reader.table(f"{name}1"), reader.weight(f"{name}2", rows))

    def proposer(self, batch: int, trusts_kernels: bool, capture: Capture | None) -> ModelProposer:
        step = BlockStep(self.twin(), self.backend(trusts_kernels), batch)
        return BlockProposer(self.twin(), step, self.capture(trusts_kernels, capture))


class DSpark(DFlash):
    kind = "DSpark"


class BlockStep(Workspace):
    """The device's work. The cache holds the base's states, and a block lies past them."""

    def __init__(self, draft: DFlash, backend: ResolvedBackend, batch: int) -> None:
        super().__init__(draft, backend, batch, (draft.hidden_norm, draft.markov))
        self._draft, self._stored = draft, draft.stored
        self._offsets = offsets = torch.arange(self._stored.block_size, device=draft.device)
        causal = self._stored.causal
        # Layers that see the block alike run together.
        self._groups = [
            ([*layers], (offsets <= offsets[:, None]) | (not is_causal))
            for is_causal, layers in groupby(range(len(causal)), causal.__getitem__)
        ]

    def store(self, states: Tensor, positions: Tensor) -> None:
        text = AttentionMetadata.of_text(positions)
        self.run(partial(self._store, len(states)), "store", (self.tapped(states),), text)

    def fill(self, tokens: Tensor, states: Tensor, positions: Tensor) -> Tensors:
        """Read `Entries`, and return the results [batch, depth, H] of the blocks after them."""
        batch, stored, offsets = len(tokens), self._stored, self._offsets
        self.store(states, positions)
        newest = positions[:, -1:]
        places = (newest + 1 + offsets).where(newest >= 0, -1)
        x = tokens[:, -1:].where(offsets == 0, stored.mask_token)
        for layers, seen in self._groups:
            mask = seen.expand(batch, -1, -1)
            metadata = AttentionMetadata(places, places, places, newest[:, 0] + 1, mask)
            (x,) = self.run(partial(self._layers, batch, layers), layers[0], (x,), metadata)
        return (x[:, stored.first_slot :],)

    def rank(self, ranking: Ranking, x: Tensor, *noise: Tensor) -> Tensors:
        draft = self._draft

        def rank(ops: Ops, x: Tensor, noise: Tensor | None = None) -> Tensors:
            return ops.topk(x, draft.final_norm, draft.output, ranking, noise)[1:]

        return self.run(rank, ("rank", ranking[:4], len(noise)), (x, *noise))

    def score(self, ranking: Ranking, x: Tensor, *noise: Tensor) -> Tensors:
        """Return all that `rank` would rank by."""
        draft = self._draft
        (logits,) = self.run(
            lambda ops, x: ops.linear(x, draft.final_norm, draft.output)[1:], "score", (x,)
        )
        scores = logits.float() * (ranking.logit_scale / ranking.temperature)
        return (scores.add_(*noise) if noise else scores,)

    def rank_after(self, ranking: Ranking, tokens: Tensor, scores: Tensor) -> Tensors:
        """Rank by one slot's `scores` plus the Markov term of each of `tokens` [1, count]."""
        markov = self._draft.markov
        assert markov is not None

        def rank(ops: Ops, tokens: Tensor, scores: Tensor) -> Tensors:
            x = ops.embed(tokens, markov.embeddings)
            return ops.topk(x, Norm(), markov.output, ranking, scores)[1:]

        return self.run(rank, ("after", ranking[:4]), (tokens, scores.expand(*tokens.shape, -1)))

    def _store(self, batch: int, ops: Ops, states: Tensor) -> Tensors:
        _, x = ops.linear(states, Norm(), self._draft.fc)
        for layer, block in enumerate(self._draft.blocks):
            self.attention(layer, batch).store(ops, self._for_states(block), x)
        return ()

    def _for_states(self, block: BlockWeights) -> BlockWeights:
        """Their queries go unused, so the keys' smaller matrix stands in for that one."""
        assert isinstance(block.mixer, AttentionWeights)
        _, keys, values = block.mixer.qkv
        mixer = block.mixer._replace(qkv=(keys, keys, values))
        return block._replace(mixer_norm=self._draft.hidden_norm, mixer=mixer)

    def _layers(self, batch: int, layers: list[int], ops: Ops, x: Tensor) -> Tensors:
        draft = self._draft
        x = x if layers[0] else ops.embed(x, draft.embeddings, self._stored.embedding_scale)
        for layer in layers:
            x = decoder_block(ops, draft.blocks[layer], self.attention(layer, batch), x)
        return (x,)


class BlockProposer(ModelProposer):
    """Logits are computed once a tree comes to need them, and charged to the next step."""

    def __init__(self, draft: DFlash, step: BlockStep, capture: Capture | None) -> None:
        super().__init__(draft.device, draft.token_ids)
        self._draft, self._step, self.step_depth = draft, step, draft.stored.depth
        self._graphs = Graphs(capture, step.cache) if capture else None
        self.guesses_at_once = self._graphs is not None
        self._late_seconds = 0.0
        self._reached = 0  # the depths that were asked about since the last step
        self.start_round()

    @torch.inference_mode()
    def save(self, row: int, length: int, prefix: SavedCache | None) -> SavedCache:
        return SavedCache.of(self._step.entries(row), length, prefix)

    @torch.inference_mode()
    def restore(self, row: int, saved: SavedCache) -> None:
        self._step.reserve(saved.length, row + 1)
        saved.copy_to(self._step.entries(row))

    def batch_size(self, rows: Sequence[int]) -> int:
        return self._step.cache.rows if self._graphs else max(rows) + 1

    def start_round(self) -> None:
        super().start_round()
        self._roots: dict[int, int] = {}
        self._ready = 0  # depths with logits
        self._scores: dict[tuple[int, int], Tensor] = {}  # by row and depth, for a Markov head
        # Likewise: the tokens that have been guessed there, and their best chances.
        self._offered: dict[tuple[int, int], dict[int, float]] = defaultdict(dict)

    def can_descend(self, row: int, branch: Branch) -> bool:
        return False

    def descend(self, nodes: Sequence[tuple[int, Branch]]) -> None:
        raise AssertionError("one step guesses at every depth")

    def expand(self, expansion: Expansion) -> float:
        late, self._late_seconds = self._late_seconds, 0.0
        return super().expand(expansion._replace(steps=lambda: 1)) + late

    def start(
        self, rows: Mapping[int, Text], sampling: DraftSampling, depth: int, width: int
    ) -> None:
        step, stored = self._step, self._draft.stored
        longest = max(len(row.states) for row in rows.values())
        step.reserve(longest + stored.block_size, max(rows) + 1)
        batch = self.batch_size([*rows])
        for older in older_entries(rows, batch):
            step.store(*older.to(self.device)[1:])
        entries = unread_entries(rows, batch)
        (self._results,) = run_on_entries(step.fill, "fill", step.cache, self._graphs, entries)
        self._roots = {number: row.tokens[-1] for number, row in rows.items()}
        self._rows = sorted(range(batch) if self._graphs else rows)  # A graph's shapes are static.
        self._ranking = self._draft.ranking(sampling.k, sampling.temperature, stored.logit_cap)
        # A tree is likely to go as deep as the last one did.
        self._noise, reached, self._reached = sampling.noise, self._reached, 0
        self._read_depths(stored.depth if self._graphs else reached)
        for row in rows:
            self._compute(row, ())

    def guesses(self, row: int, branch: Branch) -> Guesses:
        if row not in self._roots or len(branch) >= self.step_depth:
            return ()
        self._reached = max(self._reached, len(branch) + 1)
        branch = self._stand_in(len(branch), branch[-1] if branch else 0)
        if (row, branch) not in self.known:
            start, self._noise_seconds = time.perf_counter(), 0.0
            self._compute(row, branch)
            self._late_seconds += time.perf_counter() - start - self._noise_seconds
        return self.known[row, branch]

    def _stand_in(self, depth: int, token: int) -> Branch:
        """Nodes of a depth have the same guesses: with a Markov head, if they have one token."""
        return (token if self._draft.markov else 0,) * depth

    def _compute(self, row: int, branch: Branch) -> None:
        if len(branch) >= self._ready:
            self._read_depths(len(branch) + 1)
        if self._draft.markov:
            self._read_nodes(row, len(branch), branch[-1] if branch else self._roots[row])

    def _read_depths(self, count: int) -> None:
        """Run the output matrix, until there are logits for at least that many depths."""
        first, rows = self._ready, self._rows
        self._ready = min(max(count, first + -(-_FEW_ROWS // len(rows))), self.step_depth)
        depths, inputs = range(first, self._ready), [self._results[:, first : self._ready]]
        if self._noise is not None:
            inputs.append(torch.stack([*map(self._noise, depths)], 1))
        if len(rows) < len(self._results):
            inputs = [values[rows] for values in inputs]
        places = [(row, depth) for row in rows for depth in depths]
        if self._draft.markov:
            (scores,) = self._run(self._step.score, *inputs)
            self._scores.update(zip(places, scores.flatten(0, 1), strict=True))
            return
        best = self._best(self._step.rank, *inputs)
        for (row, depth), *guesses in zip(places, *best, strict=True):
            if row in self._roots:
                self.note(row, self._stand_in(depth, 0), *guesses)

    def _read_nodes(self, row: int, depth: int, token: int) -> None:
        """Guess after that token, and after the likeliest others that the tree may have there."""
        offered, count = self._offered[row, depth], _GRAPHED_NODES if self._graphs else _FEW_ROWS
        others = [t for t in offered if (row, self._stand_in(depth, t)) not in self.known]
        tokens = [*dict.fromkeys([token, *sorted(others, key=lambda t: -offered[t])])][:count]
        tokens += [token] * (count - len(tokens) if self._graphs else 0)
        best = self._best(self._step.rank_after, torch.tensor([tokens]), self._scores[row, depth])
        below = self._offered[row, depth + 1]
        for own, guessed, chances in zip(tokens, *best, strict=True):
            self.note(row, self._stand_in(depth, own), guessed, chances)
            for guess, chance in zip(guessed, chances, strict=True):
                below[guess] = max(below.get(guess, 0.0), chance * offered.get(own, 1.0))

    def _best(self, function: Callable[..., Tensors], *inputs: Tensor) -> list[list[Any]]:
        return [values.flatten(0, 1).tolist() for values in self._run(function, *inputs)]

    def _run(self, function: Callable[..., Tensors], *inputs: Tensor) -> Tensors:
        key: Hashable = function.__name__, self._ranking[:4]
        if self._graphs is not None:
            return self._graphs.run(partial(function, self._ranking), inputs, key)
        return function(self._ranking, *(values.to(self.device) for values in inputs))
