"""The records or the text of a file, as people save it."""

import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path

from mtp.data.fields import (
    CATEGORY,
    CONTENT,
    CONVERSATION,
    MAIN_FIELDS,
    TEXT_FIELDS,
    field_name,
    fields_of,
    first_filled,
    has_role,
    whole_characters,
)
from mtp.data.json_values import JsonStream
from mtp.data.records import Record, record_from
from mtp.data.tables import NO_DELIMITER, TITLE_LINES, Header, find_header, read_rows
from mtp.data.text import cut, read_lines, read_passages, read_pieces
from mtp.data.yaml_values import read_yaml

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv"}
_YAML_SUFFIXES = {".yaml", ".yml"}
_JSON_START = re.compile(r"""[\s\[]*(?:[\[{]\s*$|\{\s*"|\[\s*".*[\],]\s*$)""")
# A list of mappings, or a list under a key. A bare list of strings can't be told from bullets.
_YAML_START = re.compile(
    rf"(?:#.*\n|---\s*\n|\s*\n)*(?:- +(?:{'|'.join((*MAIN_FIELDS, *CATEGORY, 'id', 'role'))}):\s"
    r"|(?:prompts|questions|data): *\n *- )"
)
_COLUMN_NAME = re.compile(r"(?:[\w#/().-]+(?::? [\w#/().-]+){0,2})?")
_START = 1 << 16  # of a line: enough to tell its format

Entries = Iterator[tuple[int, object]]


def read_records(path: Path) -> Iterator[tuple[str, Record]]:
    """Stream the records of a file, each after its place for errors, such as "a.csv, line 3"."""
    return ((place, record_from(value, place)) for place, value in read_values(path))


def read_values(path: Path, running_text: bool = False) -> Iterator[tuple[str, object]]:
    """The same, unread, from a text, CSV, TSV, JSON or YAML file, which may be compressed.

    A plain file has a record on each line, or as `running_text`, in each long passage.
    """
    is_empty = True
    for line, value in _entries(path, MAIN_FIELDS, running_text):
        for item, place in _unwrapped(value, f"{path}, line {line}"):
            is_empty = False
            if _holds_columns(item):
                raise ValueError(
                    f"{place}, holds columns, not a record; save one object for each prompt, as "
                    'pandas does with orient="records", and a user\'s turns under "turns"'
                )
            yield place, item
    if is_empty:
        raise ValueError(f"{path} holds no text; give it at least one prompt")


def read_texts(path: Path) -> Iterator[str]:
    """Stream all the text of a file, whatever its structure, in pieces that suit a tokenizer."""
    is_empty = True
    if _suffixes(path) & (_JSON_SUFFIXES | _TABLE_SUFFIXES | _YAML_SUFFIXES):
        values: Iterator[object] = (value for _, value in _entries(path, TEXT_FIELDS))
    else:
        values = read_passages(path)
    for value in values:
        for text in _strings(value):
            is_empty = is_empty and not text.strip()
            yield from map(whole_characters, cut(text))
    if is_empty:
        raise ValueError(
            f"{path} holds no text; give plain text, or JSON with strings under one of these "
            f"keys: {', '.join(TEXT_FIELDS)}"
        )


def _suffixes(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes[-2:]}


def _entries(path: Path, columns: Collection[str], running_text: bool = False) -> Entries:
    """Yield values, table rows as dicts, or texts, each after the number of its first line."""
    suffixes = _suffixes(path)
    if suffixes & _JSON_SUFFIXES:
        yield from JsonStream(path).values()
        return
    if suffixes & _YAML_SUFFIXES:
        yield from read_yaml(path)
        return
    is_table = bool(suffixes & _TABLE_SUFFIXES)
    is_long = running_text and not is_table  # Its lines may have any length.
    lines = read_pieces(path) if is_long else read_lines(path)
    first = list(islice(lines, TITLE_LINES))
    header = find_header(first, columns) if is_table else _header_in_text(path, first, running_text)
    if header is not None:
        lines = read_lines(path) if is_long else chain(first, lines)
        yield from read_rows(path, lines, header, ".csv" not in suffixes)
    elif is_table:
        raise ValueError(
            f"{path} has no header that names a column of text; call one of them: "
            + ", ".join(columns)
        )
    elif is_long:
        yield from ((1, text) for text in read_passages(path) if text.strip())
    else:
        numbered = enumerate(chain(first, lines), start=1)
        yield from ((number, line.removesuffix("\n")) for number, line in numbered if line.strip())


