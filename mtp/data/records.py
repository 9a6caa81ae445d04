"""Finding the prompt, conversation or text in one JSON value or table row."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from mtp.data.fields import (
    ANSWER,
    CATEGORY,
    CONTENT,
    CONVERSATION,
    MAIN_FIELDS,
    PROMPT,
    SYSTEM,
    TEXT,
    field_name,
    fields_of,
    first_filled,
    has_role,
    is_filled,
    whole_characters,
)

Message = dict[str, Any]

_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "developer": "system",
}
# Beside a message's role and content, chat templates read these.
_MESSAGE_FIELDS = (
    "tool_calls",
    "tool_call_id",
    "name",
    "reasoning_content",
    "reasoning",
    "thinking",
)
_LIST = re.compile(r"""\s*\[\s*[\]{"']""")
_MESSAGE_LIST = re.compile(r"""\s*\[\s*\{(?=.*["'](?:role|from)["']\s*:).*\}\s*\]\s*$""", re.DOTALL)
# A string or the end of a dict, and the gap if another item follows with no comma.
_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\})(\s+(?=['"{]))?""")


class BlankRecordError(ValueError):
    """It has a place for its text, and nothing there."""


@dataclass(frozen=True)
class Record:
    """A conversation in the form that chat templates take, or else a text."""

    messages: tuple[Message, ...] = ()
    text: str | None = None
    category: str | None = None
    # The user's turns came without roles, so each awaits an answer before the next.
    are_turns: bool = field(default=False, compare=False)
    tools: tuple[Message, ...] = ()  # as JSON schemas


def record_from(value: object, where: str) -> Record:
    """Read one JSON value or data-set row. `where` names it in errors, as in "a.csv, line 3"."""
    try:
        return _record(value, where)
    except RecursionError as error:
        raise ValueError(f"{where}, is nested too deeply; flatten it") from error


def _record(value: object, where: str) -> Record:
    if isinstance(value, str):
        value = {"text": value}
    elif isinstance(value, list | tuple):
        value = {"messages": value}
    fields = fields_of(value) if isinstance(value, Mapping) else {}
    label = first_filled(fields, CATEGORY)
    category = None if label is None else whole_characters(str(label).strip())
    turns = _turns(fields, where)
    if turns is not None and (messages := _conversation(turns, fields, where)):
        are_turns = isinstance(turns, list | tuple) and not any(map(has_role, turns))
        return Record(tuple(messages), None, category, are_turns, _tools(fields, where))
    if (text := first_filled(fields, TEXT)) is not None:
        return Record((), _text(text, where), category)
    is_blank = value is None or not fields.keys().isdisjoint(MAIN_FIELDS)
    error = BlankRecordError if is_blank else ValueError
    raise error(f"{where}, has no text; fill one of these fields: {', '.join(MAIN_FIELDS)}")


def _turns(fields: Mapping[str, object], where: str) -> object:
    if (turns := first_filled(fields, CONVERSATION)) is not None:
        return _parsed(turns, _LIST, where)
    if first_filled(fields, PROMPT) is None:
        return None
    lead, *others = (name for name in (*PROMPT, "context", *TEXT) if is_filled(fields.get(name)))
    prompt = _parsed(fields[lead], _MESSAGE_LIST, where)
    parts = [prompt]
    for name in others:
        value = fields[name]
        if value in parts or _is_restated(name, value, prompt, first_filled(fields, ANSWER)):
            continue
        # Beside a whole `prompt`, a text is as often its answer as its subject.
        is_unclear = lead == "prompt" and name in TEXT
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
    if name in TEXT:
        return all(part.strip() in value for part in (prompt, answer) if isinstance(part, str))
    return name in ("instruction", "question", "query") and value in prompt


def _conversation(turns: object, fields: Mapping[str, object], where: str) -> list[Message]:
    messages = _messages(turns, "user", where)
    if first_filled(fields, CONVERSATION) is None:
        answer = _parsed(first_filled(fields, ANSWER), _MESSAGE_LIST, where)
        # Question sets keep other things under these names too, such as spans or choices.
        if isinstance(answer, str) or (isinstance(answer, list) and has_role(answer[0])):
            messages += _messages(answer, "assistant", where)
    system = first_filled(fields, SYSTEM)
    if system is not None and messages and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _text(system, where)})
    return messages if any(m["content"].strip() or "tool_calls" in m for m in messages) else []


def _parsed(cell: object, shape: re.Pattern[str], where: str) -> object:
    """In a table's cell, a list is spelled as JSON, as Python, or without commas by numpy."""
    if not (isinstance(cell, str) and shape.match(cell)):
        return cell
    text = _ITEM.sub(lambda match: match[1] + ("," if match[2] else ""), cell.strip())
    for parse in (json.loads, ast.literal_eval):
        # Python's parser reports too deep a nesting as a lack of memory.
        with suppress(MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
            return parse(text)
    raise ValueError(f"{where}, has a list that can't be parsed; write it as JSON")


def _messages(value: object, role: str, where: str) -> list[Message]:
    """`role` is for bare strings."""
    messages = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if not isinstance(item, Mapping):
            messages.append({"role": role, "content": _text(item, where)})
            continue
        fields = fields_of(item)
        if not has_role(item) or fields.keys().isdisjoint((*CONTENT, "tool_calls")):
            raise ValueError(f"{where}, has an incomplete message; give it a role and content")
        name = field_name(first_filled(fields, ("role", "from")))
        name, content = _ROLES.get(name, name), first_filled(fields, CONTENT)
        if name == "tool" and not isinstance(content, str | None) and not _are_parts(content):
            content = json.dumps(_plain(content, where), ensure_ascii=False)  # A tool's result.
        message: Message = {
            "role": name,
            "content": "" if content is None else _text(content, where),
        }
        for key in _MESSAGE_FIELDS:
            if is_filled(fields.get(key)):
                message[key] = _plain(fields[key], where)
        if "tool_calls" in message:
            calls = _objects(message["tool_calls"], "tool_calls", where)
            message["tool_calls"] = [_call(call) for call in calls]
        messages.append(message)
    return messages


def _tools(fields: Mapping[str, object], where: str) -> tuple[Message, ...]:
    if not is_filled(tools := fields.get("tools")):
        return ()
    try:
        return tuple(_objects(tools, "tools", where))
    except ValueError:  # Data sets also keep names or remarks under this name.
        warnings.warn(
            "The field `tools` is not read; give a list of JSON schemas.",
            stacklevel=1,
        )
        return ()


def _objects(value: object, name: str, where: str) -> list[Message]:
    items = _plain(_parsed(value, _LIST, where), where)
    if not (isinstance(items, list) and all(isinstance(item, dict) for item in items)):
        raise ValueError(f"{where}, has `{name}` that are no list of objects; use OpenAI's form")
    return items


def _call(call: Message) -> Message:
    """OpenAI's logs spell the arguments as JSON, and chat templates take them as an object."""
    function = call.get("function")
    named = function if isinstance(function, dict) else call
    if isinstance(named.get("arguments"), str):
        with suppress(RecursionError, ValueError):
            named["arguments"] = _plain(json.loads(named["arguments"]), "")
    return call


def _plain(value: object, where: str) -> Any:
    """Return a copy that a template can print, and a tokenizer can read."""
    try:
        return json.loads(whole_characters(json.dumps(value, ensure_ascii=False, default=str)))
    except (RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{where}, has a value that is no JSON ({error}); fix it") from error


def _are_parts(value: object) -> bool:
    return isinstance(value, list) and all(
        isinstance(part, str) or (isinstance(part, Mapping) and "text" in part) for part in value
    )


def _text(value: object, where: str) -> str:
    texts, stack = [], [value]
    while stack:
        if isinstance(value := stack.pop(), list):  # OpenAI's parts.
            stack += [p.get("text") if isinstance(p, Mapping) else p for p in reversed(value)]
        elif isinstance(value, str):
            texts.append(whole_characters(value))
        else:
            raise ValueError(f"{where}, has content that is not text; give a string, or remove it")
    return "\n".join(texts)
