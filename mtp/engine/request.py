"""What one call asks of the engine."""

from dataclasses import dataclass

from torch import Tensor

from mtp.draft.lookup import Lookup
from mtp.engine.row import Row
from mtp.engine.sequences import Sequences
from mtp.engine.stats import Stats
from mtp.head.module import Head
from mtp.target.prompts import PromptBatch


@dataclass(frozen=True)
class Drafting:
    head: Head | None
    size: int | None = None  # drafts in a pass; None for whatever pays
    branches: bool = True
    lookup: bool = True


@dataclass(frozen=True)
class Request:
    drafting: Drafting
    prompt: PromptBatch
    sequences: Sequences
    fills_cache: bool  # whether to leave the prompt's cache as plain decoding would
    stats: Stats
    states: Tensor | None = None  # [batch, seq, H]: the base's, for the last cached tokens

    def new_rows(self, vocabulary: int) -> list[Row]:
        ids, width = self.sequences.ids, self.prompt.mask.shape[1]
        # An image's placeholder may have no embedding, so drafting must not meet it.
        ids = ids.where((ids >= 0) & (ids < vocabulary), 0)
        rows = [
            Row(tokens[padding - width :], Lookup() if self.drafting.lookup else None)
            for tokens, padding in zip(ids.tolist(), self.prompt.padding, strict=True)
        ]
        if self.states is not None:
            for row, states in zip(rows, self.states, strict=True):
                row.states = list(states.unbind())
        return rows
