"""Keeping one call's buffers for the next."""

import weakref
from collections.abc import Hashable
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Turn(NamedTuple):
    """A call's place in a conversation. Each object stands for the text at the end of a call."""

    earlier: object | None = None  # that this call continues
    later: object | None = None  # by which a later call may continue this one


class Spare(Generic[T]):
    """Holds at most one thing, since it is as large as a cache. Threads may share it."""

    def __init__(self) -> None:
        self._slot: list[tuple[Hashable, T, Any]] = []

    def take(self, key: Hashable, turn: Turn) -> tuple[T | None, bool]:
        """Empty the slot. Return what fits `key`, and whether it still holds the earlier text."""
        try:
            held, value, text = self._slot.pop()
        except IndexError:
            return None, False
        if held != key:
            return None, False
        return value, turn.earlier is not None and text is not None and text() is turn.earlier

    def put(self, key: Hashable, value: T, turn: Turn, has_graphs: bool) -> None:
        """Graphs are always worth the memory. Anything else goes when its conversation does."""
        slot: list[tuple[Hashable, T, Any]] = []
        text = turn.later and weakref.ref(
            turn.later, None if has_graphs else lambda _: slot.clear()
        )
        if has_graphs or text:
            slot.append((key, value, text))
        self._slot.clear()
        self._slot = slot
