"""A file's characters, whatever compression and form of Unicode it was saved in."""

import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from mtp.limits import MAX_TEXT_CHARACTERS

_PIECE = 1 << 15  # Characters read at once: json.dump writes a whole data set on one line.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_REMEDY = "save it as plain text, CSV or JSON lines, in UTF-8"


def read_pieces(path: Path) -> Iterator[str]:
    """Yield a file's lines with their ends, and a long one in several pieces."""
    from xopen import xopen  # Here, so that the GPU benchmarks run on a machine without it.

    line = 1
    with path.open("rb") as named, os.fdopen(os.dup(named.fileno()), "rb") as file:
        try:
            # A file without a name is known by its content: browsers unpack a .gz as they save it.
            data = io.BufferedReader(xopen(file, "rb", threads=0))  # type: ignore[type-var]
            encoding = json.detect_encoding(data.peek(4)[:4])
            text = io.TextIOWrapper(data, encoding, errors="surrogateescape")
            while (piece := text.readline(_PIECE)) and not _NOT_TEXT.search(piece):
                line += piece.endswith("\n")
                yield piece.removeprefix("\ufeff")  # Joined files leave byte order marks inside.
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} is not Unicode text; {_REMEDY}") from error
        except Exception as error:  # Each kind of compression has errors of its own.
            raise ValueError(f"{path} is damaged or cut short ({error}); copy it again") from error
    if "\0" in piece:
        raise ValueError(f"{path} is a binary file; {_REMEDY}")
    if piece:
        raise ValueError(f"{path}, line {line}, is not Unicode text; {_REMEDY}")


def read_lines(path: Path) -> Iterator[str]:
    """Yield whole lines, with their ends."""
    number, size, parts = 1, 0, []
    for piece in read_pieces(path):
        parts.append(piece)
        if (size := size + len(piece)) > MAX_TEXT_CHARACTERS:
            raise too_long(path, number)
        if piece.endswith("\n"):
            yield "".join(parts)
            number, size, parts = number + 1, 0, []
    if size:
        yield "".join(parts)


def too_long(path: Path, line: int) -> ValueError:
    return ValueError(
        f"{path}, line {line}, starts a record of over {MAX_TEXT_CHARACTERS:,} characters, which "
        "is the limit; shorten it, or save its items as JSON lines"
    )


def cut(text: str) -> Iterator[str]:
    """Yield a text in pieces that end between words: a tokenizer needs 200 times its input."""
    start = 0
    while len(text) - start > _PIECE:
        space = text.rfind(" ", start + _PIECE // 2, start + _PIECE)
        end = space if space > 0 else start + _PIECE
        yield text[start:end]
        start = end
    yield text[start:]


def read_passages(path: Path) -> Iterator[str]:
    """Yield a file's running text, in passages of whole lines where those are short."""
    size, parts = 0, []
    for piece in read_pieces(path):
        parts.append(piece)
        if (size := size + len(piece)) >= _PIECE:
            yield "".join(parts)
            size, parts = 0, []
    if size:
        yield "".join(parts)
