"""The corpus on disk: shards of texts, with the base's hidden states if there was room."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mtp.files import writing

STATE_DTYPE = torch.bfloat16
NO_RECORD = -1

# Maps texts to the base's states [length, H] for each.
Prefill = Callable[[list[list[int]]], list[Tensor]]


@dataclass(frozen=True)
class Text:
    """One dialogue or passage."""

    tokens: list[int]
    written: list[bool]  # true at the tokens to learn, and false at those that were given
    hidden: Tensor | None = None
    awaits_answer: bool = False
    is_held_out: bool = False
    record: int = NO_RECORD  # the place in the user's data of the one that it was made from

    def extended(self, answer: list[int], hidden: Tensor | None = None) -> "Text":
        tokens, written = self.tokens + answer, self.written + [True] * len(answer)
        return replace(self, tokens=tokens, written=written, hidden=hidden, awaits_answer=False)


@dataclass(frozen=True)
class Microbatch:
    """Texts, padded to one length."""

    tokens: Tensor  # [rows, length]
    hidden: Tensor  # [rows, length, H]: the base's output at each token
    written: Tensor  # [rows, length]: true at the tokens to learn


def write_shard(
    path: Path, texts: list[Text], with_states: bool, source: str = "", fulfils: int = 0
) -> None:
    """Store the texts end to end, the held-out ones last.

    `source` identifies the records that they were made from. `fulfils` is the number of tokens
    that were planned, if no deadline cut the work short: an answer may end early.
    """
    # Neighbours need little padding.
    texts = sorted(texts, key=lambda text: (text.is_held_out, len(text.tokens)))
    tensors = {
        "lengths": torch.tensor([len(text.tokens) for text in texts], dtype=torch.int32),
        "records": torch.tensor([text.record for text in texts]),
        "tokens": torch.tensor([*chain(*(text.tokens for text in texts))], dtype=torch.int32),
        "written": torch.tensor([*chain(*(text.written for text in texts))], dtype=torch.bool),
        "held_out": torch.tensor(sum(text.is_held_out for text in texts)),
        "fulfils": torch.tensor(fulfils),
    }
    if with_states:
        tensors["hidden"] = torch.cat([text.hidden for text in texts if text.hidden is not None])
    with writing(path) as staged:
        save_file(tensors, staged, metadata={"source": source})


@contextmanager
def opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(
            f"{path} is damaged ({error}); delete it, and it will be written again"
        ) from error


class Shard:
    """Texts on disk. Only their lengths stay in memory."""

    def __init__(self, path: Path, prefill: Prefill | None = None) -> None:
        """`prefill` gives the states, if they aren't stored."""
        self.path, self._prefill = path, prefill
        with opened(path) as file:
            self.source: str = (file.metadata() or {}).get("source", "")
            self.has_states = "hidden" in list(file.keys())
            self._lengths: Tensor = file.get_tensor("lengths").clone()
            self._fulfils = int(file.get_tensor("fulfils"))
            # The texts before this one are for training, and the rest are held out.
            self.first_held_out = len(self._lengths) - int(file.get_tensor("held_out"))

    def lengths(self) -> list[int]:
        return self._lengths.tolist()

    def planned_tokens(self) -> int:
        """Return how many of a plan's tokens this shard accounts for."""
        return self._fulfils or int(self._lengths.sum())

    def records(self) -> Tensor:
        with opened(self.path) as file:
            records: Tensor = file.get_tensor("records").clone()
        return records

    def tokens_to_learn(self) -> Tensor:
        end = int(self._lengths[: self.first_held_out].sum())
        with opened(self.path) as file:
            tokens: Tensor = file.get_tensor("tokens")[:end][file.get_tensor("written")[:end]]
        return tokens.long()

    def read(self, start: int, stop: int, device: torch.device, tail: int = 4) -> Microbatch:
        """Read these texts as rows.

        A row is padded with its own beginning, which carries no loss. Unlike zeros, that keeps
        the statistics of the states. Chains of drafts stop short of a row's end, so every row
        gets a `tail` of padding, by which a text's last tokens are learned too.
        """
        sizes = self._lengths[start:stop].long()
        first, last = int(self._lengths[:start].sum()), int(self._lengths[:stop].sum())
        with opened(self.path) as file:
            names = ("tokens", "written", "hidden") if self.has_states else ("tokens", "written")
            tokens, written, *states = (file.get_slice(name)[first:last] for name in names)
        if not states:
            assert self._prefill is not None
            states = self._prefill([text.tolist() for text in tokens.split(sizes.tolist())])
        lengths = sizes.to(device)[:, None]
        columns = torch.arange(int(sizes.max()) + tail, device=device)
        index = lengths.cumsum(0) - lengths + columns % lengths
        return Microbatch(
            tokens.to(device)[index].long(),
            torch.cat(states).to(device)[index].float(),
            written.to(device)[index] & (columns < lengths),
        )
