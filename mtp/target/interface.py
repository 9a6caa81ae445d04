"""The base model as decoding sees it. Nothing but a target touches the base's cache."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Protocol

from torch import Tensor
from transformers import Cache


class UndraftableError(ValueError):
    """Drafts could change the text. The message is a clause that says why."""


class Tree(NamedTuple):
    """A row's last token, and then its drafts. A chain is a tree without branches."""

    tokens: list[int]  # none if the row sits the pass out
    parents: list[int]  # -1 for the first, and otherwise an earlier index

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


class Reading(NamedTuple):
    """What the base made of one row's tokens."""

    logits: Tensor  # [tokens, vocabulary]; for a prompt, of its last token only
    states: Tensor  # [tokens, H], after the final norm


class Target(Protocol):
    """Serves one call. Its sequences have an item for each row of the batch."""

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

    def max_depths(self) -> list[int]:
        """Return how deep each row's tree may be. -1 means that its context is full."""

    def read_prompt(self) -> list[Reading]: ...

    def verify(self, trees: Sequence[Tree]) -> list[Reading]:
        """Read each tree after its row's text. The results last until the next pass."""

    def keep(self, paths: Sequence[Sequence[int]], stale: Sequence[int]) -> None:
        """Add the nodes on a path from the root to the text, or take `stale` tokens off it."""

    def retire(self, rows: Sequence[int]) -> None:
        """Note that these rows will only have empty trees from now on."""

    def append_to(self, cache: Cache, count: int) -> None:
        """Give `cache` each row's last `count` positions, as plain decoding would have."""
