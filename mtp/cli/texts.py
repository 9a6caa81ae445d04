"""Reading a sample of text from a plain file, from JSON lines or from JSON."""

import gzip
import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
# Where the usual data sets and chat logs keep text, at any depth.
_TEXT_KEYS = (
    "text",
    "content",
    "value",
    "turns",
    "prompt",
    "completion",
    "instruction",
    "input",
    "output",
    "question",
    "answer",
    "response",
)
_LINES_PER_TEXT = 1000  # A tokenizer needs many times a text's size in memory.
_BETWEEN_RECORDS = re.compile(r"[\s\ufeff]*")  # Joined files leave byte order marks inside.


def read_texts(path: Path) -> list[str]:
    contents = _decode(path)
    if _JSON_SUFFIXES.isdisjoint(suffix.lower() for suffix in path.suffixes[-2:]):
        lines = contents.splitlines(keepends=True)
        starts = range(0, len(lines), _LINES_PER_TEXT)
        texts = ["".join(lines[start : start + _LINES_PER_TEXT]) for start in starts]
    else:
        texts = [text for record in _records(path, contents) for text in _strings(record, True)]
    if not any(text.strip() for text in texts):
        raise ValueError(
            f"{path} holds no text; give plain text, or JSON with strings under one of these "
            f"keys: {', '.join(_TEXT_KEYS)}"
        )
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return [text.encode(errors="replace").decode() for text in texts]


def _decode(path: Path) -> str:
    data = path.read_bytes()
    try:
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (EOFError, OSError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error}); copy it again") from error
    remedy = "save it as plain text or JSON lines, in UTF-8"
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line}, is not Unicode text; {remedy}") from error
    if "\0" in text:
        raise ValueError(f"{path} is a binary file; {remedy}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _records(path: Path, contents: str) -> Iterator[Any]:
    decoder, position = json.JSONDecoder(strict=False), 0
    while (gap := _BETWEEN_RECORDS.match(contents, position)) and gap.end() < len(contents):
        try:
            record, position = decoder.raw_decode(contents, gap.end())
        except json.JSONDecodeError as error:
            raise ValueError(
                f"{path}, line {error.lineno}, is not valid JSON ({error.msg}); fix it, or name "
                "the file .txt to read it as plain text"
            ) from error
        yield record


def _strings(value: Any, is_text: bool) -> Iterator[str]:
    if isinstance(value, str) and is_text:
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, is_text)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _strings(item, key.strip().lower() in _TEXT_KEYS)
