"""Turning tokens into text as they come."""

from typing import Any

from tokenizers.decoders import DecodeStream
from transformers import PreTrainedTokenizerBase

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"


class Detokenizer:
    """The pieces join to the decoded text, and none ends inside a character.

    Byte fallback decodes a whole run of bytes as U+FFFD if one is stray. There, the characters
    that have already been returned stay.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, skip_special_tokens: bool = True
    ) -> None:
        self._tokenizer, self._skips = tokenizer, skip_special_tokens
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        self._stream = DecodeStream(skip_special_tokens=skip_special_tokens)
        # The tokens of the last piece, on which the next one's spacing depends, and those since.
        self._last: list[int] = []
        self._held: list[int] = []

    def add(self, token: int) -> str:
        """Return the text that `token` completes, which may be none."""
        self._held.append(token)
        if self._backend is None:  # A tokenizer written in Python has no stream decoder.
            piece = "" if (text := self._held_text()).endswith(_UNFINISHED) else text
        else:
            piece = self._step(token)
        if piece:
            self._last, self._held = self._held, []
        return piece

    def finish(self) -> str:
        """Return what was held back in the hope of a whole character."""
        piece, self._held = self._held_text(), []
        return piece

    def _step(self, token: int) -> str:
        try:
            return self._stream.step(self._backend, token) or ""
        except Exception as error:  # tokenizers has no narrower class.
            if "Invalid prefix" not in str(error):
                raise
        self._stream = DecodeStream(list(self._held), skip_special_tokens=self._skips)
        return self._decode(self._held)  # A stray byte has spoiled text that is already out.

    def _held_text(self) -> str:
        last, text = self._decode(self._last), self._decode(self._last + self._held)
        return text[len(last) :] if text.startswith(last) else self._decode(self._held)

    def _decode(self, tokens: list[int]) -> str:
        return decode(self._tokenizer, tokens, self._skips)


def decode(
    tokenizer: PreTrainedTokenizerBase, tokens: list[int], skip_special_tokens: bool = True
) -> str:
    return str(
        tokenizer.decode(
            tokens, skip_special_tokens=skip_special_tokens, clean_up_tokenization_spaces=False
        )
    )
