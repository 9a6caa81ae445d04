"""Turning a user's records into tokens, and marking those that the head is to learn."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile
from operator import eq

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from mtp.data.records import Record
from mtp.train.corpus import Text

ROW_TOKENS = 2048
ANSWER_TOKENS = 256
PASSAGE_TOKENS = 768
_FIRST_TARGET = 2  # State 0 and token 1 predict it.
_MARK = "\U0010fffd"  # for private use

Messages = Sequence[dict[str, str]]


class Encoder:
    """Gives each record rows of its own, so that no text attends to another."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, context_length: int) -> None:
        self._tokenizer = tokenizer
        self._is_chat = tokenizer.chat_template is not None
        self._special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
        self.row_tokens = min(ROW_TOKENS, context_length)
        self.answer_tokens = min(ANSWER_TOKENS, self.row_tokens // 2)

    def encode(self, record: Record) -> list[Text]:
        """Return the record's rows: none if it has nothing to learn within a row's length."""
        texts = self._passages(record.text) if record.text else [self._dialogue(record)]
        return [text for text in texts if text.awaits_answer or any(text.written[_FIRST_TARGET:])]

    def _passages(self, text: str) -> Iterator[Text]:
        start = self._start()
        tokens, size = self._tokens(text), min(PASSAGE_TOKENS, self.row_tokens) - len(start)
        for offset in range(0, len(tokens), size):
            yield Text(start, [False] * len(start)).extended(tokens[offset : offset + size])

    def _dialogue(self, record: Record) -> Text:
        messages: Messages = record.messages
        # Turns after one without an answer would lack their context.
        for count, (message, following) in enumerate(pairwise(messages), 1):
            is_answered = any(later["role"] == "assistant" for later in messages[count:])
            are_questions = message["role"] == following["role"] == "user"
            if record.are_turns and are_questions and not is_answered:
                messages = messages[:count]
                break
        while messages and messages[-1]["role"] == "assistant" and not messages[-1]["content"]:
            messages = messages[:-1]
        if not messages:
            return Text([], [])
        start = [] if self._is_chat else self._start()  # A template writes its own.
        text, answers = self._render(messages)
        tokens = start + self._tokens(text)
        written = [False] * len(tokens)
        for begin, end in answers:
            first = _common_length(start + self._tokens(text[:begin]), tokens)
            if first >= self.row_tokens:
                break
            last = min(len(start + self._tokens(text[:end])), len(tokens))
            # The token that ends a turn is the assistant's too.
            last += last < len(tokens) and tokens[last] in self._special
            written[first:last] = [True] * (last - first)
        has_room = 0 < len(tokens) <= self.row_tokens - self.answer_tokens
        awaits_answer = messages[-1]["role"] != "assistant" and has_room
        return Text(tokens[: self.row_tokens], written[: self.row_tokens], None, awaits_answer)

    def _render(self, messages: Messages) -> tuple[str, list[tuple[int, int]]]:
        """Return the text, and where in it each answer lies.

        Only an answer's end is marked, since templates trim its start or cut its reasoning.
        """
        marked, answers = [], []
        for message in messages:
            content = message["content"].replace(_MARK, "")
            if message["role"] == "assistant" and (answer := content.rstrip()):
                answers.append(answer)
                content = answer + _MARK + content[len(answer) :]
            marked.append(message | {"content": content})
        parts = self._apply_template(marked).split(_MARK)
        if len(parts) != len(answers) + 1:
            raise ValueError(
                "the chat template drops or repeats an answer in --data, so the answers can't be "
                "found; give prompts or plain text"
            )
        spans, end = [], 0
        for part, answer in zip(parts, answers, strict=False):
            end += len(part)
            spans.append((end - _common_length(part[::-1], answer[::-1]), end))
        return "".join(parts), spans

    def _apply_template(self, messages: list[dict[str, str]]) -> str:
        if not self._is_chat:
            return "\n\n".join(message["content"] for message in messages)
        is_open = messages[-1]["role"] != "assistant"
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    messages, tokenize=False, add_generation_prompt=is_open
                )
            )
        except TemplateError as error:
            roles = ", ".join(message["role"] for message in messages[:8])
            raise ValueError(
                f"the chat template refuses the conversation in --data that starts "
                f"{messages[0]['content'][:40]!r} and has the roles {roles} ({error}); correct "
                "or remove it"
            ) from error

    def _start(self) -> list[int]:
        """The token that the tokenizer would put before a text, if any."""
        first = list(self._tokenizer.encode("a"))[:1]
        return first if first == [self._tokenizer.bos_token_id] else []

    def _tokens(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _common_length(first: Sequence[object], second: Sequence[object]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
