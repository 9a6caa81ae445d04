"""Comparing a drafter's kernels and graphs with torch's operations, before they first draft.

A wrong draft can't change the text, but a kernel that fails would end the call, and one that
computes wrongly would make it slow in silence.
"""

import warnings
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from mtp.block.cache import bucket
from mtp.block.graphs import Capture, unforgiving
from mtp.draft.model import DraftModel, Guesses, ModelProposer
from mtp.draft.proposer import Branch, Expansion
from mtp.draft.step import drafting_mode
from mtp.errors import describe_failure
from mtp.target.runner import input_device


class Round(NamedTuple):
    gained: int  # tokens, in each row
    depth: int
    width: int
    temperature: float = 0.0


# Each size of a graph's input and each depth of a beam, a graph replayed on new inputs, a chain and
# sampling. Then prompts, for the wider tiles.
_ROUNDS = (
    *(Round(4, 1, 6), Round(1, 2, 6), Round(1, 2, 6), Round(1, 6, 6, 1.0), Round(2, 3, 1)),
    *(Round(8, 4, 6), Round(16, 6, 6), Round(24, 1, 6), Round(72, 1, 6)),
)
_LONG_PROMPT = Round(1024, 1, 6)
_TEXTS = 3  # Rounding can send a token to another expert. A fault would show on every text.
_LEAST_RATIO = 0.5  # between two probabilities that count as the same
_LEAST_SHARE = 0.75  # of a round's nodes, that must agree


class DraftCheck:
    """Remembers the verdict on one drafter's weights, and the batch sizes that it holds for."""

    def __init__(self) -> None:
        self._weights: Hashable = None
        self._rows, self._has_failed = 0, False

    def passes(self, model: DraftModel, base: PreTrainedModel, rows: int, capture: Capture) -> bool:
        """Check batches of up to that many rows, unless that was done. Warn once of a failure."""
        if (weights := model.weights()) is not self._weights:
            self._weights, self._rows, self._has_failed = weights, 0, False
        while self._rows < rows and not self._has_failed:
            batch = bucket(self._rows + 1)
            if failure := _failure(model, base, batch, capture):
                self._has_failed = True
                warnings.warn(
                    f"The {model.kind} drafts with torch's slower operations, as on our kernels "
                    f"{failure}. The text is unaffected.",
                    stacklevel=1,
                )
            self._rows = batch
        return not self._has_failed


class _NoReferenceError(Exception):
    """torch's operations fail too, so nothing is known of the kernels."""


@dataclass
class _Text:
    """What a draft model reads of a `Text`, and of its `Guide`."""

    draws: Tensor
    temperature: float = 0.0
    tokens: list[int] = field(default_factory=list)
    states: list[Tensor] = field(default_factory=list)
    observed: int = 0

    @property
    def guide(self) -> "_Text":
        return self

    def noise(self, depth: int) -> Tensor:
        return self.draws.roll(depth)


def _failure(model: DraftModel, base: PreTrainedModel, batch: int, capture: Capture) -> str | None:
    wrong: set[int] | None = None
    try:
        for seed in range(_TEXTS):
            with drafting_mode(input_device(base)):
                found = set(_wrong_rounds(model, base, batch, unforgiving(capture), seed))
            if not (wrong := found if wrong is None else wrong & found):
                return None
    except (torch.OutOfMemoryError, _NoReferenceError):  # The real call may work, or will say why.
        return None
    except Exception as error:  # Compilers and drivers each raise their own.
        return f"it failed to run ({describe_failure(error)})"
    return "its guesses differ from those"


def _wrong_rounds(
    model: DraftModel, base: PreTrainedModel, batch: int, capture: Capture, seed: int
) -> Iterator[int]:
    config, generator = base.config.get_text_config(), torch.Generator().manual_seed(seed)
    vocabulary, size = config.vocab_size, config.hidden_size * (len(model.taps) + 1)
    ours, reference = model.proposer(batch, True, capture), model.proposer(batch, False, None)
    ours.warns = reference.warns = False
    draws = torch.empty(vocabulary).exponential_(generator=generator)
    texts = {one: [_Text(draws) for _ in range(batch)] for one in (ours, reference)}
    for number, shape in enumerate((*_ROUNDS, *[_LONG_PROMPT] * (batch == 1))):
        tokens = torch.randint(vocabulary, (batch, shape.gained), generator=generator).tolist()
        states = torch.randn(batch, shape.gained, size, generator=generator)
        states = states.to(ours.device, base.dtype)
        for rows in texts.values():
            for text, own_tokens, own_states in zip(rows, tokens, states, strict=True):
                text.tokens, text.states = text.tokens + own_tokens, [*text.states, *own_states]
                text.temperature = shape.temperature
        try:
            _start(reference, texts[reference], shape)
        except Exception as error:
            raise _NoReferenceError from error
        _start(ours, texts[ours], shape)
        verdicts = list(_verdicts(ours, reference, batch, shape))
        if sum(verdicts) < _LEAST_SHARE * len(verdicts):
            yield number


def _start(proposer: ModelProposer, texts: list[Any], shape: Round) -> None:
    proposer.start_round()
    roots: list[tuple[int, Branch]] = [(row, ()) for row in range(len(texts))]
    proposer.expand(Expansion(dict(enumerate(texts)), roots, shape.width, lambda: shape.depth))


def _verdicts(
    ours: ModelProposer, reference: ModelProposer, batch: int, shape: Round
) -> Iterator[bool]:
    """Go down the paths that ours likes, and say of each node whether the two agree."""

    def children(row: int, parents: list[Branch]) -> Iterator[Branch]:
        for parent in parents:
            for branch in ((*parent, token) for token, _ in ours.guesses(row, parent)):
                if ours.guesses(row, branch) or ours.can_descend(row, branch):
                    yield branch

    level: list[list[Branch]] = [[()] for _ in range(batch)]
    for depth in range(shape.depth):
        if depth:
            level = [[*islice(children(*own), shape.width)] for own in enumerate(level)]
        nodes = [(row, branch) for row, branches in enumerate(level) for branch in branches]
        for proposer in (ours, reference) if depth else ():
            if unknown := [n for n in nodes if proposer.can_descend(*n)]:
                proposer.descend(unknown)
        for node in nodes:
            if expected := reference.guesses(*node):
                yield _agree(ours.guesses(*node), expected)


def _agree(actual: Guesses, expected: Guesses) -> bool:
    """Near ties may come in either order."""
    if not actual:
        return False
    token, chance = actual[0]
    chances = chance, dict(expected).get(token, 0.0), expected[0][1]
    return min(chances) >= _LEAST_RATIO * max(chances)