def _header_in_text(path: Path, first: list[str], running_text: bool) -> Header | None:
    """Excel names its tab-separated files .txt. Other formats are refused under such a name."""
    filled = [(number, line) for number, line in enumerate(first, start=1) if line.strip()]
    if not filled:
        return None
    number, line = filled[0]
    if _JSON_START.match(line):
        raise ValueError(f"{path}, line {number}, looks like JSON; name the file .json or .jsonl")
    if _YAML_START.match("".join(line[:_START] for line in first)):
        raise ValueError(f"{path}, line {number}, looks like YAML; name the file .yaml")
    header = find_header(first, MAIN_FIELDS, "\t")
    if header is not None and len(header.names) == 1:
        # Running text may have a heading such as "Content".
        is_header = header.line == number and (header.names == ["prompt"] or not running_text)
        return header._replace(delimiter=NO_DELIMITER) if is_header and filled[1:] else None
    header = header or find_header(first, MAIN_FIELDS, ",;|")
    if header is None or not all(map(_COLUMN_NAME.fullmatch, header.names)):
        return None
    # A sentence may list such words too, but then no rows follow it.
    rows = [line for line in first[header.line :] if line.strip()]
    is_borne_out = rows and (header.delimiter in rows[0] or rows[0].startswith('"'))
    if not is_borne_out or len(header.names) == 1:
        return None
    if header.delimiter != "\t":
        raise ValueError(
            f"{path}, line {header.line}, looks like a table's header; name the file .csv"
        )
    return header


def _unwrapped(value: object, where: str) -> list[tuple[object, str]]:
    """Open a wrapper such as {"version": 1, "prompts": [...]}."""
    if isinstance(value, dict) and first_filled(fields := fields_of(value), MAIN_FIELDS) is None:
        if _holds_columns(value):
            return [(value, where)]
        for name in ("data", "prompts", "records", "rows", "items", "examples", "questions"):
            if isinstance(items := fields.get(name), list):
                return [(item, f"{where}, item {n} of {name}") for n, item in enumerate(items, 1)]
    return [(value, where)]


def _holds_columns(value: object) -> bool:
    """Recognise a table that was saved by columns, as pandas and `datasets` can."""
    fields = fields_of(value) if isinstance(value, dict) else {}
    column = first_filled(fields, MAIN_FIELDS)
    if column is None:
        return {"columns", "data"} <= fields.keys()
    if isinstance(column, dict):
        return not has_role(column) and fields_of(column).keys().isdisjoint(CONTENT)
    # Beside a single category, a list is one record's: MT-Bench has its turns under `prompt`.
    if not isinstance(column, list) or isinstance(first_filled(fields, CATEGORY), str):
        return False
    is_conversation = first_filled(fields, CONVERSATION) is not None
    return any(isinstance(item, list if is_conversation else list | str) for item in column)


def _strings(value: object) -> Iterator[str]:
    """Walk a value of any depth, and yield the strings that stand under a name for text."""
    stack = [(value, True)]
    while stack:
        value, is_text = stack.pop()
        if isinstance(value, str) and is_text:
            yield value
        elif isinstance(value, list):
            stack += [(item, is_text) for item in reversed(value)]
        elif isinstance(value, dict):
            stack += [(value[key], field_name(key) in TEXT_FIELDS) for key in reversed(value)]
