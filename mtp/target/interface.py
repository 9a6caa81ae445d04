"""The base model as decoding sees it. Nothing but a target touches the base's cache."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, Protocol

from torch import Tensor
from transformers import Cache

from mtp.block.saved import SavedCache
from mtp.target.prompts import PromptBatch

# Tokens of prompts in a pass. A CPU's are few enough for the activations to stay in its caches.
CPU_CHUNK, GPU_CHUNK = 384, 4096
_SMALLEST_CHUNK = 16
# A template's opening of an answer may be gone by the next turn, so states are saved before it.
CHECKPOINT_FROM_END = 16


class UndraftableError(ValueError):
    """Drafts could change the text. The message is a clause that says why."""


class Tree(NamedTuple):
    """A row's last token, and then its drafts. A chain is a tree without branches."""

    tokens: list[int]
    parents: list[int]  # -1 for the first, and otherwise an earlier index
    needs_logits: bool = True  # If not, a target may give one zero for each token in their place.
    revocable: int = 0  # how many of the tokens before it may yet be called stale

    @property
    def is_chain(self) -> bool:
        return all(parent == index - 1 for index, parent in enumerate(self.parents))

    def ancestry(self, width: int) -> tuple[list[int], list[list[int]]]:
        """Return each node's depth, and `width` flags that mark it and its ancestors."""
        depths: list[int] = []
        flags: list[list[int]] = []
        for index, parent in enumerate(self.parents):
            depths.append(depths[parent] + 1 if index else 0)
            flags.append(flags[parent].copy() if index else [0] * width)
            flags[index][index] = 1
        return depths, flags


class ModelOutput(NamedTuple):
    """What the base made of one row's tokens."""

    logits: Tensor  # [tokens, vocabulary]; for a prompt, of its last token only
    # [tokens, H for each]: the inputs of the target's tapped layers, then the final norm's result
    states: Tensor


class Target(Protocol):
    """Holds sequences, each in a numbered row. A row first reads its prompt, and then trees."""

    @property
    def name(self) -> Literal["fused", "general"]: ...

    @property
    def takes_trees(self) -> bool:
        """If not, it verifies only chains."""

    @property
    def skips_padding(self) -> bool:
        """Whether a pass costs by its tokens, and not by its widest row."""

    @property
    def sizes(self) -> Sequence[int] | None:
        """The only numbers of drafts that are worth choosing among, if the target has such."""

    def add(self, prompt: PromptBatch, room: int) -> list[int]:
        """Give the prompts the first free rows, for up to `room` new tokens, and return those."""

    def free(self, rows: Sequence[int]) -> None: ...

    def unread(self) -> dict[int, int]:
        """Count the tokens that are left of each prompt that is being read, oldest first."""

    def max_depth(self, row: int) -> int:
        """Return how deep the row's tree may be. -1 means that its context is full."""

    def forward(
        self, trees: Mapping[int, Tree], chunks: Mapping[int, int]
    ) -> dict[int, ModelOutput]:
        """Read a tree after some rows' texts, and about that many more tokens of others' prompts.

        A prompt has an output once it is read whole. A tree's lasts until the next pass.
        """

    def commit(self, paths: Mapping[int, Sequence[int]], stale: Mapping[int, int]) -> None:
        """Add the nodes on a path from the root to a text, or take `stale` tokens off it."""

    def retire(self, rows: Sequence[int]) -> None:
        """Note that these rows will have no more trees."""

    def save(self, row: int) -> SavedCache:
        """Copy the row's cache, apart from what it shares with the prefix that it began from."""

    def append_to(self, cache: Cache, count: int) -> None:
        """Give `cache` each row's last `count` positions, as plain decoding would have."""


def even_chunks(unread: Mapping[int, int], tokens: int) -> dict[int, int]:
    """Share a pass's tokens among the prompts, as a target that pads them needs."""
    return {row: max(tokens // len(unread), _SMALLEST_CHUNK) for row in unread}


def prefill(target: Target, chunk: int = CPU_CHUNK) -> list[ModelOutput]:
    """Read the prompts of a target that has nothing else to do, in the order of its rows."""
    outputs: dict[int, ModelOutput] = {}
    while unread := target.unread():
        outputs |= target.forward({}, even_chunks(unread, chunk))
    return [outputs[row] for row in sorted(outputs)]
