"""The values of a JSON file, one at a time, each with the number of its first line.

Python's own decoder parses them. The streaming parsers refuse what people save: pandas' NaN, a raw
tab in a string, or a comma after each line.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from mtp.data.fields import field_name
from mtp.data.text import read_pieces, too_long
from mtp.limits import MAX_TEXT_CHARACTERS

_GAP = re.compile(r"[\s\ufeff,]*")


class JsonStream:
    """Reads values that follow one another, and the items of an outermost array one by one."""

    def __init__(self, path: Path) -> None:
        self._path, self._pieces = path, read_pieces(path)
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
                if end - self._position > MAX_TEXT_CHARACTERS:
                    raise too_long(self._path, line)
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
        if len(parts[0]) > MAX_TEXT_CHARACTERS:
            raise too_long(self._path, self._line)
        wanted = min(len(parts[0]), MAX_TEXT_CHARACTERS - len(parts[0]))
        for piece in self._pieces:
            parts.append(piece)
            if (wanted := wanted - len(piece)) < 0:
                break
        self._text, self._position = "".join(parts), 0
        return len(parts) > 1

    def _invalid(self, line: int, cause: str) -> ValueError:
        return ValueError(f"{self._path}, line {line}, is not valid JSON ({cause}); fix it")
