"""A model that drafts for a base, of any kind, and what the proposers of all such share."""

import math
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from mtp.block.graphs import Capture
from mtp.block.saved import SavedCache
from mtp.draft.calibration import Ballot, Feature
from mtp.draft.proposer import Branch, Expansion, Guide, Text

if TYPE_CHECKING:  # `Drafter` needs no transformers.
    from transformers import PreTrainedModel

GUESSES = 8  # at each node
Guesses = Sequence[tuple[int, float]]  # the best tokens, and their probabilities

_LEAST_TEMPERATURE = 0.01
_LEAST_PROBABILITY = 1e-4
# At a root, and deeper: a constant, the first guess's log odds, being first, and the gap to that.
# The priors are a fit to a SmolLM2 head. The floors make a model's own order always hold.
_FEATURES = [
    (Feature(constant), Feature(slope, 0.0), Feature(0.0, 0.0), Feature(slope, 0.05))
    for constant, slope in ((0.3, 0.9), (0.0, 0.8))
]


class DraftSampling(NamedTuple):
    k: int
    temperature: float = 1.0
    # Takes a depth, and returns the noise [batch, draft vocabulary] of the draw that will judge it.
    # Tokens rank by their logits over the temperature, plus that.
    noise: Callable[[int], Tensor] | None = None


class ModelProposer(ABC):
    """Has a row for each sequence of a batch, under the number that the target gave it."""

    step_depth = 1
    # If so, `start` runs all of a round's steps, and the proposer is worth keeping for its graphs.
    guesses_at_once = False
    key: Hashable = None  # A later call with the same can use it again.

    def __init__(self, device: torch.device, token_ids: Tensor | None) -> None:
        """`token_ids` are the base's ids of its logits, unless those are all of the base's."""
        self.device, self._token_ids = device, token_ids
        self.warns = True  # of logits that aren't finite
        self.known: dict[tuple[int, Branch], Guesses] = {}  # in this round, by row and node

    @abstractmethod
    def start(
        self, rows: Mapping[int, Text], sampling: DraftSampling, depth: int, width: int
    ) -> None:
        """Read what those rows have gained, and guess at their roots.

        If it `guesses_at_once`, go on to `depth` depths of `width` nodes.
        """

    @abstractmethod
    def can_descend(self, row: int, branch: Branch) -> bool: ...

    @abstractmethod
    def descend(self, nodes: Sequence[tuple[int, Branch]]) -> None:
        """Guess at some rows' nodes of one depth, which `can_descend` has allowed."""

    @abstractmethod
    def save(self, row: int, length: int, prefix: SavedCache | None) -> SavedCache | None:
        """Copy a row's cache, which has `observed` that length, and was restored from `prefix`."""

    @abstractmethod
    def restore(self, row: int, saved: SavedCache) -> None:
        """Begin a row from some start of what was saved."""

    def free(self, rows: Sequence[int]) -> None:  # noqa: B027
        """Note that these rows' sequences have left."""

    def batch_size(self, rows: Sequence[int]) -> int:
        """Count the rows that a step for those computes, from row 0 on."""
        return max(rows) + 1

    def guesses(self, row: int, branch: Branch) -> Guesses:
        return self.known.get((row, branch), ())

    def start_round(self) -> None:
        self.known = {}

    def can_expand(self, row: int, branch: Branch) -> bool:
        return not branch or self.can_descend(row, branch)

    def expand(self, expansion: Expansion) -> float:
        texts, nodes, width, plan = expansion
        start, steps, self._noise_seconds = time.perf_counter(), 1, 0.0
        if nodes[0][1]:
            self.descend(nodes)
        else:
            steps = plan() if self.guesses_at_once else 1
            self.start(texts, self._sampling({n: t.guide for n, t in texts.items()}), steps, width)
        return (time.perf_counter() - start - self._noise_seconds) / steps

    def propose(self, row: int, text: Text, branch: Branch, ballot: Ballot) -> None:
        guesses = self.guesses(row, branch)
        if forbidden := ballot.forbidden([token for token, _ in guesses]):
            # What the model gave to those goes to the rest.
            left = max(1 - sum(p for token, p in guesses if token in forbidden), 1e-6)
            guesses = [(token, min(p / left, 1)) for token, p in guesses if token not in forbidden]
        add_guesses(ballot, guesses, bool(branch), text.calibration.typical_chance)

    def note(self, row: int, branch: Branch, tokens: list[int], chances: list[float]) -> None:
        """Take the best tokens after a node, likeliest first."""
        is_finite = math.isfinite(chances[0])
        self.known[row, branch] = list(zip(tokens, chances, strict=True)) if is_finite else ()
        if self.warns and not is_finite:
            self.warns = False
            warnings.warn(
                "The head's logits are not finite, so its drafts are skipped. The text is "
                "unaffected. If the model is in float16, load it in bfloat16.",
                stacklevel=1,
            )

    def _sampling(self, guides: dict[int, Guide]) -> DraftSampling:
        """Rank tokens as the coming draws will."""
        temperatures = [guide.temperature for guide in guides.values()]
        if not any(temperatures):
            return DraftSampling(GUESSES)
        hottest = max(temperature or 1 for temperature in temperatures)
        # Each value is a graph to capture, and its last digits don't matter to a guess.
        rounded = float(f"{max(hottest, _LEAST_TEMPERATURE):.1e}")
        return DraftSampling(GUESSES, rounded, partial(self._gumbel_noise, guides, hottest))

    def _gumbel_noise(self, guides: dict[int, Guide], hottest: float, depth: int) -> Tensor:
        start = time.perf_counter()
        drawn = {n: guide.noise(depth) for n, guide in guides.items() if guide.temperature}
        self._noise_seconds += time.perf_counter() - start  # The draws need it anyway.
        noise = torch.stack([*drawn.values()]).to(self.device)
        noise = noise if self._token_ids is None else noise.index_select(1, self._token_ids)
        gumbel = noise.new_zeros(self.batch_size([*guides]), noise.shape[1])
        for number, logs in zip(drawn, noise.clamp_min_(1e-20).log_(), strict=True):
            torch.mul(logs, -guides[number].temperature / hottest, out=gumbel[number])
        return gumbel


