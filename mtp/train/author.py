"""The base as the corpus's author: it follows scripts, answers prompts, and gives its states."""

import math
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, StoppingCriteria, StoppingCriteriaList

from mtp.target.cpu_view import cpu_view
from mtp.target.runner import BaseRunner
from mtp.train.corpus import STATE_DTYPE, Text
from mtp.train.dialogue import Dialogues, Write

# The cache's share of the free memory. A pass needs activations too.
CACHE_SHARE = 0.5
PREFILL_TOKENS = 2048
_TOP_K = 100
_PROBE_TOKENS = 96
_PREFILL_SPEED_UP = 2.0  # Over writing: a first guess, until a batch has been timed.
_FEWEST_ROWS = 8  # A smaller batch spends its time reading weights.
_NOT_FINITE = (
    "the base's {} are not finite; if it ran in float16, start a new run with --dtype bfloat16 "
    "or float32"
)


def end_token_ids(base: PreTrainedModel) -> frozenset[int]:
    ends = base.generation_config.eos_token_id if base.generation_config else None
    return frozenset([ends] if isinstance(ends, int) else ends or [])


class Author:
    """Sizes each batch to the memory, and to the time that is left before a deadline."""

    def __init__(self, base: PreTrainedModel, free_bytes: float) -> None:
        self.end_ids = end_token_ids(base)
        self.advance: Callable[[int], None] = lambda tokens: None
        self._base = base
        runner = BaseRunner(base, 1)
        runner.forward(torch.zeros(1, 1, dtype=torch.long), keep=1)
        layers: list[Any] = runner.cache.layers
        per_token = sum(x.keys.nbytes + x.values.nbytes for x in layers if x.is_initialized)
        self._cache_tokens = CACHE_SHARE * free_bytes / per_token
        self._context = runner.context_length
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

    def answer(self, prompts: list[Text], most: int, deadline: float) -> list[Text]:
        """Add greedy answers of up to `most` tokens, to as many prompts as time allows."""
        longest = max(len(prompt.tokens) for prompt in prompts) + most
        texts: list[Text] = []
        while rows := self._batch_size(len(prompts) - len(texts), longest, deadline):
            started = time.monotonic()
            batch = sorted(prompts[len(texts) :][:rows], key=lambda text: len(text.tokens))
            for group in _groups(batch, most):
                texts += self._answer(group, most, deadline)
            self._note_rate(rows * longest, started)
        return texts

    def with_states(self, texts: list[Text], deadline: float) -> list[Text]:
        """Give each text its states, and drop those for which there is no time."""
        done = [text for text in texts if text.hidden is not None]
        rest = sorted((t for t in texts if t.hidden is None), key=lambda text: len(text.tokens))
        while rest and (not done or time.monotonic() < deadline):
            rows = sum(n * len(t.tokens) <= PREFILL_TOKENS for n, t in enumerate(rest, 1)) or 1
            batch, rest = rest[:rows], rest[rows:]
            width = len(batch[-1].tokens)
            # No token sees the padding after it, so that needs no mask.
            padded = [text.tokens + [0] * (width - len(text.tokens)) for text in batch]
            states = self.prefill(torch.tensor(padded)).cpu()
            for text, row in zip(batch, states, strict=True):
                done.append(replace(text, hidden=row[: len(text.tokens)]))
        return done

    def prefill(self, tokens: Tensor) -> Tensor:
        """Return the states of `tokens` [rows, length], rounded as if they had been stored."""
        states = BaseRunner(self._base, tokens.shape[1]).forward(tokens, keep=1)[1]
        if not states.isfinite().all():
            raise FloatingPointError(_NOT_FINITE.format("states"))
        return states.to(STATE_DTYPE)

    def signature(self) -> list[float]:
        """Sample the states of a fixed text, which any fine-tune changes."""
        states = self.prefill(torch.arange(3, 11)[None]).float()
        return [float(f"{value:.4g}") for value in states[0, :, :16].flatten().tolist()]

    def _batch_size(self, wanted: int, length: int, deadline: float) -> int:
        if not wanted or time.monotonic() >= deadline:
            return 0
        batches = max(1, math.ceil(wanted / max(1.0, self._cache_tokens // length)))
        rows = math.ceil(wanted / batches)
        if deadline == math.inf:
            return rows
        is_first = self._rate is None
        in_time = int((self._rate or self._guess_rate()) * (deadline - time.monotonic()) / length)
        if in_time < min(rows, _FEWEST_ROWS):
            return min(rows, _FEWEST_ROWS) if is_first else 0
        return min(rows, in_time)

    def _guess_rate(self) -> float:
        started, length = time.monotonic(), min(_PROBE_TOKENS, self._context)
        self.prefill(torch.arange(length).expand(3, -1))
        return 3 * length / _seconds_since(started) / _PREFILL_SPEED_UP

    def _note_rate(self, tokens: int, started: float) -> None:
        self._rate = tokens / _seconds_since(started)

    @torch.inference_mode()
    def _follow(
        self, dialogues: Dialogues, count: int, length: int, rng: random.Random, deadline: float
    ) -> list[Text]:
        """Advance all rows one token per pass, given or written, so that none needs padding."""
        start = len(dialogues.prefix)
        runner = BaseRunner(self._base, length)
        logits, opening = runner.forward(torch.tensor([dialogues.prefix]), keep=1)
        runner.cache.batch_repeat_interleave(count)
        logits = logits.expand(count, -1, -1).clone()

        tokens = torch.empty(count, length, dtype=torch.long)
        hidden = torch.empty(count, length, opening.shape[-1], dtype=STATE_DTYPE)
        written = torch.zeros(count, length, dtype=torch.bool)
        tokens[:, :start], hidden[:, :start] = torch.tensor(dialogues.prefix), opening
        self.advance(count * start)

        generator = torch.Generator().manual_seed(rng.getrandbits(63))
        seeds = [rng.getrandbits(63) for _ in range(count)]
        scripts = [dialogues.script(random.Random(seed), length) for seed in seeds]
        wanted = [next(script) for script in scripts]
        end = start
        while end < length and time.monotonic() < deadline:
            chosen = _choose(logits[:, 0], wanted, self.end_ids, generator)
            tokens[:, end] = torch.tensor(chosen)
            written[:, end] = torch.tensor([isinstance(want, Write) for want in wanted])
            logits, states = runner.forward(tokens[:, end, None], keep=1)
            hidden[:, end] = states[:, 0]
            wanted = [script.send(token) for script, token in zip(scripts, chosen, strict=True)]
            self.advance(count)
            end += 1
        return [
            Text(tokens[row, :end].tolist(), written[row, :end].tolist(), hidden[row, :end])
            for row in range(count)
        ]

    def _answer(self, prompts: list[Text], most: int, deadline: float) -> list[Text]:
        if time.monotonic() >= deadline:
            return prompts
        width, device = len(prompts[-1].tokens), self._base.device
        gaps = torch.tensor([[width - len(prompt.tokens)] for prompt in prompts])
        padded = [[0] * (width - len(prompt.tokens)) + prompt.tokens for prompt in prompts]
        self.advance(sum(len(prompt.tokens) for prompt in prompts))
        model: Any = cpu_view(self._base)
        sequences = model.generate(
            torch.tensor(padded, device=device),
            attention_mask=(torch.arange(width) >= gaps).long().to(device),
            max_new_tokens=most,
            do_sample=False,
            num_beams=1,
            num_return_sequences=1,
            use_cache=True,
            return_dict_in_generate=False,
            pad_token_id=0,
            stop_strings=None,
            stopping_criteria=StoppingCriteriaList([_Deadline(deadline, self.advance)]),
        )
        texts = []
        for prompt, answer in zip(prompts, sequences[:, width:].tolist(), strict=True):
            ends = (place for place, token in enumerate(answer, 1) if token in self.end_ids)
            texts.append(prompt.extended(answer[: next(ends, len(answer))]))
        return texts


class _Deadline(StoppingCriteria):
    def __init__(self, deadline: float, advance: Callable[[int], None]) -> None:
        self._deadline, self._advance = deadline, advance

    def __call__(self, input_ids: Any, scores: Any, **options: Any) -> Any:
        self._advance(len(input_ids))
        is_late = time.monotonic() >= self._deadline
        return torch.full((len(input_ids),), is_late, device=input_ids.device)


def _groups(ascending: list[Text], answer: int) -> Iterator[list[Text]]:
    """Group prompts so that padding is at most half of a row, its answer included."""
    while ascending:
        widest = 2 * len(ascending[0].tokens) + answer
        count = sum(len(prompt.tokens) <= widest for prompt in ascending)
        yield ascending[:count]
        ascending = ascending[count:]


def _seconds_since(started: float) -> float:
    return max(time.monotonic() - started, 1e-6)


def _choose(
    logits: Tensor, wanted: list[int | Write], end_ids: frozenset[int], generator: torch.Generator
) -> list[int]:
    requests = [want if isinstance(want, Write) else Write(0.0, True) for want in wanted]
    scores, ids = (x.cpu() for x in logits.topk(min(_TOP_K, logits.shape[-1])))
    if not scores[:, 0].isfinite().all():
        raise FloatingPointError(_NOT_FINITE.format("logits"))
    is_end = torch.isin(ids, torch.tensor(sorted(end_ids), dtype=torch.long))
    may_end = torch.tensor([[request.may_end] for request in requests])
    temperature = torch.tensor([[max(request.temperature, 1e-4)] for request in requests])
    scores = scores.float().masked_fill(is_end & ~may_end, -torch.inf) / temperature
    drawn = ids.gather(1, torch.multinomial(scores.softmax(-1), 1, generator=generator))
    return [
        token if isinstance(want, Write) else want
        for want, token in zip(wanted, drawn[:, 0].tolist(), strict=True)
    ]
