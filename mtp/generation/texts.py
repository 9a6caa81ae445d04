"""The texts of a batch, which grow exactly as they would under plain decoding."""

import math
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList
from transformers.generation import logits_process, stopping_criteria

from mtp.checkpoint.base import token_list
from mtp.draft.constraint import Constraint
from mtp.engine.sampler import best_tokens
from mtp.generation.noise import Noise
from mtp.grammar.grammar import Grammar

# These keep no state and treat rows apart, so calling them early or for one row changes nothing.
PENALTIES = (
    logits_process.MinLengthLogitsProcessor,
    logits_process.MinNewTokensLengthLogitsProcessor,
    logits_process.NoRepeatNGramLogitsProcessor,
    logits_process.RepetitionPenaltyLogitsProcessor,
    logits_process.SuppressTokensLogitsProcessor,
)
_CRITERIA_FOR_ANY_DEVICE = (
    stopping_criteria.EosTokenCriteria,
    stopping_criteria.MaxLengthCriteria,
    stopping_criteria.MaxTimeCriteria,
    stopping_criteria.StopStringCriteria,
)


class Texts:
    """Chooses each token from the base's logits alone, for all rows at once.

    Drafts only decide which logits are at hand. Processors, criteria and the random generator
    therefore see the same calls as in plain decoding, whatever was drafted.
    """

    def __init__(
        self,
        ids: Tensor,
        processors: LogitsProcessorList,
        criteria: StoppingCriteriaList,
        config: Any,
        pad: Tensor | None,
    ) -> None:
        """`config` is the `GenerationConfig` as `generate` has prepared it."""
        self.processors, self._criteria, self.device = processors, criteria, ids.device
        self.samples, self.noise = bool(config.do_sample), Noise(ids.device)
        self._default = torch.get_default_device()
        self.prompt_length = ids.shape[1]
        self.has_ended = [False] * len(ids)
        # A limit may be any real number, and plain decoding ends at the first length to reach it.
        self._max_length = math.ceil(min(float(criteria.max_length or math.inf), sys.maxsize))
        self.pause_at = sys.maxsize  # a length at which drafting must hand over to plain decoding
        ends = [rule.eos_token_id for rule in criteria if hasattr(rule, "eos_token_id")]
        self.end_tokens = {t for end in ends for t in token_list(end)}
        # Without an end token, a row that has ended keeps writing until all have.
        self.pad = int(pad) if ends and pad is not None else None
        returns = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if returns and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if returns and config.output_logits else None
        # Then a forecast is the choice itself, and no token needs a word with the device.
        self.is_foreseeable = (
            not self.samples
            and (self.scores, self.logits) == (None, None)
            and all(type(processor) in PENALTIES for processor in processors)
        )
        is_portable = all(type(rule) in _CRITERIA_FOR_ANY_DEVICE for rule in criteria)
        self._unstoppable_below = min(map(_first_length_to_ask, criteria), default=sys.maxsize)
        self.ids = ids.cpu() if self.is_foreseeable and is_portable else ids

    @property
    def room(self) -> int:
        """How many more tokens each row may gain."""
        return min(self._max_length, self.pause_at) - self.ids.shape[1]

    @property
    def is_open(self) -> bool:
        return not all(self.has_ended) and self.ids.shape[1] < self.pause_at

    @property
    def may_pause(self) -> bool:
        return self.pause_at < self._max_length

    def constraint(self) -> Constraint | None:
        """Return a row's own view of a grammar among the processors, for its drafts to follow."""
        return next((p.constraint() for p in self.processors if isinstance(p, Grammar)), None)

    def _as_caller(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._default.type == "cpu" else self._default

    def choose(self, logits: list[Tensor]) -> list[int]:
        """Take each row's next logits [vocabulary], and return the tokens chosen from them."""
        raw = torch.stack(logits).to(self.device, torch.float32)
        with self._as_caller():
            scores = self.processors(self.ids, raw)  # type: ignore[arg-type]
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (raw,)
        return self.noise.draw(scores.softmax(-1)) if self.samples else best_tokens(scores).tolist()

    def append(self, tokens: list[int]) -> list[int]:
        """Add a token to each row, or padding to one that has ended, and return what was added."""
        if self.pad is not None:
            pairs = zip(tokens, self.has_ended, strict=True)
            tokens = [self.pad if has_ended else token for token, has_ended in pairs]
        new = torch.tensor(tokens)[:, None].to(self.ids.device, non_blocking=True)
        self.ids = torch.cat([self.ids, new], dim=1)
        if self.ids.shape[1] < self._unstoppable_below and self.end_tokens.isdisjoint(tokens):
            return tokens  # Asking the criteria would take a twentieth of a small model's time.
        with self._as_caller():
            stops = self._criteria(self.ids, self.scores).tolist()
        self.has_ended = [old or new for old, new in zip(self.has_ended, stops, strict=True)]
        return tokens


def _first_length_to_ask(rule: Any) -> int:
    """Return the length from which a criterion may stop a row or warn, end tokens aside."""
    if type(rule) is stopping_criteria.MaxLengthCriteria:
        return min(rule.max_length, rule.max_position_embeddings or sys.maxsize)
    return sys.maxsize if type(rule) is stopping_criteria.EosTokenCriteria else 0
