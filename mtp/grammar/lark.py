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
        return " ".join(self._special(p) or _quoted(p) for p in _MARKER.split(text) if p)

    def until(self, text: str) -> str:
        """Any text, and then `text`, whose first marker ends the free part."""
        lead, marker, rest = [*_MARKER.split(text, maxsplit=1), "", ""][:3]
        if token := self._special(marker):  # No text matches a special token.
            free = self.terminal(f"{TEXT}? {_quoted(lead)}") if lead else f"{TEXT}?"
            return f"{free} {token} {self.literal(rest)}"
        free = self.rule(f"{TEXT}? {_quoted(lead + marker)}", is_lazy=True)
        return f"{free} {self.literal(rest)}"

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def _special(self, text: str) -> str | None:
        token = self._tokenizer.backend_tokenizer.token_to_id(text)
        is_special = token is not None and self._vocabulary.is_special_token(token)
        return f"<[{token}]>" if is_special else None


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
