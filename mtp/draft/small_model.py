"""Drafting with a smaller model that has the base's tokens. It runs as a second target."""

import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from transformers import PreTrainedModel

from mtp.block.graphs import Capture
from mtp.block.saved import SavedCache
from mtp.draft.model import DraftModel, DraftSampling, ModelProposer, output_shape
from mtp.draft.proposer import Branch, Text
from mtp.target.abilities import fingerprint
from mtp.target.interface import ModelOutput, Target, Tree, prefill
from mtp.target.prompts import PromptBatch
from mtp.target.runner import context_length, input_device, rope_switches
from mtp.target.selection import Targets

_ROOM = 256  # tokens to reserve; a cache grows past that
_LONGEST_TRUNK = 24  # More settled tokens than this are read apart, with no logits.
_PIECE = 64


class SmallModel(DraftModel):
    kind, checks_itself = "smaller model", True

    def __init__(self, model: PreTrainedModel, base_vocabulary: int) -> None:
        """The two may differ in padding and added tokens, after the ids that they share."""
        self.model, self.base_vocabulary = model, base_vocabulary
        self.targets = Targets()
        self._weights: tuple[Hashable, object] = None, object()

    def __getstate__(self) -> dict[str, object]:
        """Graphs can't be copied, and a copy of a weak reference would free its storage twice."""
        return vars(self) | {"targets": Targets(), "_weights": (None, object())}

    def weights(self) -> Hashable:
        state = fingerprint(self.model)
        if not state or state != self._weights[0]:
            self._weights = state, object()
        return self._weights[1]

    def proposer(self, batch: int, trusts_kernels: bool, capture: Capture | None) -> ModelProposer:
        return SmallModelProposer(self)

    def check_base(self, base: PreTrainedModel) -> None:
        if (shape := output_shape(base)) and shape[0] != self.base_vocabulary:
            raise ValueError(
                f"the smaller model was loaded for a main model with {self.base_vocabulary} "
                f"tokens, and this one has {shape[0]}; load it again with mtp.load_head"
            )

    def describe(self) -> str:
        return "its own forward" if self.targets.obstacle(self.model) else "fused-mtp's kernels"


@dataclass
class _Row:
    target: Target
    number: int  # in that target
    length: int  # of the text that the target holds, all of which is there to stay
    # In this round: the rest of the text, then the nodes that have been guessed at.
    tree: Tree = field(default_factory=lambda: Tree([], []))
    places: dict[Branch, int] = field(default_factory=dict)


