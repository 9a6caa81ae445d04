"""Streaming the entries of a text, CSV or JSON file, each with the number of its first line."""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

_JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
_TABLE_SUFFIXES = {".csv", ".tsv"}
_PIECE = 1 << 16  # Characters read at once: json.dump writes a whole data set on one line.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_GAP = re.compile(r"[\s\ufeff,]*")  # Joined files leave byte order marks inside.
_TITLE_LINES = 20
_QUOTING = "put a cell that holds the delimiter or a quote in quotes, and double those inside it"


def is_plain_text(path: Path) -> bool:
    return _suffixes(path).isdisjoint(_JSON_SUFFIXES | _TABLE_SUFFIXES)


def read_entries(path: Path, columns: Collection[str]) -> Iterator[tuple[int, object]]:
    """Yield JSON values, table rows as dicts, or lines with their ends.

    A table's header is its first line that names one of `columns`.
    """
    if is_plain_text(path):
        return enumerate(_lines(path), start=1)
    if _suffixes(path) & _JSON_SUFFIXES:
        return _JsonStream(path).values()
    return _rows(path, columns)


def field_name(key: object) -> str:
    return str(key).strip().lower()


def _suffixes(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes[-2:]}


def _pieces(path: Path, limit: int) -> Iterator[str]:
    """Yield the lines of a Unicode file, gzipped or not, cut into pieces of `limit` characters."""
    remedy = "save it as plain text, CSV or JSON lines, in UTF-8"
    line = 1
    try:
        with path.open("rb") as file:
            data = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            encoding = json.detect_encoding(data.peek(4)[:4])
            with io.TextIOWrapper(data, encoding, errors="surrogateescape") as text:
                while piece := text.readline(limit):
                    if "\0" in piece:
                        raise ValueError(f"{path} is a binary file; {remedy}")
                    if _NOT_TEXT.search(piece):
                        raise ValueError(f"{path}, line {line}, is not Unicode text; {remedy}")
                    line += piece.endswith("\n")
                    yield piece
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not Unicode text; {remedy}") from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file ({error}); copy it again") from error


def _lines(path: Path) -> Iterator[str]:
    return (line.removeprefix("\ufeff") for line in _pieces(path, -1))


class _JsonStream:
    """Reads values that follow one another, and the items of an outermost array one by one."""

    def __init__(self, path: Path) -> None:
        self._path, self._pieces = path, _pieces(path, _PIECE)
        self._decoder = json.JSONDecoder(strict=False)
        self._text, self._position, self._line = "", 0, 1

    def values(self) -> Iterator[tuple[int, object]]:
        while character := self._peek():
            if character == "[":
                yield from self._array()
            else:
                yield self._value()

    def _array(self) -> Iterator[tuple[int, object]]:
        line, items = self._line, self._items()
        for start, first in islice(items, 1):
            if isinstance(first, dict) and {"role", "from"} & set(map(field_name, first)):
                yield line, [first, *(item for _, item in items)]  # One conversation.
            else:
                yield from chain([(start, first)], items)

    def _items(self) -> Iterator[tuple[int, object]]:
        line = self._line
        self._position += 1
        while (character := self._peek()) != "]":
            if not character:
                raise self._invalid(line, "the array never ends")
            yield self._value()
        self._position += 1

    def _value(self) -> tuple[int, object]:
        line = self._line
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except RecursionError as error:
                raise self._invalid(line, "it is nested too deeply") from error
            except json.JSONDecodeError as error:
                # A cut in the middle of a literal or an escape is reported at its start.
                is_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                at = line + self._text.count("\n", self._position, error.pos)
                if not (is_cut and self._read_more()):
                    place = "" if at == line else f", found on line {at}"
                    raise self._invalid(line, error.msg.removesuffix(" at") + place) from error
            else:
                self._advance(end)
                return line, value

    def _peek(self) -> str:
        """Skip to the next value or bracket, and return its first character, if any."""
        while True:
            if gap := _GAP.match(self._text, self._position):
                self._advance(gap.end())
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """At least double what is unread, so that a long value is parsed only a few times."""
        parts = [self._text[self._position :]]
        wanted = len(parts[0])
        for piece in self._pieces:
            parts.append(piece)
            if (wanted := wanted - len(piece)) < 0:
                break
        self._text, self._position = "".join(parts), 0
        return len(parts) > 1

    def _invalid(self, line: int, cause: str) -> ValueError:
        return ValueError(f"{self._path}, line {line}, is not valid JSON ({cause}); fix it")


def _rows(path: Path, columns: Collection[str]) -> Iterator[tuple[int, object]]:
    lines = _lines(path)
    line, header, delimiter = _header(path, lines, columns)
    is_tsv = delimiter == "\t" or (len(header) == 1 and ".tsv" in _suffixes(path))
    unread: list[str] = []
    while True:
        where = f"{path}, line {line + 1}"
        cells, taken = _next_row(lines, unread, delimiter, is_tsv, where)
        if not taken:
            return
        ends = {text.count("\t") + 1 for text in (taken[0], taken[-1])}
        if delimiter == "\t" and len(taken) > 1 and ends == {len(header)}:
            raise ValueError(
                f"{where}, opens a quote that would join {len(taken)} lines that look like rows; "
                f"{_QUOTING}, or use JSON lines"
            )
        if any(map(str.strip, cells[len(header) :])):
            raise ValueError(
                f"{where}, has {len(cells)} cells under a header of {len(header)}; {_QUOTING}"
            )
        if any(map(str.strip, cells)) and list(map(field_name, cells)) != header:
            yield line + 1, dict(zip(header, cells, strict=False))
        line += len(taken)


def _next_row(
    lines: Iterator[str], unread: list[str], delimiter: str, is_tsv: bool, where: str
) -> tuple[list[str], list[str]]:
    """Return a row's cells and its lines. `unread` is a stack of lines that come before `lines`."""
    taken = []

    def take() -> Iterator[str]:
        while text := unread.pop() if unread else next(lines, ""):
            taken.append(text)
            yield text

    reader = csv.reader(take(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        return next(reader, []), taken
    except csv.Error as error:
        if "field limit" in str(error):
            raise ValueError(
                f"{where}, has a cell of over {csv.field_size_limit():,} characters"
                f"{', or a quote that never closes' if len(taken) > 1 else ''}; use JSON lines"
            ) from error
        if not is_tsv:
            raise ValueError(
                f"{where}, is not valid CSV ({error}); {_QUOTING}, or use JSON lines"
            ) from error
    # Spreadsheets quote TSV cells as in CSV. To other writers, a quote is just a character.
    unread += reversed(taken[1:])
    return taken[0].removesuffix("\n").split(delimiter), taken[:1]


def _header(
    path: Path, lines: Iterable[str], columns: Collection[str]
) -> tuple[int, list[str], str]:
    """Return the header's line, its names and its delimiter."""
    for number, line in enumerate(islice(lines, _TITLE_LINES), start=1):
        # A lone column has no delimiter, so the unit separator stands in for one.
        for delimiter in "\x1f,;\t|":
            cells = next(csv.reader([line[:_PIECE]], delimiter=delimiter, skipinitialspace=True))
            if any(field_name(cell) in columns for cell in cells):
                return number, list(map(field_name, cells)), delimiter
    raise ValueError(
        f"{path} has no header that names a column of text; call one of them: {', '.join(columns)}"
    )
