"""Writing grammars in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Iterable

from transformers import PreTrainedTokenizerBase

from mtp.grammar.schema import Schema, check_size
from mtp.grammar.vocabulary import vocabulary_of

TEXT = "/(?s:.+)/"
# One spelling, that of `json.dumps`: a model can't wander in white space, and more is forced.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MARKER = re.compile(r"(<[^<>]+>|\[/?[A-Z_]+\])")  # What may be a special token.


def json_value(schema: Schema) -> str:
    """Return the expression for the values of a checked schema."""
    schema = schema if isinstance(schema, dict) else {"allOf": [schema]}
    return f"%json {json.dumps(schema | {'x-guidance': _SPACING})}"


def pattern(regex: str) -> str:
    from llguidance import regex_to_lark

    check_size(regex, "regex")
    if (len(regex) - len(regex.rstrip("\\"))) % 2:  # llguidance would drop it.
        raise ValueError("the regex ends in a lone backslash; double it or remove it")
    return f"/{regex_to_lark(regex, 'dws')}/"


class Rules:
    """Collects a grammar whose fixed texts may hold special tokens. Methods return expressions."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, end_tokens: Iterable[int]) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary_of(tokenizer, end_tokens)
        self._rules: list[str] = []

    def rule(self, expression: str, is_lazy: bool = False) -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{'[lazy]' * is_lazy}: {expression}")
        return name

    def terminal(self, expression: str) -> str:
        name = f"TERMINAL_{len(self._rules)}"
        self._rules.append(f"{name}: {expression}")
        return name

    def literal(self, text: str) -> str:
        return " ".join(self._pieces(text))

    def until(self, text: str) -> str:
        """Any text, and then `text`."""
        first, *rest = self._pieces(text)
        if first.startswith('"'):
            return " ".join([self.rule(f"{TEXT}? {first}", is_lazy=True), *rest])
        return " ".join([f"{TEXT}?", first, *rest])  # No text matches a special token.

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def _pieces(self, text: str) -> list[str]:
        pieces = []
        for piece in filter(None, _MARKER.split(text)):
            token = self._tokenizer.backend_tokenizer.token_to_id(piece)
            is_special = token is not None and self._vocabulary.is_special_token(token)
            pieces.append(f"<[{token}]>" if is_special else json.dumps(piece, ensure_ascii=False))
        return pieces
