"""Forecasts of the tokens that `Texts` will choose. A wrong one costs only time."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation import logits_process as stock

from mtp.draft.constraint import Constraint
from mtp.draft.proposer import Branch
from mtp.engine.sampler import best_tokens, effective_temperature
from mtp.generation.texts import PENALTIES, Texts

# With the setting that each holds.
_WARPERS = {
    stock.MinPLogitsWarper: "min_p",
    stock.TemperatureLogitsWarper: "temperature",
    stock.TopKLogitsWarper: "top_k",
    stock.TopPLogitsWarper: "top_p",
}
_SHORTLIST = 128


class Question(NamedTuple):
    """What will a row choose from those logits, after its text, `ahead` and each branch?"""

    row: int
    ahead: list[int]
    branches: list[Branch]
    logits: Tensor  # [branches, vocabulary]
    constraint: Constraint | None


def _for_row(processor: Any, number: int) -> Any:
    """A repetition penalty may hold the padding of each row of its batch."""
    padding: Any = getattr(processor, "prompt_ignore_length", None)
    if torch.is_tensor(padding):
        return stock.RepetitionPenaltyLogitsProcessor(processor.penalty, int(padding[number]))
    return processor


class Forecaster:
    """Uses the processors that keep no state, and the noise of the coming draws."""

    def __init__(self, texts: Texts) -> None:
        self._texts = texts
        penalties = [p for p in texts.processors if type(p) in PENALTIES]
        self._penalties = [[_for_row(p, row) for p in penalties] for row in range(len(texts.ids))]
        self._warpers = [p for p in texts.processors if type(p) in _WARPERS]
        self.is_argmax = not (penalties or texts.samples)
        settings: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
        settings |= {_WARPERS[type(w)]: getattr(w, _WARPERS[type(w)]) for w in self._warpers}
        self.temperature = effective_temperature(**settings) if texts.samples else 0.0

    def forecast(self, questions: list[Question]) -> Tensor:
        """Return a token for each branch of each, without waiting for the device."""
        scores = [self._scores(question) for question in questions]
        joined = torch.cat(scores) if len(scores) > 1 else scores[0]
        if not self._texts.samples:
            return best_tokens(joined)
        # Top-p would sort the whole vocabulary.
        joined, tokens = joined.topk(min(_SHORTLIST, joined.shape[-1]))
        for warper in self._warpers:
            joined = warper(None, joined)
        places = [(q.row, len(q.ahead) + len(branch)) for q in questions for branch in q.branches]
        noise = [
            self._texts.noise.at(offset)[row][shortlist]
            for (row, offset), shortlist in zip(places, tokens, strict=True)
        ]
        return tokens.gather(1, (joined - torch.stack(noise).log()).argmax(-1, keepdim=True))[:, 0]

    def _scores(self, question: Question) -> Tensor:
        row, ahead, branches, logits, constraint = question
        texts, scores = self._texts, logits.to(self._texts.device, torch.float32)
        if self._penalties[row]:
            scores = self._penalised(question, scores)
        if constraint is None:
            return scores
        answer = texts.ids[row, texts.prompt_length :].tolist() + ahead
        pairs = zip(branches, scores, strict=True)
        return torch.stack([constraint.mask([*answer, *branch], each) for branch, each in pairs])

    def _penalised(self, question: Question, logits: Tensor) -> Tensor:
        """Apply the penalties to the branches of one depth together."""
        ids, branches = self._texts.ids[question.row], question.branches
        results: dict[int, Tensor] = {}

        def upload(tokens: Sequence[Any], device: torch.device) -> Tensor:
            return torch.tensor(tokens, dtype=ids.dtype).to(device, non_blocking=True)

        def depth(index: int) -> int:
            return len(branches[index])

        text = torch.cat([ids, upload(question.ahead, ids.device)])
        text = text.to(logits.device, non_blocking=True)
        for _, indices in groupby(sorted(range(len(branches)), key=depth), key=depth):
            level = list(indices)
            drafts = upload([branches[index] for index in level], text.device)
            so_far = torch.cat([text.expand(len(level), -1), drafts], 1)
            scores = torch.stack([logits[index] for index in level])
            for penalty in self._penalties[question.row]:
                scores = penalty(so_far, scores)
            results |= dict(zip(level, scores, strict=True))
        return torch.stack([results[index] for index in range(len(branches))])
