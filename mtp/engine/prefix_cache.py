"""Texts that have been read, so that a prompt which starts like one needn't be read again.

A text lies in segments, with the drafter's state. Segments are shared and never change, so an
interrupted call can't spoil them. A recurrent state can't be cut, so it is saved at the end of the
answer, and shortly before the end of the prompt: chat templates often rewrite how an answer opens.
"""

import threading
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mtp.block.saved import SavedCache
from mtp.draft.lookup import Lookup

DEFAULT_BYTES = 2 << 30
_MAX_TEXTS = 64
_LOOKUP_BYTES = 1000  # for each token


@dataclass(frozen=True, eq=False)
class Prefix:
    """All that a sequence held after some tokens. Nothing in it is ever changed."""

    tokens: NDArray[np.int64]  # those that the base has read
    base: SavedCache | None
    states: Tensor  # [seq, H], for the last of the tokens
    head: SavedCache | None  # with an entry for each of the first states
    head_weights: object  # that made those entries
    lookup: Lookup | None

    def cut(self, length: int) -> "Prefix":
        """Return its longest start, up to that length, that a sequence can go on from."""
        base = self.base and self.base.cut(length)
        length = length if base is None or base.checkpoints is None else base.length
        states = self.states[: max(len(self.states) - len(self.tokens) + length, 0)]
        # The head's last entry would hold the next token, which may be another now.
        head = self.head and self.head.cut(max(len(states) - 1, 0))
        # An index mostly of other text would offer poor drafts, and grow without end.
        lookup = self.lookup if self.lookup and self.lookup.size <= 2 * length else None
        return Prefix(self.tokens[:length], base, states, head, self.head_weights, lookup)


class PrefixCache:
    """Drops the least recently used text when it is over its limit. Threads may share one."""

    def __init__(self, limit: float = DEFAULT_BYTES) -> None:
        self.limit, self.nbytes = limit, 0
        self._prefixes: list[Prefix] = []  # the most recently used last
        self._model: Hashable = None
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[float]]:
        """A copy of a model starts with an empty one."""
        return type(self), (self.limit,)

    def clear(self) -> None:
        with self._lock:
            self._hold([])

    def drop_keys(self) -> None:
        """Keep only what serves drafting."""
        with self._lock:
            self._hold([replace(prefix, base=None) for prefix in self._prefixes])

    def find(self, model: Hashable, tokens: list[int]) -> Prefix | None:
        """Return the longest start of the tokens that this model has read."""
        text = np.array(tokens, np.int64)
        with self._lock:
            held = self._prefixes if model == self._model else []
            lengths = {prefix: _usable_length(prefix, text) for prefix in reversed(held)}
            best = max(lengths, key=lengths.__getitem__, default=None)
            if best is None or not lengths[best]:
                return None
            # Sharing a template's first words with it is no use of a conversation.
            if 2 * lengths[best] >= len(best.tokens):
                held.append(held.pop(held.index(best)))
        return best.cut(lengths[best])

    def store(self, model: Hashable, new: Prefix) -> None:
        """Add a text, in the place of any that it continues. If too long, add its start."""
        while len(new.tokens) and _count_bytes([new]) > self.limit:
            new = new.cut(len(new.tokens) * 7 // 8)
            new = replace(new, states=new.states.clone())
        if not len(new.tokens):
            return
        with self._lock:
            held, self._model = self._prefixes if model == self._model else [], model
            others = [
                old for old in held if _shared_length(old.tokens, new.tokens) < len(old.tokens)
            ]
            if len(others) >= _MAX_TEXTS:  # A burst of tiny texts mustn't push out a long one.
                others.remove(min(others[: _MAX_TEXTS // 2], key=lambda old: len(old.tokens)))
            self._hold([*others, new])
            while self.nbytes > self.limit:
                self._hold(self._prefixes[1:])

    def _hold(self, prefixes: list[Prefix]) -> None:
        self._prefixes, self.nbytes = prefixes, _count_bytes(prefixes)


def _shared_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def _usable_length(prefix: Prefix, text: NDArray[np.int64]) -> int:
    length, base = _shared_length(prefix.tokens, text), prefix.base
    return length if base is None or base.checkpoints is None else base.cut(length).length


def _count_bytes(prefixes: list[Prefix]) -> int:
    caches = [cache for prefix in prefixes for cache in (prefix.base, prefix.head) if cache]
    parts = {id(part): part for cache in caches for part in cache.parts()}
    shared = sum(tensor.nbytes for part in parts.values() for tensor in part.values())
    indexed = sum(prefix.lookup.size for prefix in prefixes if prefix.lookup)
    return shared + sum(prefix.states.nbytes for prefix in prefixes) + indexed * _LOOKUP_BYTES
