"""Planning a corpus as jobs, one for each shard. The plan doesn't depend on what gets written."""

import hashlib
import math
import random
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import cycle

from mtp.data.records import Record
from mtp.train.author import Author
from mtp.train.corpus import Text
from mtp.train.dialogue import Dialogues
from mtp.train.encoding import Encoder
from mtp.train.server import Server

# Rows and their length, cycled through. Long rows teach long contexts but cost more per token.
SHARD_SHAPES = ((192, 192), (112, 384), (160, 256), (80, 576))
DATA_SHARD_TOKENS = 40_000


@dataclass(frozen=True)
class Job:
    texts: int
    tokens: int  # at most
    write: Callable[[float], list[Text]]  # takes a deadline
    source: str = ""  # a digest of the user's records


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
    author: Author | Server, dialogues: Dialogues, plan: Iterable[tuple[int, int]], seed: int
) -> Iterator[Job]:
    for index, (count, length) in enumerate(plan):
        if (start := len(dialogues.prefix)) >= length // 2:
            raise ValueError(
                f"the chat template's {start} opening tokens leave no room in a row of {length}; "
                "give prompts with --data, or use a template with a shorter system prompt"
            )
        rng = random.Random(f"{seed}/{index}")
        yield Job(count, count * length, partial(author.follow, dialogues, count, length, rng))


def data_jobs(
    author: Author | Server, encoder: Encoder, records: Iterable[Record], total_tokens: int | None
) -> Iterator[Job]:
    def write(texts: list[Text], deadline: float) -> list[Text]:
        prompts = [text for text in texts if text.awaits_answer]
        answered = author.answer(prompts, encoder.answer_tokens, deadline) if prompts else []
        return [text for text in texts if not text.awaits_answer] + answered

    def job(texts: list[Text], tokens: int) -> Job:
        contents = repr([(text.tokens, text.written) for text in texts]).encode()
        return Job(len(texts), tokens, partial(write, texts), hashlib.sha256(contents).hexdigest())

    texts: list[Text] = []
    tokens, left = 0, total_tokens or math.inf
    for text in _encoded(encoder, records):
        texts.append(text)
        tokens += len(text.tokens) + text.awaits_answer * encoder.answer_tokens
        if tokens >= min(left, DATA_SHARD_TOKENS):
            yield job(texts, tokens)
            texts, tokens, left = [], 0, left - tokens
            if left <= 0:
                return
    if texts:
        yield job(texts, tokens)


def _encoded(encoder: Encoder, records: Iterable[Record]) -> Iterator[Text]:
    read = skipped = 0
    try:
        for record in records:
            texts = encoder.encode(record)
            read, skipped = read + 1, skipped + (not texts)
            yield from texts
    finally:
        if skipped:
            warnings.warn(
                f"skipped {skipped} of {read} records of --data, which were too short or had no "
                f"room for an answer in a row of {encoder.row_tokens} tokens",
                stacklevel=1,
            )
