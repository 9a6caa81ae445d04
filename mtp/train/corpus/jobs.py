"""Planning a corpus as jobs, one for each shard. The plan doesn't depend on what gets written."""

import hashlib
import math
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, cycle
from typing import Protocol

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mtp.data.records import Record
from mtp.train.corpus.dialogue import Dialogues
from mtp.train.corpus.encoding import Encoder
from mtp.train.corpus.local import LocalGenerator
from mtp.train.corpus.shards import Text

# Rows and their length, cycled through. Long rows teach long contexts but cost more per token.
SHARD_SHAPES = ((192, 192), (112, 384), (160, 256), (80, 576))
DATA_SHARD_TOKENS = 40_000
# The tokens that each of the first shards holds out. The first is all that a short run writes.
_HELD_OUT_TOKENS = (4608, 1536, 1536, 1536, 1536, 1536)
# Which of each eight texts. A fixed stride would meet only one of the sources that take turns.
_HELD_OUT_OFFSETS = (1, 0, 3, 6, 5, 2, 7, 4)
# A few prompts are answered again, with some heat, for as long as there is time.
FURTHER_ANSWERS = 7
_FURTHER_TEMPERATURE = 0.7
_ENOUGH_TOKENS = 2_000_000  # Data of this size needs no further answers.


class Generator(Protocol):
    advance: Callable[[int], None]  # is told of the tokens as they are written

    def follow(
        self, dialogues: Dialogues, count: int, length: int, rng: random.Random, deadline: float
    ) -> list[Text]: ...

    def answer(
        self, prompts: list[Text], most: int, temperature: float, seed: int, deadline: float
    ) -> list[Text]: ...


@dataclass(frozen=True)
class Job:
    texts: int
    tokens: int  # at most
    write: Callable[[float], list[Text]]  # takes a deadline
    source: str = ""  # a digest of the user's records
    given_tokens: int = 0  # of the texts that are complete, and only lack their states
    is_filler: bool = False  # worth writing only to use a time limit


def own_text(
    base: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, tokens: int
) -> Iterator[Text]:
    """Yield about this much of the text that the base writes for a corpus, with its states."""
    generator = LocalGenerator(base)
    plan = plan_shards(tokens, generator.context)
    for job in scripted_jobs(generator, Dialogues(tokenizer, generator.end_ids), plan, 0):
        yield from job.write(math.inf)


def plan_shards(total_tokens: int | None, max_length: int) -> Iterator[tuple[int, int]]:
    """Yield the rows and length of each shard of a corpus of about `total_tokens`."""
    shapes, planned = cycle(SHARD_SHAPES), 0
    while total_tokens is None or planned < total_tokens:
        rows, length = next(shapes)
        length = min(length, max_length)
        if total_tokens is not None:
            rows = min(rows, max(2, math.ceil((total_tokens - planned) / length)))
        planned += rows * length
        yield rows, length


def scripted_jobs(
    generator: Generator, dialogues: Dialogues, plan: Iterable[tuple[int, int]], seed: int
) -> Iterator[Job]:
    def write(index: int, rows: int, length: int, deadline: float) -> list[Text]:
        texts = generator.follow(
            dialogues, rows, length, random.Random(f"{seed}/{index}"), deadline
        )
        return _holding_out(texts, index, 0)

    for index, (rows, length) in enumerate(plan):
        if (start := len(dialogues.prefix)) >= length // 2:
            raise ValueError(
                f"the chat template's {start} opening tokens leave no room in a row of {length}; "
                "give prompts with --data, or use a template with a shorter system prompt"
            )
        yield Job(rows, rows * length, partial(write, index, rows, length))


def data_jobs(
    generator: Generator,
    encoder: Encoder,
    records: Iterable[Record],
    total_tokens: int | None,
    seed: int,
) -> Iterator[Job]:
    """Plan greedy answers to the records, and then fillers: sampled ones, to the same prompts."""
    most, indices = encoder.answer_tokens, count()

    def write(texts: list[Text], temperature: float, index: int, deadline: float) -> list[Text]:
        prompts = [text for text in texts if text.awaits_answer]
        own_seed = random.Random(f"{seed}/{index}").getrandbits(31)
        answered = (
            generator.answer(prompts, most, temperature, own_seed, deadline) if prompts else []
        )
        return [text for text in texts if not text.awaits_answer] + answered

    def job(texts: list[Text], temperature: float, index: int) -> Job:
        contents = repr([(text.tokens, text.written) for text in texts]).encode()
        return Job(
            len(texts),
            sum(_planned(text, most) for text in texts),
            partial(write, texts, temperature, index),
            hashlib.sha256(contents).hexdigest() + (f"/{temperature}" if temperature else ""),
            sum(len(text.tokens) for text in texts if not text.awaits_answer),
            is_filler=temperature > 0,
        )

    prompts: list[Text] = []
    planned = 0
    for texts in _groups(_encoded(encoder, records), most, total_tokens or math.inf):
        index = next(indices)
        texts = _holding_out(texts, index, most)
        yield (first := job(texts, 0.0, index))
        planned += first.tokens
        if total_tokens or planned >= _ENOUGH_TOKENS:
            prompts = []
        else:
            prompts += (text for text in texts if text.awaits_answer and not text.is_held_out)
    for texts in _groups(prompts * FURTHER_ANSWERS, most, math.inf):
        yield job(texts, _FURTHER_TEMPERATURE, next(indices))


def _planned(text: Text, answer_tokens: int) -> int:
    return len(text.tokens) + text.awaits_answer * answer_tokens


def _groups(texts: Iterable[Text], answer_tokens: int, left: float) -> Iterator[list[Text]]:
    """Fill shards, and read no text beyond `left` tokens."""
    group: list[Text] = []
    tokens = 0
    for text in texts:
        group.append(text)
        tokens += _planned(text, answer_tokens)
        if tokens >= min(left, DATA_SHARD_TOKENS):
            yield group
            group, tokens, left = [], 0, left - tokens
            if left <= 0:
                return
    if group:
        yield group


def _holding_out(texts: list[Text], shard: int, answer_tokens: int) -> list[Text]:
    """Mark texts from the second on, so that a shard that is cut short has both kinds."""
    texts, left = list(texts), _HELD_OUT_TOKENS[shard] if shard < len(_HELD_OUT_TOKENS) else 0
    starts = range(0, len(texts) - 1, len(_HELD_OUT_OFFSETS))
    for start, offset in zip(starts, cycle(_HELD_OUT_OFFSETS)):
        place = start + offset % (len(texts) - start)
        if left > 0:
            texts[place] = replace(texts[place], is_held_out=True)
            left -= _planned(texts[place], answer_tokens)
    return texts


def _encoded(encoder: Encoder, records: Iterable[Record]) -> Iterator[Text]:
    read = skipped = 0
    try:
        for read, record in enumerate(records, 1):
            is_skipped = True
            for text in encoder.encode(record):
                is_skipped = False
                yield replace(text, record=read - 1)
            skipped += is_skipped
    finally:
        if skipped:
            warnings.warn(
                f"skipped {skipped} of {read} records of --data, which were too short or had no "
                f"room for an answer in a row of {encoder.row_tokens} tokens",
                stacklevel=1,
            )