def add_guesses(ballot: Ballot, guesses: Guesses, is_deep: bool, typical_chance: float) -> None:
    constant, odds, first, gap = _FEATURES[is_deep]
    ballot.guessed = frozenset(token for token, _ in guesses)
    ballot.rest = rest = math.log(max(1 - sum(p for _, p in guesses), _LEAST_PROBABILITY))
    logs = [math.log(max(p, _LEAST_PROBABILITY**3)) for _, p in guesses]
    # A model with flat logits may still pick the right token, which its record shows.
    least_odds = math.log(max(typical_chance**3, _LEAST_PROBABILITY))
    for rank, (token, _) in enumerate(guesses):
        own = (gap, logs[rank] - logs[0]) if rank else (first, 1.0)
        best_odds = logs[0] - rest if rank else max(logs[0] - rest, least_odds)
        ballot.add("head", token, [(constant, 1.0), (odds, best_odds), own])


class DraftModel(ABC):
    """What `mtp.load_head` gives, other than a `Head`. Threads may share one."""

    kind: ClassVar[str]  # as users know it
    # The base's states that it reads besides the final one. State `n` is the input of layer `n`.
    taps: tuple[int, ...] = ()
    checks_itself = False  # on first use, as a target does
    acceptance: float | None = None  # of its first guess, if that was recorded
    # Loads it again, for a base that has been moved or cast. `mtp.load_head` sets it.
    reload: Callable[["PreTrainedModel"], Any] | None = None

    @abstractmethod
    def weights(self) -> Hashable:
        """Return an object that stays the same for as long as what drafting reads does."""

    @abstractmethod
    def proposer(self, batch: int, trusts_kernels: bool, capture: Capture | None) -> ModelProposer:
        """Make one for about that many rows. `capture` stands in for the device's own, if given.

        Unless it `trusts_kernels`, it runs torch's operations, and no graphs.
        """

    @abstractmethod
    def check_base(self, base: "PreTrainedModel") -> None:
        """Raise a `ValueError`, with the remedy, if it can't draft for the base as that is now."""

    @abstractmethod
    def describe(self) -> str:
        """Say which code drafts, such as "fused-mtp's CPU kernels"."""


def output_shape(base: "PreTrainedModel") -> torch.Size | None:
    """A wrapped or dynamically quantised output layer shows no matrix."""
    return getattr(getattr(base.get_output_embeddings(), "weight", None), "shape", None)
