"""The proposer of a head that makes one step for each level of a tree.

Drafts are written past the verified entries of the head's cache, so rolling back is free. Of many
new entries, only the newest runs attention and the MLP, which makes a long prompt cheap.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from mtp.block.graphs import Capture, Graphs
from mtp.block.saved import SavedCache
from mtp.draft.model import DraftSampling, ModelProposer
from mtp.draft.proposer import Branch, Text
from mtp.draft.step import Beam, Entries, Levels, Step, search
from mtp.draft.unread import older_entries, unread_entries
from mtp_kernels.settings import AttentionMetadata


class StepProposer(ModelProposer):
    """With graphs it guesses a whole beam at once, and otherwise on demand."""

    def __init__(
        self, step: Step, capture: Capture | None, token_ids: Tensor | None = None
    ) -> None:
        super().__init__(step.cache.entries.device, token_ids)
        self._graphs = Graphs(capture, step.cache) if capture and step.fits_a_graph else None
        self.step, self.guesses_at_once = step, self._graphs is not None
        self.start_round()

    @torch.inference_mode()
    def save(self, row: int, length: int, prefix: SavedCache | None) -> SavedCache:
        # The newest entries of the prefix were written again.
        settled = prefix and prefix.cut(max(prefix.length - self.step.layers, 0))
        return SavedCache.of(self.step.entries(row), length, settled)

    @torch.inference_mode()
    def restore(self, row: int, saved: SavedCache) -> None:
        self.step.reserve(saved.length, row + 1)
        saved.copy_to(self.step.entries(row))

    def batch_size(self, rows: Sequence[int]) -> int:
        return self.step.cache.rows if self._graphs else max(rows) + 1

    def start_round(self) -> None:
        super().start_round()
        self._levels: Levels | None = None
        self._deepest: dict[tuple[int, Branch], int] = {}  # their places in their level

    def can_descend(self, row: int, branch: Branch) -> bool:
        """The head must have the state of the node's parent."""
        return (row, branch[:-1]) in self._deepest

    def beam(self, entries: Entries, sampling: DraftSampling, depth: int, width: int) -> Beam:
        """Read the entries, and follow the likeliest paths without waiting for the device."""
        return search(self.step, self._graphs, entries, sampling, depth, width)

    def start(
        self, rows: Mapping[int, Text], sampling: DraftSampling, depth: int, width: int
    ) -> None:
        self._longest = max(len(row.states) for row in rows.values()) + depth * width
        self.step.reserve(self._longest, max(rows) + 1)
        self._batch = self.batch_size([*rows])
        # A further layer's entries would need the results of the one before.
        for older in older_entries(rows, self._batch) if self.step.layers == 1 else ():
            tokens, hidden, positions = older.to(self.device)
            text = AttentionMetadata.of_text(positions)
            self.step.store(0, tokens, self.step.inputs(hidden), text)
        entries = unread_entries(rows, self._batch, self.step.layers)
        if self._graphs is not None:
            beam = self.beam(entries, sampling, depth, width)
            table = torch.cat([beam[0], beam[1].double(), beam[2][..., None]], 2).tolist()
            for row in rows:
                self._read_beam(row, table[row])
            return
        self._levels = Levels(self.step, entries.to(self.device), sampling)
        branches: dict[int, Branch] = dict.fromkeys(rows, ())
        for _, tokens, probabilities in (*self._levels.early, self._levels.picks):
            self._deepest = dict.fromkeys(branches.items(), 0)
            best = self._read_level(tokens, probabilities)
            branches = {row: (*branch, best[row][0][0]) for row, branch in branches.items()}

    def descend(self, nodes: Sequence[tuple[int, Branch]]) -> None:
        branches: list[list[Branch]] = [[] for _ in range(self._batch)]
        for row, branch in nodes:
            branches[row].append(branch)
        assert self._levels is not None
        width = max(map(len, branches))
        self._longest += width
        self.step.reserve(self._longest)
        table = [
            [(branch[-1], self._deepest[row, branch[:-1]]) for branch in some]
            + [(0, 0)] * (width - len(some))
            for row, some in enumerate(branches)
        ]
        self._levels.descend(*torch.tensor(table, device=self.step.cache.entries.device).unbind(2))
        self._deepest = {
            (row, branch): place
            for row, some in enumerate(branches)
            for place, branch in enumerate(some)
        }
        self._read_level(*self._levels.picks[1:])

    def _read_level(self, tokens: Tensor, probabilities: Tensor) -> list[list[list[int]]]:
        ids, chances = tokens.tolist(), probabilities.tolist()
        for (row, branch), place in self._deepest.items():
            self.note(row, branch, ids[row][place], chances[row][place])
        return ids

    def _read_beam(self, row: int, nodes: list[list[float]]) -> None:
        picked: list[Branch] = []
        for *values, origin in nodes:
            branch, k = picked[int(origin)] if picked else (), len(values) // 2
            tokens = list(map(int, values[:k]))
            picked += [(*branch, token) for token in tokens]
            self.note(row, branch, tokens, values[k:])
