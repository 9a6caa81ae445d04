"""A conversation's text and tokens, in a model's chat template."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

Messages = Sequence[Mapping[str, Any]]

_CHARACTERS_PER_TOKEN = 6  # A first guess, which is doubled until it is enough.
_LAST_WORDS = 64  # The tokens that may change when a text goes on.


def render(
    tokenizer: PreTrainedTokenizerBase,
    messages: Messages,
    tools: Messages = (),
    awaits_answer: bool = True,
    raw: bool = False,
) -> str:
    """Put `messages` in the chat template, or join them if `raw` or if there is none."""
    if raw or tokenizer.chat_template is None:
        if tools or any("tool_calls" in message for message in messages):
            warnings.warn(
                "Without a chat template, tools and their calls are left out.", stacklevel=1
            )
        return "\n\n".join(message["content"] for message in messages)
    schemas: Any = [dict(tool) for tool in tools] or None
    try:
        text = tokenizer.apply_chat_template(
            [dict(message) for message in messages],
            tools=schemas,
            tokenize=False,
            add_generation_prompt=awaits_answer,
        )
    # A template is a program, and an unexpected field can fail in any of its operations.
    except (AttributeError, LookupError, TemplateError, TypeError) as error:
        roles = ", ".join(message["role"] for message in messages[:8])
        raise ValueError(
            f"the model's chat template refuses the turns {roles} ({error}), in the conversation "
            f"that starts {messages[0]['content'][:40]!r}; change them"
        ) from error
    return str(text)


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase,
    messages: Messages,
    tools: Messages = (),
    raw: bool = False,
    limit: int | None = None,
) -> list[int] | None:
    """Return the tokens that the model is to answer, or None if there are over `limit`."""
    try:
        text = render(tokenizer, messages, tools, raw=raw)
    except ValueError as error:
        raise ValueError(f"{error}, or pass --raw") from error
    is_bare = raw or tokenizer.chat_template is None  # A template writes its own special tokens.
    tokens = first_tokens(tokenizer, text, None if limit is None else limit + 1, is_bare)
    return None if limit is not None and len(tokens) > limit else tokens


def first_tokens(
    tokenizer: PreTrainedTokenizerBase, text: str, count: int | None, special: bool = False
) -> list[int]:
    """Return up to `count` tokens, at a cost that follows `count` and not the text's length."""
    wanted = len(text) if count is None else max(count, 0) + _LAST_WORDS
    size = wanted * _CHARACTERS_PER_TOKEN
    while True:
        tokens = list(tokenizer.encode(text[:size], add_special_tokens=special, verbose=False))
        if size >= len(text) or len(tokens) >= wanted:
            return tokens if count is None else tokens[: max(count, 0)]
        size *= 2