class SmallModelProposer(ModelProposer):
    """A step reads a row's whole tree again, as a few more rows cost a small model little."""

    def __init__(self, small: SmallModel) -> None:
        self._model, self._targets = small.model, small.targets
        self._vocabulary = self._model.config.get_text_config().vocab_size
        self._shared = min(self._vocabulary, small.base_vocabulary)
        self._context = min([context_length(self._model), *rope_switches(self._model).values()])
        device, is_whole = input_device(self._model), self._shared == small.base_vocabulary
        super().__init__(device, None if is_whole else torch.arange(self._shared, device=device))
        self._rows: dict[int, _Row] = {}
        self._restored: dict[int, SavedCache] = {}

    def start(
        self, rows: Mapping[int, Text], sampling: DraftSampling, depth: int, width: int
    ) -> None:
        self._ranking, settled = sampling, {}
        for number, text in rows.items():
            if len(text.tokens) > self._context:
                warnings.warn(
                    f"The smaller model reads only {self._context:,} tokens, and doesn't draft "
                    "for a longer text. The text is unaffected.",
                    stacklevel=1,
                )
                continue
            certain = len(text.tokens) - 1 - text.guide.revocable
            if number not in self._rows and certain > 0:
                self._rows[number] = self._open(
                    text.tokens[:certain], self._restored.pop(number, None)
                )
            if (row := self._rows.get(number)) is None:
                continue
            room = min(row.target.max_depth(row.number) + 1, _LONGEST_TRUNK)
            while len(text.tokens) - row.length > room and row.length < certain:
                self._read(row, text.tokens[row.length : certain])
            if len(trunk := text.tokens[row.length :]) <= room:
                row.tree, row.places = self._chain(trunk), {(): len(trunk) - 1}
                settled[number] = max(certain - row.length, 0)
        self._guess([(number, ()) for number in settled], settled)
        for number, count in settled.items():
            row = self._rows[number]
            row.tree = self._chain(row.tree.tokens[count:])
            row.length, row.places = row.length + count, {(): len(row.tree.tokens) - 1}
            rows[number].observed = min(row.length, len(rows[number].states))

    def can_descend(self, row: int, branch: Branch) -> bool:
        if (row, branch[:-1]) not in self.known:
            return False
        own = self._rows[row]
        depth, parent = own.places[()] + len(branch), own.places[branch[:-1]]
        fits = depth <= own.target.max_depth(own.number) and own.length + depth < self._context
        return fits and (own.target.takes_trees or parent == len(own.tree.tokens) - 1)

    def descend(self, nodes: Sequence[tuple[int, Branch]]) -> None:
        taken = []
        for number, branch in nodes:
            if self.can_descend(number, branch):  # Of siblings, a chain takes only the first.
                row = self._rows[number]
                row.places[branch] = len(row.tree.tokens)
                row.tree.tokens.extend(self._ids(branch[-1:]))
                row.tree.parents.append(row.places[branch[:-1]])
                taken.append((number, branch))
        self._guess(taken, {})

    def save(self, row: int, length: int, prefix: SavedCache | None) -> SavedCache | None:
        own = self._rows.get(row)
        return own.target.save(own.number) if own else self._restored.get(row)

    def restore(self, row: int, saved: SavedCache) -> None:
        self._restored[row] = saved

    def free(self, rows: Sequence[int]) -> None:
        for number in rows:
            self._restored.pop(number, None)
            if row := self._rows.pop(number, None):
                row.target.free([row.number])
                if all(other.target is not row.target for other in self._rows.values()):
                    self._targets.close(row.target)

    def _open(self, tokens: list[int], saved: SavedCache | None) -> _Row:
        saved = saved and saved.cut(len(tokens) - 1)
        prompt = PromptBatch.of_tokens([self._ids(tokens)])
        shared = next((row.target for row in self._rows.values()), None)
        target, _ = self._targets.open(self._model, prompt, _ROOM, shared)
        prefixes = [saved if saved and saved.length else None]
        (number,) = target.add(replace(prompt, prefixes=prefixes), _ROOM)
        prefill(target)
        return _Row(target, number, len(tokens))

    def _read(self, row: _Row, tokens: list[int]) -> None:
        count = min(len(tokens), row.target.max_depth(row.number) + 1, _PIECE)
        row.target.forward(
            {row.number: self._chain(tokens[:count])._replace(needs_logits=False)}, {}
        )
        row.target.commit({row.number: range(count)}, {})
        row.length += count

    def _guess(self, nodes: list[tuple[int, Branch]], settled: Mapping[int, int]) -> None:
        """Guess at nodes of the rows' trees, and keep that many of the trees' first tokens."""
        if not nodes:
            return
        outputs = dict(self._forward({number for number, _ in nodes}, settled))
        logits = [outputs[n].logits[self._rows[n].places[branch]] for n, branch in nodes]
        scores: Tensor = torch.stack(logits)[:, : self._shared].float()
        k, temperature, noise = self._ranking
        if noise is not None:
            scores = scores / temperature + noise(len(nodes[0][1]))[[n for n, _ in nodes]]
        chances, tokens = scores.softmax(1).topk(min(k, self._shared))
        for node, *guesses in zip(nodes, tokens.tolist(), chances.tolist(), strict=True):
            self.note(*node, *guesses)

    def _forward(
        self, numbers: set[int], settled: Mapping[int, int]
    ) -> Iterator[tuple[int, ModelOutput]]:
        by_target: dict[Target, dict[int, _Row]] = {}
        for number in numbers:
            by_target.setdefault(self._rows[number].target, {})[number] = self._rows[number]
        for target, rows in by_target.items():
            outputs = target.forward({row.number: row.tree for row in rows.values()}, {})
            target.commit({row.number: range(settled.get(n, 0)) for n, row in rows.items()}, {})
            yield from ((number, outputs[row.number]) for number, row in rows.items())

    def _chain(self, tokens: Sequence[int]) -> Tree:
        return Tree(self._ids(tokens), [*range(-1, len(tokens) - 1)])

    def _ids(self, tokens: Sequence[int]) -> list[int]:
        """Any token will do in the place of one that only the base has."""
        return [token if token < self._vocabulary else 0 for token in tokens]
