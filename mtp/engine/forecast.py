"""Forecasts of the tokens that `Sequences` will choose. A wrong one costs only time."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers.generation import logits_process as stock

from mtp.draft.levels import Picking
from mtp.draft.tree import GUESSES, Node
from mtp.engine.row import Row
from mtp.engine.sequences import PENALTIES, Sequences, best_tokens

_WARPERS = (
    stock.MinPLogitsWarper,
    stock.TemperatureLogitsWarper,
    stock.TopKLogitsWarper,
    stock.TopPLogitsWarper,
)
_SHORTLIST = 128
_LEAST_TEMPERATURE = 0.01
_WIDE_TOP_K = 50  # Tokens past this many seldom win anyway.
_MEMORY = 0.97


def _for_row(processor: Any, number: int) -> Any:
    """A repetition penalty may hold the padding of each row of its batch."""
    padding: Any = getattr(processor, "prompt_ignore_length", None)
    if torch.is_tensor(padding):
        return stock.RepetitionPenaltyLogitsProcessor(processor.penalty, int(padding[number]))
    return processor


def _cooling(warper: Any) -> float:
    """Return a temperature that does roughly what the warper does, for the head can't truncate."""
    if isinstance(warper, stock.TopKLogitsWarper):
        return min(math.log(warper.top_k, _WIDE_TOP_K), 1.0)
    if isinstance(warper, stock.MinPLogitsWarper):
        return 1 - warper.min_p
    return float(warper.top_p if isinstance(warper, stock.TopPLogitsWarper) else warper.temperature)


class Forecaster:
    """Lets a row run on while the text waits for slower rows, and drafts share the text's luck."""

    def __init__(self, sequences: Sequences, rows: list[Row], vocabulary: int) -> None:
        self._sequences, self._rows = sequences, rows
        penalties = [p for p in sequences.processors if type(p) in PENALTIES]
        self._penalties = [[_for_row(p, number) for p in penalties] for number in range(len(rows))]
        self._warpers = [p for p in sequences.processors if type(p) in _WARPERS]
        self._noise = sequences.noise
        self._noise.expect(len(rows), vocabulary)
        self.accuracy = 1.0

    def picking(self, token_ids: Tensor | None, device: torch.device) -> Picking:
        """Have a head with that draft vocabulary rank tokens as the coming draws will."""
        if not self._sequences.samples:
            return Picking(GUESSES)

        @lru_cache(maxsize=1)
        def gumbel(places: tuple[int, ...]) -> Tensor:
            start = self._sequences.ids.shape[1]
            noise = [self._noise.at(place - start)[row] for row, place in enumerate(places)]
            stacked = torch.stack(noise).to(device)
            kept = stacked if token_ids is None else stacked.index_select(1, token_ids)
            return kept.clamp_min_(1e-20).log_().neg_()

        def noise_at(depth: int) -> Tensor:
            place = self._sequences.ids.shape[1] + depth
            return gumbel(tuple(place + len(row.pending) for row in self._rows))

        temperature = math.prod(map(_cooling, self._warpers))
        # Each value is a graph to capture, and its last digits don't matter to a guess.
        rounded = float(f"{max(temperature, _LEAST_TEMPERATURE):.1e}")
        return Picking(GUESSES, rounded, noise_at)

    def observe(self, tokens: list[int]) -> None:
        """Take the text's new tokens, before the rows do."""
        for row, token in zip(self._rows, tokens, strict=True):
            if row.pending and row.pending[0].token is not None and row.filler is None:
                self.accuracy += (1 - _MEMORY) * ((row.pending[0].token == token) - self.accuracy)

    def settle_rows(self, at_once: bool) -> dict[tuple[int, Node], int]:
        """Follow each row's tree as far as its forecasts lead, and return those, by row and node.

        `at_once` forecasts every node first, so that the host waits for the device only once.
        """
        known: dict[tuple[int, Node], int] = {}
        while waiting := [(n, row) for n, row in enumerate(self._rows) if not row.is_settled]:
            asked = {
                n: [row.pending[-1].node]
                for n, row in waiting
                if (n, row.pending[-1].node) not in known
            }
            if at_once:
                asked = {n: self._rows[n].tree or nodes for n, nodes in asked.items()}
            if asked:
                known |= self._forecast(asked)
            for number, row in waiting:
                token = known[number, row.pending[-1].node] if row.filler is None else row.filler
                row.assume(len(row.pending) - 1, token)
        return known

    def _forecast(self, asked: dict[int, list[Node]]) -> dict[tuple[int, Node], int]:
        """Take each row's last pending node, or the whole tree of which that is one."""
        sequences, keys, scores, offsets = self._sequences, [], [], []
        for number, nodes in asked.items():
            row = self._rows[number]
            last = row.pending[-1]
            logits = last.logits[None] if len(nodes) == 1 else row.reading.logits
            logits = logits.to(sequences.device, torch.float32)
            if self._penalties[number]:
                nodes, logits = self._penalised(number, nodes, logits)
            keys += [(number, node) for node in nodes]
            scores.append(logits)
            lead = len(row.pending) - 1 - len(last.node.branch)
            offsets += [(number, lead + len(node.branch)) for node in nodes]
        joined = torch.cat(scores) if len(scores) > 1 else scores[0]
        tokens = self._draw(joined, offsets) if sequences.samples else best_tokens(joined)
        return dict(zip(keys, tokens.tolist(), strict=True))

    def _penalised(
        self, number: int, nodes: list[Node], logits: Tensor
    ) -> tuple[list[Node], Tensor]:
        """Apply the penalties to nodes of one depth together, and return them in that order."""
        row, ids = self._rows[number], self._sequences.ids[number]

        def upload(tokens: Sequence[Any], device: torch.device) -> Tensor:
            return torch.tensor(tokens, dtype=ids.dtype).to(device, non_blocking=True)

        # Up to the tree's root. Some drafts on the way to the last node may be in the text already.
        text = torch.cat([ids, upload(row.ahead, ids.device)])
        text = text[: len(text) - len(row.pending[-1].node.branch)]
        text = text.to(logits.device, non_blocking=True)
        ordered = sorted(zip(nodes, logits, strict=True), key=lambda pair: len(pair[0].branch))
        levels = []
        for _, pairs in groupby(ordered, key=lambda pair: len(pair[0].branch)):
            level, each = zip(*pairs, strict=True)
            drafts = upload([node.branch for node in level], text.device)
            so_far = torch.cat([text.expand(len(level), -1), drafts], 1)
            scores = torch.stack(each)
            for penalty in self._penalties[number]:
                scores = penalty(so_far, scores)
            levels.append(scores)
        return [node for node, _ in ordered], torch.cat(levels)

    def _draw(self, scores: Tensor, offsets: list[tuple[int, int]]) -> Tensor:
        # Top-p would sort the whole vocabulary.
        scores, tokens = scores.topk(min(_SHORTLIST, scores.shape[-1]))
        for warper in self._warpers:
            scores = warper(None, scores)
        # A node above the last pending one has been chosen from, and its forecast goes unused.
        noise = [
            self._noise.at(max(offset, 0))[number][shortlist]
            for (number, offset), shortlist in zip(offsets, tokens, strict=True)
        ]
        return tokens.gather(1, (scores - torch.stack(noise).log()).argmax(-1, keepdim=True))[:, 0]
