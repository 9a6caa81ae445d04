"""The texts of a batch, which grow exactly as they would under plain decoding."""

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList


class Text:
    """Chooses each token from the base's logits alone, for all rows at once.

    A draft is one certain token (q = 1), so rejection sampling comes down to sampling from the
    base and comparing. Processors, criteria and the random generator therefore see the same
    calls as in plain decoding, whatever was drafted.
    """

    def __init__(
        self,
        ids: Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        config: Any,
    ) -> None:
        """`config` is the `GenerationConfig` as `generate` has prepared it."""
        self.ids, self.processors, self._criteria = ids, processors, criteria
        self.samples = bool(config.do_sample)
        self.has_ended = [False] * len(ids)
        self._max_length: int = criteria.max_length or sys.maxsize
        ends = [rule.eos_token_id for rule in criteria if hasattr(rule, "eos_token_id")]
        self.end_tokens = {t for end in ends for t in torch.as_tensor(end).flatten().tolist()}
        # Without an end token, a row that has ended keeps writing until all have.
        pad = config._pad_token_tensor
        self.pad = int(pad) if ends and pad is not None else None
        returns = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if returns and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if returns and config.output_logits else None

    @property
    def room(self) -> int:
        """How many more tokens each row may gain."""
        return self._max_length - self.ids.shape[1]

    def append(self, logits: list[Tensor]) -> list[int]:
        """Take each row's next logits [vocabulary], and return the tokens chosen from them."""
        raw = torch.stack(logits).to(self.ids.device, torch.float32)
        scores = self.processors(self.ids, raw)  # type: ignore[arg-type]
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (raw,)
        if self.samples:
            chosen = torch.multinomial(scores.softmax(-1), 1)
        else:
            chosen = scores.argmax(-1, keepdim=True)
        if self.pad is not None and any(self.has_ended):
            chosen[self.has_ended] = self.pad
        self.ids = torch.cat([self.ids, chosen], dim=1)
        stops = self._criteria(self.ids, self.scores).tolist()
        self.has_ended = [old or new for old, new in zip(self.has_ended, stops, strict=True)]
        return chosen[:, 0].tolist()
