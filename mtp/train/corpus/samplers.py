"""How the base's tokens are chosen for a corpus."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mtp.engine.sampler import Sampler, SamplingParams, shortlist
from mtp.train.corpus.dialogue import Script, Write

_TOP_K = 100


class CorpusSampler(Sampler):
    """Chooses one token more than its text keeps, as that pass gives the last state."""

    def __init__(self, params: SamplingParams, seed: int) -> None:
        super().__init__(replace(params, max_tokens=params.max_tokens + 1, top_k=_TOP_K))
        self._rng = np.random.default_rng(seed)
        self._banned: list[int] = []  # from a draw

    def _draw(self, scores: NDArray[np.float32]) -> int:
        """No draft needs to see the noise, so the shortlist's is enough."""
        tokens, odds = shortlist(scores, self.params)
        for token in self._banned:
            odds[tokens == token] = -1
        return int(tokens[(odds / self._rng.standard_exponential(len(odds))).argmax()])


class AnswerSampler(CorpusSampler):
    """Its text keeps the end token."""

    def __init__(self, params: SamplingParams, seed: int, end_ids: frozenset[int]) -> None:
        super().__init__(params, seed)
        self._end_ids = end_ids

    def _choose(self, logits: Tensor, best: int) -> int:
        if not self._end_ids.isdisjoint(self.tokens[-1:]):
            self.stop()
        return super()._choose(logits, best)


class ScriptSampler(CorpusSampler):
    """Takes each token from a script, or has the base write it as the script asks."""

    def __init__(self, script: Script, length: int, seed: int, end_ids: frozenset[int]) -> None:
        super().__init__(SamplingParams(length), seed)
        self._script, self._wanted, self._end_ids = script, next(script), sorted(end_ids)
        self.written: list[bool] = []

    def _choose(self, logits: Tensor, best: int) -> int:
        token = wanted = self._wanted
        if isinstance(wanted, Write):
            if wanted.temperature != self.params.temperature:
                self.params = replace(self.params, temperature=wanted.temperature)
            self._banned = [] if wanted.may_end else self._end_ids
            token = super()._choose(logits, best)
        assert isinstance(token, int)
        self.written.append(isinstance(wanted, Write))
        self._wanted = self._script.send(token)
        self.needs_logits = isinstance(self._wanted, Write)
        return token
