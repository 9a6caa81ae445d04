"""Generating a corpus's texts with the base itself, which gives their states as it goes."""

import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

from transformers import PreTrainedModel, RepetitionPenaltyLogitsProcessor

from mtp.checkpoint.base import end_tokens
from mtp.engine.sampler import SamplingParams
from mtp.target.runner import context_length
from mtp.train.corpus.dialogue import Dialogues
from mtp.train.corpus.passes import Passes
from mtp.train.corpus.samplers import AnswerSampler, ScriptSampler
from mtp.train.corpus.shards import Text
from mtp.train.hardware import free_bytes

# The cache's share of the free memory. A pass needs activations too.
CACHE_SHARE = 0.5
PREFILL_TOKENS = 2048
_PROBE_TOKENS = 96
_PREFILL_SPEED_UP = 2.0  # Over writing: a first guess, until a batch has been timed.
_FEWEST_ROWS = 8  # A smaller batch spends its time reading weights.


class LocalGenerator:
    """Sizes each batch to the memory, and to the time that is left before a deadline."""

    def __init__(self, base: PreTrainedModel, processes: int = 1) -> None:
        """`processes` share this machine's memory."""
        self.end_ids, self.context = frozenset(end_tokens(base)), context_length(base)
        self.advance: Callable[[int], None] = lambda tokens: None
        self.passes = Passes(base)
        self._processes = processes
        self._penalty = getattr(base.generation_config, "repetition_penalty", None) or 1.0
        self._rate: float | None = None  # tokens per second

    def follow(
        self, dialogues: Dialogues, count: int, length: int, rng: random.Random, deadline: float
    ) -> list[Text]:
        """Write `count` scripted texts of `length` tokens, or fewer and shorter if time is up."""
        texts: list[Text] = []
        while rows := self._batch_size(count - len(texts), length, deadline):
            started = time.monotonic()
            texts += self._follow(dialogues, rows, length, rng, deadline)
            self._note_rate(rows * len(texts[-1].tokens), started)
        return texts

    def answer(
        self, prompts: list[Text], most: int, temperature: float, seed: int, deadline: float
    ) -> list[Text]:
        """Add answers of up to `most` tokens, to as many prompts as time allows."""
        lengths = [len(prompt.tokens) + most for prompt in prompts]
        typical, rng = sum(lengths) / len(lengths), random.Random(seed)
        # `generate` would apply it, so the head will meet such text.
        penalty = [RepetitionPenaltyLogitsProcessor(float(self._penalty))] * (self._penalty != 1)
        params = SamplingParams(most, temperature, processors=penalty)
        texts: list[Text] = []
        while rows := self._batch_size(len(prompts) - len(texts), max(lengths), deadline, typical):
            started, batch = time.monotonic(), prompts[len(texts) :][:rows]
            texts += self._answer(batch, params, rng, deadline)
            self._note_rate(rows * typical, started)
        return texts

    def with_states(self, texts: list[Text], deadline: float) -> list[Text]:
        """Give each text its states, and drop those for which there is no time."""
        done = [text for text in texts if text.hidden is not None]
        rest = [text for text in texts if text.hidden is None]
        for batch in _prefill_batches(rest):
            if len(done) > 1 and time.monotonic() >= deadline:
                break
            states = self.passes.prefill([text.tokens for text in batch])
            done += (replace(text, hidden=x) for text, x in zip(batch, states, strict=True))
        return done

    def signature(self) -> list[float]:
        """Sample the states of a fixed text, which any fine-tune changes."""
        (states,) = self.passes.prefill([list(range(3, 11))])
        return [float(f"{value:.4g}") for value in states[:, :16].flatten().tolist()]

    @cached_property
    def _cache_bytes(self) -> float:
        """Found at the first batch, when the head has taken its memory."""
        return CACHE_SHARE * free_bytes(self.passes.device, self._processes)

    def _batch_size(
        self, wanted: int, longest: int, deadline: float, typical: float | None = None
    ) -> int:
        if not wanted or time.monotonic() >= deadline:
            return 0
        row_bytes = longest * self.passes.token_bytes + self.passes.row_bytes
        fitting = self._cache_bytes // max(1.0, row_bytes)
        most = max(1.0, fitting) if self.passes.takes_batches else 1
        rows = math.ceil(wanted / math.ceil(wanted / most))
        if deadline == math.inf:
            return rows
        is_first = self._rate is None
        tokens = (self._rate or self._guess_rate()) * (deadline - time.monotonic())
        in_time = int(tokens / (typical or longest))
        if in_time < min(rows, _FEWEST_ROWS):
            return min(rows, _FEWEST_ROWS) if is_first else 0
        return min(rows, in_time)

    def _guess_rate(self) -> float:
        started, length = time.monotonic(), min(_PROBE_TOKENS, self.context)
        self.passes.prefill([list(range(row, row + length)) for row in range(3)])
        return 3 * length / _seconds_since(started) / _PREFILL_SPEED_UP

    def _note_rate(self, tokens: float, started: float) -> None:
        self._rate = tokens / _seconds_since(started)

    def _follow(
        self, dialogues: Dialogues, count: int, length: int, rng: random.Random, deadline: float
    ) -> list[Text]:
        """Advance all rows one token per pass, given or written, so that none needs padding."""
        prefix = dialogues.prefix
        samplers = [
            ScriptSampler(
                dialogues.script(random.Random(seed), length),
                length - len(prefix),
                seed,
                self.end_ids,
            )
            for seed in [rng.getrandbits(63) for _ in range(count)]
        ]
        self.advance(count * (len(prefix) - 1))
        rows = self.passes.extend([prefix] * count, samplers, deadline, self.advance)
        return [
            Text(prefix + new, [False] * len(prefix) + sampler.written[: len(new)], states)
            for (new, states), sampler in zip(rows, samplers, strict=True)
        ]

    def _answer(
        self, prompts: list[Text], params: SamplingParams, rng: random.Random, deadline: float
    ) -> list[Text]:
        samplers = [AnswerSampler(params, rng.getrandbits(63), self.end_ids) for _ in prompts]
        tokens = [prompt.tokens for prompt in prompts]
        self.advance(sum(map(len, tokens)) - len(tokens))
        rows = self.passes.extend(tokens, samplers, deadline, self.advance)
        return [prompt.extended(*row) for prompt, row in zip(prompts, rows, strict=True)]


def _prefill_batches(texts: list[Text]) -> Iterator[list[Text]]:
    """Keep the data's order, so that a deadline leaves a fair sample. Targets skip most padding."""
    batch: list[Text] = []
    longest = 0
    for text in texts:
        longest = max(longest, len(text.tokens))
        if batch and (len(batch) + 1) * longest > PREFILL_TOKENS:
            yield batch
            batch, longest = [], len(text.tokens)
        batch.append(text)
    if batch:
        yield batch


def _seconds_since(started: float) -> float:
    return max(time.monotonic() - started, 1e-6)
