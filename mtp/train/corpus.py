"""The corpus on disk: shards of texts, with the base's hidden states if there was room."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mtp.train.storage import durably
from mtp.train.unroll import take

STATE_DTYPE = torch.bfloat16
# Chains of drafts stop short of a row's end, and a text's last tokens must be learned too.
_TAIL = 4

# Maps tokens [rows, length] to the base's states [rows, length, H].
Prefill = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Text:
    """One dialogue or passage."""

    tokens: list[int]
    written: list[bool]  # true at the tokens to learn, and false at those that were given
    hidden: Tensor | None = None
    awaits_answer: bool = False

    def extended(self, answer: list[int]) -> "Text":
        return Text(self.tokens + answer, self.written + [True] * len(answer))


@dataclass(frozen=True)
class Rows:
    """Texts of one length."""

    tokens: Tensor  # [rows, length]
    hidden: Tensor  # [rows, length, H]: the base's output at each token
    written: Tensor  # [rows, length]: true at the tokens to learn


def write_shard(
    path: Path, texts: list[Text], with_states: bool, source: str = "", fulfils: int = 0
) -> None:
    """Store the texts end to end.

    `source` identifies the records that they were made from. `fulfils` is the number of tokens
    that were planned, if no deadline cut the work short: an answer may end early.
    """
    texts = sorted(texts, key=lambda text: len(text.tokens))  # Neighbours need little padding.
    tensors = {
        "lengths": torch.tensor([len(text.tokens) for text in texts], dtype=torch.int32),
        "tokens": torch.tensor([*chain(*(text.tokens for text in texts))], dtype=torch.int32),
        "written": torch.tensor([*chain(*(text.written for text in texts))], dtype=torch.bool),
        "fulfils": torch.tensor(fulfils),
    }
    if with_states:
        tensors["hidden"] = torch.cat([text.hidden for text in texts if text.hidden is not None])
    with durably(path) as partial:
        save_file(tensors, partial, metadata={"source": source})


class Shard:
    """Texts on disk, shortest first. Nothing of them stays in memory.

    Run format 1 stored texts of one length as [rows, length] tensors, without `lengths`.
    """

    def __init__(self, path: Path, prefill: Prefill | None = None) -> None:
        """`prefill` gives the states, if they aren't stored."""
        self.path, self._prefill = path, prefill
        with self._open() as file:
            names = file.keys()
            self.source: str = (file.metadata() or {}).get("source", "")
            self._fulfils = int(file.get_tensor("fulfils")) if "fulfils" in names else 0
        self._is_flat, self.has_states = "lengths" in names, "hidden" in names

    def lengths(self) -> list[int]:
        with self._open() as file:
            if self._is_flat:
                return list(file.get_tensor("lengths").tolist())
            count, length = file.get_slice("tokens").get_shape()
        return [int(length)] * int(count)

    def planned_tokens(self) -> int:
        """Return how many of a plan's tokens this shard accounts for."""
        return self._fulfils or sum(self.lengths())

    def written_tokens(self) -> Tensor:
        with self._open() as file:
            tokens: Tensor = file.get_tensor("tokens")[file.get_tensor("written")].long()
        return tokens

    def read(self, start: int, stop: int, device: torch.device) -> Rows:
        """Read these texts as rows.

        A row is padded with its own beginning, which carries no loss. Unlike zeros, that keeps
        the statistics of the states.
        """
        sizes = self.lengths()
        lengths = torch.tensor(sizes[start:stop], device=device)[:, None]
        longest = max(sizes[start:stop])
        columns = torch.arange(longest + _TAIL * self._is_flat, device=device)
        index = lengths.cumsum(0) - lengths + columns % lengths

        def stored(name: str) -> Tensor:
            with self._open() as file:
                if self._is_flat:
                    values: Tensor = file.get_slice(name)[sum(sizes[:start]) : sum(sizes[:stop])]
                else:
                    values = file.get_slice(name)[start:stop].flatten(0, 1)
                return values.to(device)[index]

        tokens = stored("tokens").long()
        if self.has_states or self._prefill is None:
            hidden = stored("hidden")
        else:
            hidden = take(self._prefill(tokens[:, :longest]).to(device), columns % lengths)
        return Rows(tokens, hidden.float(), stored("written") & (columns < lengths))

    @contextmanager
    def _open(self) -> Iterator[Any]:
        try:
            with safe_open(self.path, "pt") as file:
                yield file
        except SafetensorError as error:
            raise ValueError(
                f"{self.path} is damaged ({error}); delete it, and it will be written again"
            ) from error
