"""Choosing a fixed sample of prompts, and turning it into token ids."""

import warnings
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from mtp.data.chat import encode_prompt
from mtp.data.files import read_records
from mtp.data.records import Message, Record

_BUILT_IN = Path(__file__).with_name("prompts.jsonl")  # Model-written.
# Beside other tasks, Spec-Bench counts MT-Bench's categories as one.
_MT_BENCH = {
    *("writing", "roleplay", "reasoning", "math"),
    *("coding", "extraction", "stem", "humanities"),
}


@dataclass(frozen=True)
class Prompt:
    number: int  # Its place in the file, from 1.
    category: str
    messages: tuple[Message, ...]
    tools: tuple[Message, ...] = ()


@dataclass(frozen=True)
class Batch:
    category: str
    numbers: tuple[int, ...]
    rows: tuple[list[int], ...]


def read_prompts(path: Path | None) -> list[Prompt]:
    """Read a file's prompts, or else the built-in ones."""
    records = list(read_records(path or _BUILT_IN))
    is_spec_bench = {record.category for _, record in records} > _MT_BENCH
    prompts = []
    for number, (where, record) in enumerate(records, start=1):
        category = record.category or "uncategorised"
        if is_spec_bench and category in _MT_BENCH:
            category = "conversation"
        if not (messages := _up_to_the_question(record)):
            raise ValueError(f"{where}, has no user's turn; add one, or remove it")
        prompts.append(Prompt(number, category, messages, record.tools))
    return prompts


def _up_to_the_question(record: Record) -> tuple[Message, ...]:
    """End with the last turn of the user or a tool, or the first of a list that has no answers."""
    if record.text is not None:
        return ({"role": "user", "content": record.text},)
    roles = [message["role"] for message in record.messages]
    ends = [index + 1 for index, role in enumerate(roles) if role in ("user", "tool")] or [0]
    return record.messages[: ends[0 if record.are_turns and "assistant" not in roles else -1]]


def sample(prompts: Iterable[Prompt], count: int) -> list[Prompt]:
    """Share `count` equally among the categories, evenly spaced in each. They take turns."""
    groups = _by_category(prompts)
    turns = sorted(
        (index, order, name)
        for order, (name, group) in enumerate(groups.items())
        for index in range(min(count, len(group)))
    )[:count]
    shares = {name: index + 1 for index, _, name in turns}
    return [groups[name][index * len(groups[name]) // shares[name]] for index, _, name in turns]


def batches(
    prompts: Sequence[Prompt],
    tokenizer: PreTrainedTokenizerBase,
    size: int = 1,
    raw: bool = False,
    longest: int | None = None,
) -> list[Batch]:
    """Fill batches from one category each, and mix the prompts that are left over."""
    encoded = (
        (p.number, encode_prompt(tokenizer, p.messages, p.tools, raw, longest)) for p in prompts
    )
    ids = {number: tokens for number, tokens in encoded if tokens is not None}
    fitting = [prompt for prompt in prompts if prompt.number in ids]
    if not fitting:
        raise ValueError(
            "no prompt leaves room for the new tokens in the model's context; lower "
            "--max-new-tokens, or give shorter prompts"
        )
    if left_out := {prompt.number for prompt in prompts} - ids.keys():
        warnings.warn(
            "These prompts leave no room for the new tokens in the model's context, and are left "
            f"out: {', '.join(map(str, sorted(left_out)))}.",
            stacklevel=1,
        )
    filling: dict[str, list[int]] = defaultdict(list)
    filled = []
    for prompt in fitting:
        filling[prompt.category].append(prompt.number)
        if len(filling[prompt.category]) == size:
            filled.append((prompt.category, filling.pop(prompt.category)))
    rest = [number for numbers in filling.values() for number in numbers]
    name = next(iter(filling)) if len(filling) == 1 else "mixed"
    filled += [(name, rest[start : start + size]) for start in range(0, len(rest), size)]
    if short := len(rest) % size:
        warnings.warn(f"The last batch has only {short} of {size} prompts.", stacklevel=1)
    return [
        Batch(category, tuple(numbers), tuple(ids[number] for number in numbers))
        for category, numbers in filled
    ]


def encoded_sample(
    path: Path | None, count: int, tokenizer: PreTrainedTokenizerBase, raw: bool = False
) -> list[tuple[str, list[int]]]:
    """Return the category and token ids of each prompt that `mtp eval` would choose."""
    chosen = sample(read_prompts(path), count)
    return [(p.category, encode_prompt(tokenizer, p.messages, p.tools, raw) or []) for p in chosen]


def _by_category(prompts: Iterable[Prompt]) -> dict[str, list[Prompt]]:
    groups = defaultdict(list)
    for prompt in prompts:
        groups[prompt.category].append(prompt)
    return groups
