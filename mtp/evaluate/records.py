"""Prompts, conversations and texts, from files and data-set rows as people save them."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from mtp.evaluate.files import field_name, is_plain_text, read_entries

# Field names, each group in order of preference.
_CONVERSATION = ("messages", "conversations", "conversation", "turns")
_PROMPT = ("prompt", "instruction", "question", "query", "input")
_ANSWER = ("completion", "output", "response", "answer")
_TEXT = ("text", "content")
_CONTENT = ("content", "value", "text")
_CATEGORY = ("category", "task")
_MAIN_FIELDS = (*_CONVERSATION, *_PROMPT, *_TEXT)
_TEXT_FIELDS = tuple(dict.fromkeys((*_TEXT, *_CONTENT, "turns", *_PROMPT, *_ANSWER)))
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "developer": "system",
}
_LINES_PER_TEXT = 1000  # A tokenizer needs many times a text's size in memory.
_JSON_START = re.compile(r'[\s\[]*(?:[\[{]\s*$|\{\s*"|\[\s*".*[\],]\s*$)')
_LIST = re.compile(r"""\s*\[\s*[\]{"']""")
_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{(?=.*["'](?:role|from)["']\s*:).*\}\s*\]\s*$""", re.DOTALL)
# A string or the end of a dict, and the gap if another item follows with no comma.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=['"{]))?""")


@dataclass(frozen=True)
class Record:
    """A conversation of `role` and `content` pairs, or else a text."""

    messages: tuple[dict[str, str], ...] = ()
    text: str | None = None
    category: str | None = None
    # The user's turns came without roles, so each awaits an answer before the next.
    are_turns: bool = field(default=False, compare=False)


def read_records(path: Path) -> Iterator[Record]:
    """Stream the records of a text, CSV, TSV, JSON or JSON lines file, which may be gzipped."""
    return (record for _, record in read_placed_records(path))


def read_placed_records(path: Path) -> Iterator[tuple[str, Record]]:
    """Stream the records, each after its place for errors, such as "a.csv, line 3"."""
    is_plain, is_empty = is_plain_text(path), True
    for line, value in read_entries(path, _MAIN_FIELDS):
        where = f"{path}, line {line}"
        if is_plain and isinstance(value, str):
            if not value.strip():
                continue
            if is_empty and _JSON_START.match(value):
                raise ValueError(f"{where}, looks like JSON; name the file .json or .jsonl")
            value = value.removesuffix("\n")
        for item, place in _unwrapped(value, where):
            is_empty = False
            if _holds_columns(item):
                raise ValueError(
                    f"{place}, holds columns, not a record; save one object for each prompt, as "
                    'pandas does with orient="records", and a user\'s turns under "turns"'
                )
            yield place, record_from(item, place)
    if is_empty:
        raise ValueError(f"{path} holds no text; give it at least one prompt")


def record_from(value: object, where: str) -> Record:
    """Read one JSON value or data-set row. `where` names it in errors, as in "a.csv, line 3"."""
    if isinstance(value, str):
        value = {"text": value}
    elif isinstance(value, list | tuple):
        value = {"messages": value}
    fields = _fields(value) if isinstance(value, Mapping) else {}
    label = _first(fields, _CATEGORY)
    category = None if label is None else _unicode(str(label).strip())
    turns = _turns(fields, where)
    if turns is not None and (messages := _conversation(turns, fields, where)):
        are_turns = isinstance(turns, list | tuple) and not any(map(_has_role, turns))
        return Record(tuple(messages), None, category, are_turns)
    if (text := _first(fields, _TEXT)) is not None:
        return Record((), _text(text, where), category)
    raise ValueError(f"{where}, has no text; fill one of these fields: {', '.join(_MAIN_FIELDS)}")


def read_texts(path: Path) -> Iterator[str]:
    """Stream all the text of a file, whatever its structure, for counting tokens."""
    values = (value for _, value in read_entries(path, _TEXT_FIELDS))
    texts = (text for value in values for text in _strings(value, is_text=True))
    count, is_empty = _LINES_PER_TEXT if is_plain_text(path) else 1, True
    while group := list(islice(texts, count)):
        is_empty = is_empty and not any(map(str.strip, group))
        yield _unicode("".join(group))
    if is_empty:
        raise ValueError(
            f"{path} holds no text; give plain text, or JSON with strings under one of these "
            f"keys: {', '.join(_TEXT_FIELDS)}"
        )


def _unwrapped(value: object, where: str) -> list[tuple[object, str]]:
    """Open a wrapper such as {"version": 1, "prompts": [...]}."""
    if isinstance(value, dict) and _first(fields := _fields(value), _MAIN_FIELDS) is None:
        if _holds_columns(value):
            return [(value, where)]
        for name in ("data", "prompts", "records", "rows", "items", "examples", "questions"):
            if isinstance(items := fields.get(name), list):
                return [(item, f"{where}, item {n} of {name}") for n, item in enumerate(items, 1)]
    return [(value, where)]


def _holds_columns(value: object) -> bool:
    """Recognise a table that was saved by columns, as pandas and `datasets` can."""
    fields = _fields(value) if isinstance(value, dict) else {}
    column = _first(fields, _MAIN_FIELDS)
    if column is None:
        return {"columns", "data"} <= fields.keys()
    if isinstance(column, dict):
        return not _has_role(column) and _fields(column).keys().isdisjoint(_CONTENT)
    # Beside a single category, a list is one record's: MT-Bench has its turns under `prompt`.
    if not isinstance(column, list) or isinstance(_first(fields, _CATEGORY), str):
        return False
    is_conversation = _first(fields, _CONVERSATION) is not None
    return any(isinstance(item, list if is_conversation else list | str) for item in column)


def _turns(fields: Mapping[str, object], where: str) -> object:
    if (turns := _first(fields, _CONVERSATION)) is not None:
        return _parsed(turns, _LIST, where)
    if _first(fields, _PROMPT) is None:
        return None
    lead, *others = (name for name in (*_PROMPT, "context", *_TEXT) if _is_filled(fields.get(name)))
    prompt = _parsed(fields[lead], _MESSAGE_LIST, where)
    parts = [prompt]
    for name in others:
        value = fields[name]
        if value in parts or _is_restated(name, value, prompt, _first(fields, _ANSWER)):
            continue
        # Beside a whole `prompt`, a text is as often its answer as its subject.
        is_unclear = lead == "prompt" and name in _TEXT
        if isinstance(prompt, str) and isinstance(value, str) and not is_unclear:
            parts.append(value)
        else:
            warnings.warn(
                f"The field `{name}` is not read; if the model should see it, put it in `{lead}`.",
                stacklevel=1,
            )
    return "\n\n".join(map(str, parts)) if isinstance(prompt, str) else prompt


def _is_restated(name: str, value: object, prompt: object, answer: object) -> bool:
    """Data sets often keep a formatted copy beside its parts, as Alpaca does under `text`."""
    if not (isinstance(value, str) and isinstance(prompt, str)):
        return False
    if name in _TEXT:
        return all(part.strip() in value for part in (prompt, answer) if isinstance(part, str))
    return name in ("instruction", "question", "query") and value in prompt


def _conversation(turns: object, fields: Mapping[str, object], where: str) -> list[dict[str, str]]:
    messages = _messages(turns, "user", where)
    if _first(fields, _CONVERSATION) is None:
        answer = _parsed(_first(fields, _ANSWER), _MESSAGE_LIST, where)
        # Question sets keep other things under these names too, such as spans or choices.
        if isinstance(answer, str) or (isinstance(answer, list) and _has_role(answer[0])):
            messages += _messages(answer, "assistant", where)
    system = _first(fields, ("system", "system_prompt"))
    if system is not None and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(system, where)})
    return messages if any(message["content"].strip() for message in messages) else []


def _parsed(cell: object, shape: re.Pattern[str], where: str) -> object:
    """In a table's cell, a list is spelled as JSON, as Python, or without commas by numpy."""
    if not (isinstance(cell, str) and shape.match(cell)):
        return cell
    text = _ITEM.sub(lambda match: match[1] + ("," if match[2] else ""), cell.strip())
    for parse in (json.loads, ast.literal_eval):
        with suppress(RecursionError, SyntaxError, TypeError, ValueError):
            return parse(text)
    raise ValueError(f"{where}, has a list of turns that can't be parsed; write it as JSON")


def _messages(value: object, role: str, where: str) -> list[dict[str, str]]:
    """`role` is for bare strings."""
    messages = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(item, Mapping):
            messages.append({"role": role, "content": _text(item, where)})
            continue
        fields = _fields(item)
        if not _has_role(item) or fields.keys().isdisjoint((*_CONTENT, "tool_calls")):
            raise ValueError(f"{where}, has an incomplete message; give it a role and content")
        name, content = field_name(_first(fields, ("role", "from"))), _first(fields, _CONTENT)
        text = "" if content is None else _text(content, where)
        messages.append({"role": _ROLES.get(name, name), "content": text})
    return messages


def _has_role(item: object) -> bool:
    return isinstance(item, Mapping) and _first(_fields(item), ("role", "from")) is not None


def _text(value: object, where: str) -> str:
    if isinstance(value, list):  # OpenAI's parts.
        parts = (part.get("text") if isinstance(part, Mapping) else part for part in value)
        return "\n".join(_text(part, where) for part in parts)
    if not isinstance(value, str):
        raise ValueError(f"{where}, has content that is not text; give a string, or remove it")
    return _unicode(value)


def _unicode(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()


def _fields(row: Mapping[object, object]) -> dict[str, object]:
    return {field_name(key): value for key, value in row.items()}


def _first(fields: Mapping[str, object], names: tuple[str, ...]) -> object:
    """Return the first of these fields that is filled."""
    return next(filter(_is_filled, map(fields.get, names)), None)


def _is_filled(value: object) -> bool:
    """pandas fills empty fields with NaN."""
    is_blank = not value.strip() if isinstance(value, str) else value in (None, [], ())
    return not is_blank and value == value


def _strings(value: object, is_text: bool) -> Iterator[str]:
    if isinstance(value, str) and is_text:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, is_text)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _strings(item, field_name(key) in _TEXT_FIELDS)
