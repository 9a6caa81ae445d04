"""Turning a user's records into tokens, and marking those that the head is to learn."""

from collections.abc import Iterator
from itertools import chain, islice, pairwise, takewhile
from operator import eq
from typing import Any

from transformers import PreTrainedTokenizerBase

from mtp.data.chat import Messages, first_tokens, render
from mtp.data.records import Record
from mtp.data.text import cut
from mtp.train.corpus.shards import Text

ROW_TOKENS = 2048
ANSWER_TOKENS = 256
PASSAGE_TOKENS = 768
_FIRST_TARGET = 2  # State 0 and token 1 predict it.
_MARK = "\U0010fffd"  # for private use
_REASONING = ("reasoning_content", "reasoning", "thinking")
_BESIDE_CONTENT = ("tool_calls", *_REASONING)

Span = tuple[int, int]


class Encoder:
    """Gives each record rows of its own, so that no text attends to another."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, context_length: int) -> None:
        self._tokenizer = tokenizer
        self._is_chat = tokenizer.chat_template is not None
        self._special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
        self.row_tokens = min(ROW_TOKENS, context_length)
        self.answer_tokens = min(ANSWER_TOKENS, self.row_tokens // 2)

    def encode(self, record: Record) -> Iterator[Text]:
        """Yield the record's rows: none if it has nothing to learn within a row's length."""
        texts = self._passages(record.text) if record.text else [self._dialogue(record)]
        return (text for text in texts if text.awaits_answer or any(text.written[_FIRST_TARGET:]))

    def _passages(self, text: str) -> Iterator[Text]:
        start = self._start()
        tokens = chain.from_iterable(first_tokens(self._tokenizer, x, None) for x in cut(text))
        while row := list(islice(tokens, min(PASSAGE_TOKENS, self.row_tokens) - len(start))):
            yield Text(start, [False] * len(start)).extended(row)

    def _dialogue(self, record: Record) -> Text:
        messages: Messages = record.messages
        # Turns after one without an answer would lack their context.
        if record.are_turns and all(message["role"] != "assistant" for message in messages):
            for count, (message, following) in enumerate(pairwise(messages), 1):
                if message["role"] == following["role"] == "user":
                    messages = messages[:count]
                    break
        while messages and messages[-1]["role"] == "assistant" and _is_empty(messages[-1]):
            messages = messages[:-1]
        if not messages:
            return Text([], [])
        text, answers = self._render(messages, record.tools)
        tokens = self._tokens(text)
        written = [False] * len(tokens)
        for begin, end in answers:
            first = _common_length(self._tokens(text[:begin]), tokens)
            if first >= self.row_tokens:
                break
            last = min(len(self._tokens(text[:end])), len(tokens))
            # The token that ends a turn is the assistant's too.
            has_ended = last > first and tokens[last - 1] in self._special
            last += not has_ended and last < len(tokens) and tokens[last] in self._special
            written[first:last] = [True] * (last - first)
        has_room = 0 < len(tokens) <= self.row_tokens - self.answer_tokens
        awaits_answer = messages[-1]["role"] != "assistant" and has_room
        return Text(tokens[: self.row_tokens], written[: self.row_tokens], None, awaits_answer)

    def _render(self, messages: Messages, tools: Messages) -> tuple[str, list[Span]]:
        """Return the text, and where in it each answer lies.

        Only the end of an answer's content is marked, since templates trim its start or cut its
        reasoning.
        """
        marked, answers = [], []
        for message in messages:
            content = message["content"].replace(_MARK, "")
            # Beside tool calls, many templates leave the content out.
            is_plain = not (self._is_chat and "tool_calls" in message)
            if message["role"] == "assistant" and is_plain and (answer := content.rstrip()):
                answers.append(answer)
                content = answer + _MARK + content[len(answer) :]
            marked.append({**message, "content": content})
        parts = self._apply_template(marked, tools).split(_MARK)
        if len(parts) != len(answers) + 1:
            raise ValueError(
                "the chat template drops or repeats an answer in --data, so the answers can't be "
                "found; give prompts or plain text"
            )
        spans, end = [], 0
        for part, answer in zip(parts, answers, strict=False):
            end += len(part)
            spans.append((end - _common_length(part[::-1], answer[::-1]), end))
        text = "".join(parts)
        return text, sorted([*spans, *self._calls_and_reasoning(messages, tools, text)])

    def _calls_and_reasoning(
        self, messages: Messages, tools: Messages, text: str
    ) -> Iterator[Span]:
        """The template spells these in its own way, so they are what it adds to a turn's prompt."""
        cursor = 0
        for place, message in enumerate(messages):
            is_answer = self._is_chat and place and message["role"] == "assistant"
            if not is_answer or message.keys().isdisjoint(_BESIDE_CONTENT):
                continue
            # Once a user's turn follows, many templates drop an answer's reasoning.
            bare = {key: value for key, value in message.items() if key not in _REASONING}
            before = self._apply_template(messages[:place], tools, is_open=True)
            for spelling in (message, bare)[: 1 + ("tool_calls" in message)]:
                after = self._apply_template([*messages[:place], spelling], tools)
                turn = after[_common_length(before, after) :].rstrip()
                turn = turn if spelling is message else turn.rpartition("</think>")[2].lstrip()
                earliest = max(cursor, _common_length(before, text))
                if turn and (found := text.find(turn, earliest)) >= 0:
                    cursor = found + len(turn)
                    yield found, cursor
                    break
            if len(self._tokens(text[:cursor])) > self.row_tokens:
                return

    def _apply_template(self, messages: Messages, tools: Messages, is_open: bool = False) -> str:
        is_open = is_open or messages[-1]["role"] != "assistant"
        return render(self._tokenizer, messages, tools, awaits_answer=is_open)

    def _start(self) -> list[int]:
        """The token that the tokenizer would put before a text, if any."""
        first = list(self._tokenizer.encode("a"))[:1]
        return first if first == [self._tokenizer.bos_token_id] else []

    def _tokens(self, text: str) -> list[int]:
        """Return a conversation's tokens, up to one more than a row holds."""
        start = [] if self._is_chat else self._start()  # A template writes its own.
        return start + first_tokens(self._tokenizer, text, self.row_tokens + 1)


def _is_empty(message: Any) -> bool:
    return not message["content"] and message.keys().isdisjoint(_BESIDE_CONTENT)


def _common_length(first: Any, second: Any) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
