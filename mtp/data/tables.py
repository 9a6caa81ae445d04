"""Finding the header of a CSV or TSV table, and reading the rows below it."""

import csv
import warnings
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from mtp.data.fields import READ_FIELDS, field_name

TITLE_LINES = 20
NO_DELIMITER = "\x1f"  # A lone column has none, so the unit separator stands in for one.
_DELIMITERS = NO_DELIMITER + ",;\t|"
_LONGEST_HEADER = 1 << 16
_QUOTING = "put a cell that holds the delimiter or a quote in quotes, and double those inside it"


class Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str


def find_header(
    first_lines: Sequence[str], columns: Collection[str], delimiters: str = _DELIMITERS
) -> Header | None:
    """Return the first line that names one of `columns`, unless it is a title above another."""
    found = []
    for number, line in enumerate(first_lines, start=1):
        for delimiter in delimiters:
            names = list(map(field_name, _cells(line, delimiter)))
            if any(name in columns for name in names):
                found.append(Header(number, names, delimiter))
                break
    if not found:
        return None
    # A title such as "Question" is a line of one cell, which a spreadsheet pads with empty ones.
    if _filled(found[0].names) == 1:
        for later in found[1:]:
            between = first_lines[found[0].line : later.line - 1]
            if any(_filled(_cells(line, later.delimiter)) > 1 for line in between):
                break
            # Under a lone column, "Explain, question" is a prompt: the rows must bear a header out.
            below = [line for line in first_lines[later.line :] if line.strip()]
            if len(later.names) == 1:
                if below and later.names != found[0].names and not any(map(str.strip, between)):
                    warnings.warn(
                        f"Line {found[0].line} is taken for a title, and line {later.line} for "
                        "the header; if that is a prompt, move it further down.",
                        stacklevel=1,
                    )
                    return later
            elif _filled(later.names) > 1 and below and {later.delimiter, '"'} & set(below[0]):
                return later
    return found[0]


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:_LONGEST_HEADER]], delimiter=delimiter, skipinitialspace=True))


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def read_rows(
    path: Path, lines: Iterator[str], found: Header, is_tsv: bool
) -> Iterator[tuple[int, object]]:
    """Yield each row of `lines` below the header as a dict, after the number of its first line."""
    line, header, delimiter = found
    for name in header:
        if name in READ_FIELDS and header.count(name) > 1:
            raise ValueError(
                f"{path}, line {line}, has {header.count(name)} columns called `{name}`; rename "
                "or remove all but the one to read"
            )
    # A table that was copied from Markdown ends with the fence that it began with.
    fences = (
        {"```"} if any(title.startswith("```") for title in list(islice(lines, line))) else set()
    )
    is_tsv = delimiter == "\t" or (len(header) == 1 and is_tsv)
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
        is_frame = list(map(field_name, cells)) == header or taken[0].strip() in fences
        if any(map(str.strip, cells)) and not is_frame:
            yield line + 1, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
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
