"""Splitting an answer into content, reasoning and tool calls, as it comes."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import ResponseParser, parse_response

from mtp.grammar.schema import named_types, type_of


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments_json: str


Delta = Content | Reasoning | ToolCall

_KINDS: dict[str, type[Content | Reasoning]]
_KINDS = {"content": Content, "reasoning_content": Reasoning, "thinking": Reasoning}
_PYTHON_VALUES = {"True": "true", "False": "false", "None": "null"}
_STRING_RULES = {"const", "enum", "format", "maxLength", "minLength", "pattern"}
_STRING_RULES |= {"$ref", "allOf", "anyOf", "oneOf"}


class Markup:
    """Removes special tokens and the like from a stream of text."""

    def __init__(self, markers: Collection[str]) -> None:
        longest_first = sorted(markers, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        self._starts = {marker[:end] for marker in markers for end in range(1, len(marker))}
        self._longest = max(map(len, markers), default=0)

    def remove(self, text: str) -> str:
        return self._pattern.sub("", text)

    def settled(self, text: str) -> int:
        """Return the length of `text` without an end that may grow into a marker."""
        cuts = range(max(len(text) - self._longest, 0), len(text))
        return next((cut for cut in cuts if text[cut:] in self._starts), len(text))


class Reader:
    """Reads one answer. White space beside reasoning or a call is dropped, and all other stays.

    `functions` maps names to their parameters' schemas. Without any, a call is just text.
    """

    def __init__(
        self, template: dict[str, Any], prefix: str, functions: Mapping[str, Any], markup: Markup
    ) -> None:
        # An answer may be cut before any field.
        fields = {name: field | {"optional": True} for name, field in template["fields"].items()}
        calls = fields.pop("tool_calls", None)
        if calls and functions:
            fields["tool_calls"] = _as_written(calls)
        self._calls, self._functions, self._markup = calls, functions, markup
        self._parser = ResponseParser(template | {"fields": fields}, prefix=prefix)
        self._kind: type[Content | Reasoning] = Content
        self._held, self._follows_markup = "", False
        self._read(self._parser.initial_events)
        self._held = ""

    def feed(self, text: str) -> list[Delta]:
        """Take more of the answer, decoded with its special tokens."""
        return self._read(self._parser.feed(text))

    def finish(self) -> list[Delta]:
        return [*self._read(self._parser.finalize()[1]), *self._release(len(self._held))]

    def _read(self, events: list[dict[str, Any]]) -> list[Delta]:
        deltas: list[Delta] = []
        for event in events:
            step, field = event["type"], event["field"]
            if step == "region_chunk" and field in _KINDS:
                self._kind, self._held = (
                    _KINDS[field],
                    self._markup.remove(self._held + event["text"]),
                )
                deltas += self._release(
                    len(self._held[: self._markup.settled(self._held)].rstrip())
                )
            elif step == "region_close" and field == "tool_calls":
                deltas += self._call("".join(event["value"]))
            elif step != "region_chunk" and field not in ("content", "tool_calls"):
                deltas += self._boundary()
        return deltas

    def _release(self, length: int) -> list[Delta]:
        text, self._held = self._held[:length], self._held[length:]
        if not (text := text.lstrip() if self._follows_markup else text):
            return []
        self._follows_markup = False
        return [self._kind(text)]

    def _boundary(self) -> list[Delta]:
        deltas = self._release(len(self._held.rstrip()))
        self._held, self._follows_markup = "", True
        return deltas

    def _call(self, text: str) -> list[Delta]:
        try:
            calls = list(self._parse(text))
        except (KeyError, RecursionError, TypeError, ValueError):
            calls = []
        if calls:
            return [*self._boundary(), *calls]
        self._kind, self._held = Content, self._markup.remove(self._held + text)
        return self._release(len(self._held.rstrip()))

    def _parse(self, text: str) -> Iterator[ToolCall]:
        field = self._calls | {"repeats": True}
        is_tagged = field.get("content") == "xml-inline"
        if is_tagged and not text.endswith(tuple(_literals(field, "close")) or ""):
            return  # It was cut, and its tags would parse all the same.
        template = {"start_anchor_pattern": r"\A", "fields": {"tool_calls": field}}
        # Given tools, the parser mends a quoted number. `_typed` also follows references.
        tools: Any = [{"name": n, "parameters": schema} for n, schema in self._functions.items()]
        parsed = parse_response(text, template, prefix="", tools=None if is_tagged else tools)
        for found in parsed["tool_calls"]:
            for call in found if isinstance(found, list) else [found]:
                name, arguments = call["function"]["name"], call["function"]["arguments"]
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if not (isinstance(name, str) and isinstance(arguments, dict)):
                    raise TypeError("a call is a name and an object")
                if is_tagged:
                    schema = self._functions.get(name)
                    arguments = {key: _typed(v, key, schema) for key, v in arguments.items()}
                written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                yield ToolCall(name, written.encode(errors="backslashreplace").decode())


def is_free_text(schema: object) -> bool:
    """Between tags, such an argument is written as it is. Any other may be JSON."""
    if not isinstance(schema, dict):
        return False
    return schema.get("type") == "string" and not schema.keys() & _STRING_RULES


def _typed(text: object, key: str, parameters: Any) -> object:
    """Tags hold text, and only the schema can tell the number 3 from the string "3"."""
    properties = parameters.get("properties") if isinstance(parameters, dict) else None
    if not (isinstance(text, str) and isinstance(properties, dict) and key in properties):
        return text
    try:
        value = json.loads(_PYTHON_VALUES.get(text.strip(), text))
    except ValueError:
        return text
    types = named_types(properties[key], parameters)
    types |= {"integer"} if "number" in types else set()
    is_string = "string" in types and type_of(value) not in types
    return text if is_string or is_free_text(properties[key]) else value


def _as_written(calls: dict[str, Any]) -> dict[str, Any]:
    """Return a field that gives a call's own text, since the parser can't go on after a bad one.

    Where no fixed text closes a call, the field takes the rest of the answer.
    """
    opening = calls.get("open_pattern") or "|".join(map(re.escape, _literals(calls, "open")))
    closing = "|".join(map(re.escape, _literals(calls, "close")))
    return {
        "open_pattern": f"(?P<opening>{opening})",
        "content_args": {"strip": False},
        "transform": ["{opening}", "{content}"],
    } | ({"close_pattern": f"(?<={closing})"} if closing else {})


def _literals(field: dict[str, Any], key: str) -> list[str]:
    literals = field.get(key, [])
    return [literals] if isinstance(literals, str) else list(literals)
