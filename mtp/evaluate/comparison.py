"""Running methods in turns on the same prompts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from mtp.errors import first_line
from mtp.evaluate.methods import Method, Trial
from mtp.evaluate.names import OURS
from mtp.evaluate.prompts import Batch

# In no sample, so that a method that learns has seen none of the answers that it is timed on.
WARM_UP_PROMPT = "Describe, step by step, how a letter travels from a post box to its reader."
_WARM_UP_TOKENS = 32


@dataclass
class Comparison:
    methods: list[Method]
    options: Mapping[str, Any]  # For `generate`.
    seed: int
    # The peers that can't run, with the reason.
    skipped: dict[str, str] = field(default_factory=dict)
    # A batch is added only when every method has answered it.
    runs: list[dict[str, Any]] = field(default_factory=list)

    def warm_up(self, rows: Sequence[list[int]]) -> None:
        """Page the weights in, compile kernels, and find the peers that can't run."""
        limit = min(_WARM_UP_TOKENS, self.options["max_new_tokens"])
        options = {**self.options, "max_new_tokens": limit}
        for method in list(self.methods):
            self._try(method, rows, options, self.seed)

    def run(self, batches: Sequence[Batch]) -> Iterator[None]:
        """Yield after each batch."""
        # The order rotates within each category: categories take turns too, and could keep step.
        turns: dict[str, int] = {}
        for index, batch in enumerate(batches):
            turns[batch.category] = turns.get(batch.category, len(turns) - 1) + 1
            first = turns[batch.category] % len(self.methods)
            trials = {
                str(method.name): self._try(method, batch.rows, self.options, self.seed + index)
                for method in self.methods[first:] + self.methods[:first]
            }
            self.runs.append(
                {
                    "category": batch.category,
                    "prompts": list(batch.numbers),
                    "prompt_tokens": list(map(len, batch.rows)),
                    "trials": {name: asdict(trial) for name, trial in trials.items() if trial},
                }
            )
            yield

    def _try(
        self, method: Method, rows: Sequence[list[int]], options: Mapping[str, Any], seed: int
    ) -> Trial | None:
        torch.manual_seed(seed)
        try:
            return method.decode(rows, options)
        except Exception as error:  # transformers refuses a peer with errors of many types.
            if method.name.family in ("plain", *OURS):
                raise
            reason = first_line(error)
            if len(self.methods) == 1:
                raise ValueError(f"{method.name} can't run ({reason}); add plain") from error
            self.skipped[str(method.name)] = reason
            self.methods.remove(method)
            return None
