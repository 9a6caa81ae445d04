"""Choosing one sequence's tokens, with its own settings and its own random generator."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mtp.draft.constraint import Constraint

_WIDE_TOP_K = 50  # Tokens past this many seldom win anyway.
_Floats = NDArray[np.float32]


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None  # as for `torch.manual_seed` before a plain `generate` on a CPU
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # how many of the likeliest tokens to note at each place
    processors: Sequence[Callable[[Any, Any], Tensor]] = ()  # as transformers calls them
    constraint: Constraint | None = None


class Logprobs(NamedTuple):
    """Of the base's own logits, before any processor or temperature."""

    chosen: float
    top: list[tuple[int, float]]


def best_tokens(scores: Tensor) -> Tensor:
    """Return `scores.argmax(-1)`. On a CPU, NumPy's is over ten times as fast as torch's."""
    if scores.is_cpu and scores.dtype == torch.float32:
        return torch.from_numpy(scores.numpy().argmax(-1))
    return scores.argmax(-1)


def effective_temperature(temperature: float, top_k: int, top_p: float, min_p: float) -> float:
    """Return one that does roughly what those settings do, for the head can't truncate."""
    narrowing = min(math.log(top_k, _WIDE_TOP_K), 1.0) if top_k else 1.0
    return temperature and max(temperature * narrowing * top_p * (1 - min_p), 1e-6)


class Sampler:
    """A draw is the argmax of the probabilities over exponential noise, as in `torch.multinomial`.

    The noise depends only on the seed and the place in the answer, so drafts can be shown it.
    """

    weight, needs_logits, revocable = 1.0, True, 0

    def __init__(self, params: SamplingParams) -> None:
        if params.max_tokens < 1:
            raise ValueError(f"max_tokens must be 1 or more, got {params.max_tokens}")
        self.params, self.constraint = params, params.constraint
        self.temperature = effective_temperature(
            params.temperature, params.top_k, params.top_p, params.min_p
        )
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.finish_reason: Literal["stop", "length"] | None = None
        self._coming: list[Tensor] = []
        self._vocabulary = 0
        # NumPy's is several times as fast, but only torch's gives plain decoding's draws.
        self._generator: torch.Generator | np.random.Generator = (
            np.random.Generator(np.random.SFC64())
            if params.seed is None
            else torch.Generator().manual_seed(params.seed)
        )

    @property
    def room(self) -> int:
        return self.params.max_tokens - len(self.tokens)

    def start(self, prompt: list[int]) -> None:
        self._prompt = prompt

    def stop(self) -> None:
        self.finish_reason = self.finish_reason or "stop"

    def noise(self, depth: int) -> Tensor:
        while len(self._coming) <= depth:
            if isinstance(self._generator, torch.Generator):
                noise = torch.empty(self._vocabulary).exponential_(generator=self._generator)
            else:
                drawn = self._generator.standard_exponential(self._vocabulary, np.float32)
                noise = torch.from_numpy(drawn)
            self._coming.append(noise)
        return self._coming[depth]

    def sample(self, logits: Tensor, best: int) -> int:
        """Choose the next token from its logits [vocabulary], whose argmax is `best`."""
        params, self._vocabulary = self.params, len(logits)
        token = self._choose(logits, best)
        if params.logprobs is not None:
            logprobs = logits.float().log_softmax(-1)
            values, tokens = logprobs.topk(min(params.logprobs, len(logprobs)))
            top = list(zip(tokens.tolist(), values.tolist(), strict=True))
            self.logprobs.append(Logprobs(float(logprobs[token]), top))
        self.tokens.append(token)
        if token in params.stop_token_ids:
            self.finish_reason = "stop"
        elif not self.room:
            self.finish_reason = "length"
        return token

    def _choose(self, logits: Tensor, best: int) -> int:
        params, constraint = self.params, self.constraint
        is_plain = not (params.temperature or params.processors)
        if is_plain and (constraint is None or constraint.allowed(self.tokens, [best])[0]):
            return best
        scores = logits.to("cpu", torch.float32, copy=bool(params.processors))
        if params.processors:
            ids = torch.from_numpy(np.array([self._prompt + self.tokens]))
            for processor in params.processors:
                scores = processor(ids, scores[None])[0]
        values = (scores if constraint is None else constraint.mask(self.tokens, scores)).numpy()
        if params.temperature:
            return self._draw(values)
        _check_best(values[token := int(values.argmax())])
        return token

    def _draw(self, scores: _Floats) -> int:
        tokens, chances = shortlist(scores, self.params)
        noise = self.noise(0).numpy()[tokens]
        del self._coming[0]
        return int(tokens[(chances / noise.clip(1e-30)).argmax()])


def shortlist(scores: _Floats, params: SamplingParams) -> tuple[NDArray[np.intp], _Floats]:
    """Return the tokens that transformers' warpers would leave, and their odds against the best."""
    tokens = _top_k(scores, params.top_k)
    scores = scores[tokens]
    _check_best(best := scores.max())
    odds = np.exp((scores - best) / max(params.temperature, 1e-20))
    if params.top_p == 1 and not params.min_p:
        return tokens, odds
    is_kept = odds >= params.min_p
    if params.top_p < 1:
        rising = np.sort(odds)
        sums = rising.cumsum(dtype=np.float64)
        dropped = min(
            int(np.searchsorted(sums, (1 - params.top_p) * sums[-1], "right")), len(odds) - 1
        )
        is_kept &= odds >= (least := rising[dropped])
        # 16-bit logits often tie at the cut. Keep as many as transformers, whose pick is arbitrary.
        is_kept[np.flatnonzero(odds == least)[: dropped - np.searchsorted(rising, least)]] = False
    return tokens[is_kept], odds[is_kept]


def _check_best(score: float) -> None:
    if not math.isfinite(score):
        raise FloatingPointError("no token can be chosen: all are ruled out, or one overflows")


def _top_k(scores: _Floats, k: int) -> NDArray[np.intp]:
    """Return the best tokens, with any that tie with the last. 0 is all."""
    if not 0 < k < len(scores):
        return np.arange(len(scores))
    # The k-th best of some groups' maxima is a floor, which leaves few scores to partition.
    size = max(len(scores) // (8 * k), 1)
    maxima = scores[: len(scores) // size * size].reshape(size, -1).max(0)
    tokens = np.flatnonzero(~(scores < np.partition(maxima, -k)[-k]))  # A NaN stays, to be seen.
    near = scores[tokens]
    kept: NDArray[np.intp] = tokens[~(near < np.partition(near, -k)[-k])]
    return kept
