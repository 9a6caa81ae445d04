"""`mtp.Grammar`."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor, PreTrainedTokenizerBase

from mtp.grammar.lark import json_value, pattern
from mtp.grammar.matcher import Matcher, cause_in
from mtp.grammar.schema import checked
from mtp.grammar.vocabulary import vocabulary_of


class Grammar(LogitsProcessor):
    """Constrains what `generate` writes to a JSON schema, or to a regular expression.

    A complete text is followed by one of `end_token_ids`, by default the tokenizer's eos token.
    One object serves one call of `generate` at a time. `lark` is for the server's own grammars.
    """

    supports_continuous_batching = False

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        json_schema: dict[str, Any] | str | bool | None = None,
        regex: str | None = None,
        *,
        end_token_ids: Iterable[int] = (),
        lark: str | None = None,
    ) -> None:
        from llguidance import LLMatcher, LLParserLimits

        if [json_schema, regex, lark].count(None) != 2:
            raise ValueError("give a Grammar either json_schema or regex")
        if lark is None:
            lark = "start: " + (
                json_value(checked(json_schema)) if regex is None else pattern(regex)
            )
        self._vocabulary = vocabulary_of(tokenizer, end_token_ids)
        limits = LLParserLimits(verbose_errors=False)
        self._parser = LLMatcher(self._vocabulary, lark, log_level=0, limits=limits)
        self._parser.compute_bitmask()  # Some faults show only here.
        if fault := self._parser.get_error() or " ".join(self._parser.get_grammar_warnings()):
            what = "schema" if regex is None else "regex"
            raise ValueError(f"the {what} can't be enforced ({cause_in(fault)}); correct it")
        self._rows: list[Matcher] = []
        # Of the ids last seen: their prompt, what follows it, and where in that answers start.
        self._prompt = torch.empty(0, 0, device="cpu")
        self._rest: list[list[int]] = []
        self._starts = [0]

    def constraint(self) -> Matcher:
        """Return a matcher for one sequence, which counts tokens from the answer's start."""
        return Matcher(self._parser.deep_copy(), self._vocabulary)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        masked = []
        for row, answer, own in zip(self._rows, self._answers(input_ids), scores, strict=True):
            # A row that has ended must still have a token to sample, which `generate` drops.
            masked.append(row.mask(answer, own if row.follow(answer) else torch.zeros_like(own)))
        scores = torch.stack(masked)
        if (scores.amax(dim=1) == -math.inf).any():
            raise ValueError(
                "every token that the grammar allows is forbidden by another setting, such as "
                "min_new_tokens, no_repeat_ngram_size or bad_words_ids; remove that setting"
            )
        return scores

    def _answers(self, ids: Tensor) -> list[list[int]]:
        """Return each row's answer so far. Nothing tells a processor that a new call has begun."""
        width = self._prompt.shape[1]
        rest: list[list[int]] = ids[:, width:].tolist()
        if not (ids[:, :width].cpu().equal(self._prompt) and self._goes_on(rest)):
            self._prompt, self._starts = ids.to("cpu", copy=True), [0]
            self._rows[:] = [self.constraint() for _ in ids]
            rest = [[] for _ in ids]
        self._rest, length = rest, len(rest[0])
        # Assisted decoding looks past a drafted end token, and then comes back.
        self._starts = [start for start in self._starts if start <= length]
        answers = [tokens[self._starts[-1] :] for tokens in rest]
        if any(map(Matcher.follow, self._rows, answers)):
            return answers
        self._starts.append(length)  # `generate` stops once all rows end, so this is a new call.
        return [[] for _ in rest]

    def _goes_on(self, rest: list[list[int]]) -> bool:
        """Each row adds a token to what some row had. Beams swap rows, and drafts are undone."""
        kept = max(len(rest[0]) - 1, 0)
        seen = {tuple(tokens[:kept]) for tokens in self._rest}
        return all(tuple(tokens[:kept]) in seen for tokens in rest)
