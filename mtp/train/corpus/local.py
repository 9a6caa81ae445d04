"""Generating a corpus's texts with the base itself, which gives their states as it goes."""

import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedModel, RepetitionPenaltyLogitsProcessor

from mtp.target.runner import context_length
from mtp.train.corpus.dialogue import Dialogues, Write
from mtp.train.corpus.passes import NOT_FINITE, Passes
from mtp.train.corpus.shards import Text
from mtp.train.hardware import free_bytes

# The cache's share of the free memory. A pass needs activations too.
CACHE_SHARE = 0.5
PREFILL_TOKENS = 2048
_TOP_K = 100
_PROBE_TOKENS = 96
_PREFILL_SPEED_UP = 2.0  # Over writing: a first guess, until a batch has been timed.
_FEWEST_ROWS = 8  # A smaller batch spends its time reading weights.


def end_token_ids(base: PreTrainedModel) -> frozenset[int]:
    ends = base.generation_config.eos_token_id if base.generation_config else None
    return frozenset([ends] if isinstance(ends, int) else ends or [])


class LocalGenerator:
    """Sizes each batch to the memory, and to the time that is left before a deadline."""

    def __init__(self, base: PreTrainedModel, processes: int = 1) -> None:
        """`processes` share this machine's memory."""
        self.end_ids, self.context = end_token_ids(base), context_length(base)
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
        typical, generator = sum(lengths) / len(lengths), torch.Generator().manual_seed(seed)
        texts: list[Text] = []
        while rows := self._batch_size(len(prompts) - len(texts), max(lengths), deadline, typical):
            started, batch = time.monotonic(), prompts[len(texts) :][:rows]
            texts += self._answer(batch, most, Write(temperature, True), generator, deadline)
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
        generator = torch.Generator().manual_seed(rng.getrandbits(63))
        seeds = [rng.getrandbits(63) for _ in range(count)]
        scripts = [dialogues.script(random.Random(seed), length) for seed in seeds]
        wanted = [next(script) for script in scripts]
        written = [[False] * len(prefix) for _ in scripts]

        def choose(_: list[int], logits: Tensor) -> list[int | None]:
            chosen = _sample(logits, wanted, self.end_ids, generator)
            for row, token in enumerate(chosen):
                written[row].append(isinstance(wanted[row], Write))
                wanted[row] = scripts[row].send(token)
            self.advance(count)
            return [*chosen]

        self.advance(count * len(prefix))
        rows = self.passes.extend([prefix] * count, length - len(prefix), choose, deadline)
        return [Text(prefix + new, flags, x) for (new, x), flags in zip(rows, written, strict=True)]

    def _answer(
        self,
        prompts: list[Text],
        most: int,
        request: Write,
        generator: torch.Generator,
        deadline: float,
    ) -> list[Text]:
        texts = [list(prompt.tokens) for prompt in prompts]
        ended: set[int] = set()

        def choose(live: list[int], logits: Tensor) -> list[int | None]:
            if self._penalty != 1:  # `generate` would apply it, so the head will meet such text.
                width = max(len(texts[row]) for row in live)
                seen = [texts[row] + texts[row][:1] * (width - len(texts[row])) for row in live]
                penalise = RepetitionPenaltyLogitsProcessor(float(self._penalty))
                logits = penalise(torch.tensor(seen, device=logits.device), logits.float())
            sampled = _sample(logits, [request] * len(live), self.end_ids, generator)
            chosen = [None if row in ended else t for row, t in zip(live, sampled, strict=True)]
            for row, token in zip(live, sampled, strict=True):
                texts[row].append(token)
                if token in self.end_ids:
                    ended.add(row)
            self.advance(len(live))
            return chosen

        self.advance(sum(map(len, texts)))
        rows = self.passes.extend([prompt.tokens for prompt in prompts], most, choose, deadline)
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


def _sample(
    logits: Tensor, wanted: list[int | Write], end_ids: frozenset[int], generator: torch.Generator
) -> list[int]:
    requests = [want if isinstance(want, Write) else Write(0.0, True) for want in wanted]
    is_greedy = set(wanted) == {Write(0.0, True)}
    scores, ids = (x.cpu() for x in logits.topk(1 if is_greedy else min(_TOP_K, logits.shape[-1])))
    if not scores[:, 0].isfinite().all():
        raise FloatingPointError(NOT_FINITE.format("logits"))
    is_end = torch.isin(ids, torch.tensor(sorted(end_ids), dtype=torch.long))
    may_end = torch.tensor([[request.may_end] for request in requests])
    temperature = torch.tensor([[max(request.temperature, 1e-4)] for request in requests])
    scores = scores.float().masked_fill(is_end & ~may_end, -torch.inf) / temperature
    drawn = ids.gather(1, torch.multinomial(scores.softmax(-1), 1, generator=generator))
    return [
        token if isinstance(want, Write) else want
        for want, token in zip(wanted, drawn[:, 0].tolist(), strict=True)
    ]
