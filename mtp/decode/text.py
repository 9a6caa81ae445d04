"""Verification: a text that grows exactly as it would under plain decoding."""

import sys

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList


class Text:
    """Chooses each token from the base's logits alone; drafts only decide how many are usable.

    A draft is one certain token (q = 1), so rejection sampling comes down to sampling from the
    base and comparing. Processors, criteria and the random generator therefore see the same
    calls as in plain decoding, whatever was drafted.
    """

    def __init__(
        self,
        ids: Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        config: GenerationConfig,
    ) -> None:
        self.ids = ids
        self.is_finished = False
        self._processors, self._criteria = processors, criteria
        self._samples = bool(config.do_sample)
        self._max_length: int = config.max_length or sys.maxsize

    def __len__(self) -> int:
        return self.ids.shape[1]

    @property
    def room(self) -> int:
        """How many more tokens the text may gain."""
        return self._max_length - len(self)

    def extend(self, logits: Tensor, drafts: list[int]) -> list[int]:
        """Append and return the tokens of `logits` [drafts + 1, vocabulary] that are valid."""
        tokens = []
        for row, draft in zip(logits.split(1), [*drafts, None], strict=True):
            scores = row.to(self.ids.device, torch.float32, copy=True)
            scores = self._processors(self.ids, scores)  # type: ignore[arg-type]
            if self._samples:
                chosen = torch.multinomial(scores.softmax(-1), 1)
            else:
                chosen = scores.argmax(-1, keepdim=True)
            self.ids = torch.cat([self.ids, chosen], dim=1)
            tokens.append(int(chosen))
            self.is_finished = bool(self._criteria(self.ids, None))
            if self.is_finished or tokens[-1] != draft:
                break
        return tokens
