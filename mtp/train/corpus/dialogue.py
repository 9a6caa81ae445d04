"""Scripts for a base model that talks to itself: which tokens are given, and which it writes."""

import json
import random
import re
from collections.abc import Generator
from dataclasses import dataclass

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from mtp.train.corpus import openings


@dataclass(frozen=True)
class Write:
    """Ask the base for one token."""

    temperature: float
    may_end: bool


# Yields a given token or a request for one, and is sent the token that was used.
Script = Generator[int | Write, int, None]

_FIELD = re.compile(r"\{(\w+)\}")
_USER_TEMPERATURE = 0.85
_PASSAGE_TEMPERATURE = 0.95
_PARAGRAPH_TOKENS = 52
# Drafts are mostly checked against greedy or cool text; some heat keeps the corpus varied.
_ANSWER_TEMPERATURES = (0.0, 0.0, 0.3, 0.6)


def _frame(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Return what the chat template writes around three turns."""
    mark = "\N{OBJECT REPLACEMENT CHARACTER}"
    turns = [{"role": role, "content": mark} for role in ("user", "assistant", "user")]
    fault = (
        "the tokenizer's chat template can't show a conversation of three turns; replace it, or "
        "remove it to train on plain text"
    )
    try:
        text = tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    except TemplateError as error:
        raise ValueError(fault) from error
    if str(text).count(mark) != len(turns):
        raise ValueError(fault)
    return str(text).split(mark)


def _matching(pieces: list[str], pattern: str) -> tuple[str, ...]:
    return tuple(piece.strip() for piece in pieces if re.fullmatch(pattern, piece))


class Dialogues:
    """Makes endless scripts in a tokenizer's chat format, or plain text if it has none."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, end_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._end_ids = end_ids
        pieces = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        self._words = _matching(pieces, " [a-z]{5,}") or openings.TOPICS
        self._names = _matching(pieces, " [A-Z][a-z]{2,}") or openings.NAMES
        self._endings = _matching(pieces, "[a-z]{2,4}") or ("son",)
        self._is_chat = tokenizer.chat_template is not None
        if self._is_chat:
            self.prefix, _, self._to_user, self._to_answer = map(self._encode, _frame(tokenizer))
        else:
            start = tokenizer.bos_token_id
            self.prefix = [start] if isinstance(start, int) else self._encode("\n")

    def script(self, rng: random.Random, length: int) -> Script:
        """Script what follows `prefix` in a row that is cut after `length` tokens."""
        if not self._is_chat:
            while True:
                yield from self._fill("{passage}\n\n", rng, length)
        # A longer row has room to quote a passage and still answer.
        quotes = rng.random() < min(0.9, (length - 128) / 400)
        task = rng.choice(openings.QUOTING_TASKS if quotes else rng.choice(openings.SHORT_TASKS))
        while True:
            yield from self._fill(task, rng, length)
            yield from self._give(self._to_answer)
            request = Write(rng.choice(_ANSWER_TEMPERATURES), may_end=True)
            ended = yield from self._write(request, rng.randint(72, 160), ".\n")
            yield from self._give(self._to_user[ended == self._to_user[0] :])
            task = rng.choice(openings.FOLLOW_UPS if quotes else rng.choice(openings.SHORT_TASKS))

    def _fill(self, template: str, rng: random.Random, length: int) -> Script:
        language = rng.choice(openings.LANGUAGES)
        request = Write(_USER_TEMPERATURE, may_end=False)

        def draw(field: re.Match[str]) -> str:
            name, other = rng.choices(self._names, k=2)
            return {
                "topic": rng.choice(openings.TOPICS),
                "word": rng.choice(self._words),
                "name": rng.choice(openings.NAMES),
                "entity": rng.choice([name, f"{name} {other}", name + rng.choice(self._endings)]),
                "number": str(rng.randint(10, 25) if rng.random() < 0.5 else rng.randint(10, 99)),
                "language": language,
                "foreign": rng.choice(openings.FOREIGN_STARTS[language]) + "{sentence}",
            }.get(field[1], field[0])

        for index, piece in enumerate(_FIELD.split(_FIELD.sub(draw, template))):
            if index % 2 == 0:
                yield from self._give(self._encode(piece))
            elif piece == "passage":
                yield from self._passage(rng, int(length * rng.uniform(0.2, 0.5)))
            elif piece == "tool":
                yield from self._give(self._encode(self._tool(rng)))
            elif piece == "code":
                yield from self._write(request, rng.randint(24, 48), "\n", slack=16)
            elif piece == "problem":
                yield from self._write(request, 8, "?", slack=72)
            else:
                yield from self._write(request, 12 if piece == "sentence" else 3, ".?\n", slack=32)

    def _tool(self, rng: random.Random) -> str:
        thing, argument = rng.choices(self._words, k=2)
        kinds = {argument: {"type": rng.choice(["string", "integer"])}}
        name = f"{rng.choice(openings.TOOL_VERBS)}_{thing}"
        return json.dumps({"name": name, "parameters": {"type": "object", "properties": kinds}})

    def _passage(self, rng: random.Random, length: int) -> Script:
        """Write about `length` tokens, in paragraphs that each have an opening of their own."""
        for index in range(max(1, length // _PARAGRAPH_TOKENS)):
            gap = rng.choice(" \n") if index else ""
            yield from self._fill(gap + rng.choice(openings.PARAGRAPH_STARTS), rng, length)
            request = Write(_PASSAGE_TEMPERATURE, may_end=False)
            yield from self._write(request, rng.randint(8, _PARAGRAPH_TOKENS), ".")

    def _write(
        self, request: Write, least: int, stops: str, slack: int = 40
    ) -> Generator[Write, int, int]:
        """Write `least` tokens and on to one that ends in a stop character; return the last."""
        for count in range(1, least + slack + 1):
            token = yield request
            if token in self._end_ids:
                break
            if count >= least and str(self._tokenizer.decode([token])).endswith(tuple(stops)):
                break
        return token

    @staticmethod
    def _give(tokens: list[int]) -> Script:
        for token in tokens:  # noqa: UP028 - a list's iterator has no send()
            yield token

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False))
