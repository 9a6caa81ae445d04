"""Each pass's drafts: the likeliest paths that the head and lookup offer, as many as pay."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, zip_longest
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from mtp.draft.budget import Budget
from mtp.draft.calibration import Calibration, Candidate
from mtp.draft.constraint import Constraint
from mtp.draft.lookup import Lookup
from mtp.draft.proposer import Branch, HeadProposer, History
from mtp.draft.step import DraftSampling
from mtp.head.module import Head

GUESSES = 8  # of the head's, at each node
_MAX_DEPTH = 15  # unless a chain's length is given
_LEVEL_WIDTH = 6
_BEAM_DEPTHS = (1, 2, 4, 6)  # On a GPU, each is a graph to capture.
_LEAST_TEMPERATURE = 0.01
_GOOD_CHANCE, _LEAST_GAIN = 0.8, 0.05
# What a step of the head adds below a node, in units of its first guess's typical chance: that
# guess, the second, and what can follow from the first.
_HOPES = (1.3, 0.4, 0.6)


@dataclass(eq=False, slots=True)
class Node:
    """A row's last token, which is a root, or a draft."""

    row: int
    branch: Branch
    gain: float  # the tokens to expect from sending it: its chance, times its row's weight
    parent: "Node | None" = None
    source: str = ""
    candidates: list[Candidate] = field(default_factory=list)  # to follow it, if they were weighed
    children: dict[int, "Node"] = field(default_factory=dict)  # those sent, likeliest first
    index: int = 0  # in its tree


class Drafting(NamedTuple):
    head: Head | None
    size: int | None = None  # drafts in a pass; None for whatever pays
    branches: bool = True
    lookup: bool = True


class Guide(Protocol):
    """What drafts can know of how a sequence's tokens will be chosen."""

    constraint: Constraint | None
    temperature: float  # that does roughly what its sampling does, or 0 if that is greedy
    weight: float  # what an accepted draft is worth, in tokens
    needs_logits: bool  # for its next token, which may be given

    @property
    def revocable(self) -> int:
        """How many of its last tokens may yet be taken back."""

    @property
    def tokens(self) -> list[int]:
        """The answer so far."""

    def noise(self, depth: int) -> Tensor:
        """Return the exponential noise [vocabulary] of the draw that many after the next."""


class Text(History, Protocol):
    lookup: Lookup | None
    calibration: Calibration

    @property
    def guide(self) -> Guide: ...


class TreeBuilder:
    """Grows one pass's trees a level at a time, below the nodes that are worth sending."""

    def __init__(
        self,
        rows: Mapping[int, Text],
        drafting: Drafting,
        proposer: HeadProposer | None,
        budget: Budget,
    ) -> None:
        self._rows, self._drafting, self._proposer, self._budget = rows, drafting, proposer, budget
        self._noise_seconds = 0.0

    def build(self, depths: Mapping[int, int]) -> dict[int, list[Node]]:
        """Return each row's nodes, to no more than its depth: the root, and then parents first."""
        deepest = _MAX_DEPTH if self._drafting.size is None else self._drafting.size
        self._depths = {number: min(depth, deepest) for number, depth in depths.items()}
        roots = [Node(number, (), row.guide.weight) for number, row in self._rows.items()]
        if self._proposer is not None:
            self._proposer.forget()
        drafts: list[Node] = []
        frontier = roots if self._could_pay(roots) else []
        while frontier := [node for node in frontier if len(node.branch) < self._depths[node.row]]:
            born = self._grow(frontier, drafts)
            drafts = sorted(drafts + born, key=lambda node: -node.gain)
            chosen = set(self._choose(drafts)[0])
            frontier = [node for node in born if node in chosen]

        trees: dict[int, list[Node]] = {number: [] for number in self._rows}
        for node in (*roots, *self._choose(drafts)[0]):
            node.index = len(trees[node.row])
            trees[node.row].append(node)
            if node.parent is not None:
                node.parent.children[node.branch[-1]] = node
        return trees

    def _could_pay(self, roots: list[Node]) -> bool:
        """In a large batch a draft costs nearly what a token does, and then looking is a loss."""
        if self._drafting.size is not None or len(roots) == 1:
            return True
        hoped = [Node(root.row, (), _GOOD_CHANCE * root.gain) for root in roots]
        return self._worth(hoped) - self._worth([]) > _LEAST_GAIN * len(roots)

    def _choose(self, drafts: list[Node]) -> tuple[list[Node], float]:
        """Take the best of `drafts`, which are in order of gain, and give their worth."""
        size = self._drafting.size
        if size is None and (self._budget.pools_rows or len(self._rows) == 1):
            size, worth = self._budget.best([node.gain for node in drafts])
            return drafts[:size], worth
        by_row: dict[int, list[Node]] = {}
        for node in drafts:
            by_row.setdefault(node.row, []).append(node)
        gains = [sum(node.gain for node in rank if node) for rank in zip_longest(*by_row.values())]
        size, worth = self._budget.best(gains) if size is None else (size, sum(gains[:size]))
        return [node for nodes in by_row.values() for node in nodes[:size]], worth

    def _grow(self, frontier: list[Node], drafts: list[Node]) -> list[Node]:
        """Return the children of nodes of one depth, having asked the head if that pays."""
        children = {node: self._children(node) for node in frontier}
        asking = self._reachable(frontier)
        if asking and self._pays(asking, children, drafts):
            self._ask(asking)
            children |= {node: self._children(node) for node in asking}
        return [child for some in children.values() for child in some]

    def _children(self, node: Node) -> list[Node]:
        try:
            return self._weighed_children(node)
        except ValueError:
            if self._rows[node.row].guide.constraint is None:
                raise
            return []  # A grammar has failed. Choosing a token will tell its own request.

    def _weighed_children(self, node: Node) -> list[Node]:
        row, branch = self._rows[node.row], node.branch
        lookup, constraint = row.lookup, row.guide.constraint
        answer = [*row.guide.tokens, *branch] if constraint else []
        if lookup is not None and not branch:
            lookup.extend(row.tokens[lookup.length :])
        if constraint and (forced := constraint.forced(answer)) is not None:
            return [Node(node.row, (*branch, forced), node.gain, node, "grammar")]
        guesses = self._proposer.known.get((node.row, branch), ()) if self._proposer else ()
        matches, hints = (lookup.predict(branch), lookup.hints(branch)) if lookup else ([], [])
        if constraint:
            offered = [*{*dict(guesses), *(m.token for m in matches), *(h.token for h in hints)}]
            allowed = set(compress(offered, constraint.allowed(answer, offered)))
            # What the head gave to forbidden tokens goes to the rest.
            left = max(1 - sum(p for token, p in guesses if token not in allowed), 1e-6)
            guesses = [(token, min(p / left, 1)) for token, p in guesses if token in allowed]
            matches = [match for match in matches if match.token in allowed]
            hints = [hint for hint in hints if hint.token in allowed]
        node.candidates = row.calibration.weigh(guesses, matches, hints, len(branch))
        return [
            Node(node.row, (*branch, token), node.gain * chance, node, source)
            for chance, token, source, _ in node.candidates[
                : None if self._drafting.branches else 1
            ]
        ]

    def _reachable(self, frontier: list[Node]) -> list[Node]:
        """Return the likeliest nodes at which the head could guess, and hasn't."""
        proposer, counts, nodes = self._proposer, dict.fromkeys(self._rows, 0), []
        for node in sorted(frontier, key=lambda node: -node.gain) if proposer else ():
            assert proposer is not None
            is_open = counts[node.row] < _LEVEL_WIDTH
            if is_open and (not node.branch or proposer.can_guess(node.row, node.branch)):
                counts[node.row] += 1
                nodes.append(node)
        return nodes

    def _pays(
        self, asking: list[Node], children: dict[Node, list[Node]], drafts: list[Node]
    ) -> bool:
        """Say whether a step of the head is likely to add more to the trees than it costs."""
        if self._drafting.size is not None or (not asking[0].branch and self._budget.is_probe_due):
            return True
        known = drafts + [child for some in children.values() for child in some]
        hoped = [
            Node(node.row, (), self._room_for_head(node, children[node]) * hope)
            for node in asking
            for hope in _HOPES
        ]
        return self._worth(known + hoped) - self._worth(known) > self._budget.step_price

    def _room_for_head(self, node: Node, children: list[Node]) -> float:
        """Where the next token is forced, the head can still find what follows it."""
        first = next((child.gain for child in children if child.source != "grammar"), 0.0)
        return (node.gain - first) * self._rows[node.row].calibration.typical_chance

    def _worth(self, drafts: list[Node]) -> float:
        return self._choose(sorted(drafts, key=lambda node: -node.gain))[1]

    def _ask(self, nodes: list[Node]) -> None:
        proposer, start, steps, depth = self._proposer, time.perf_counter(), 1, len(nodes[0].branch)
        assert proposer is not None
        if depth:
            proposer.descend([(node.row, node.branch) for node in nodes])
        else:
            steps = self._beam_depth(nodes) if proposer.guesses_at_once else 1
            width = _LEVEL_WIDTH if self._drafting.branches else 1
            rows = {node.row: self._rows[node.row] for node in nodes}
            proposer.start(
                rows, self._sampling({n: row.guide for n, row in rows.items()}), steps, width
            )
        self._budget.record_step((time.perf_counter() - start - self._noise_seconds) / steps)
        self._noise_seconds = 0.0

    def _sampling(self, guides: dict[int, Guide]) -> DraftSampling:
        """Have the head rank tokens as the coming draws will."""
        temperatures = [guide.temperature for guide in guides.values()]
        if not any(temperatures):
            return DraftSampling(GUESSES)
        hottest = max(temperature or 1 for temperature in temperatures)
        # Each value is a graph to capture, and its last digits don't matter to a guess.
        rounded = float(f"{max(hottest, _LEAST_TEMPERATURE):.1e}")
        return DraftSampling(GUESSES, rounded, partial(self._gumbel_noise, guides, hottest))

    def _gumbel_noise(self, guides: dict[int, Guide], hottest: float, depth: int) -> Tensor:
        head = self._drafting.head
        assert head is not None
        assert self._proposer is not None
        start, device, token_ids = time.perf_counter(), head.output.device, head.draft_vocab
        drawn = {n: guide.noise(depth) for n, guide in guides.items() if guide.temperature}
        self._noise_seconds += time.perf_counter() - start  # The draws need it anyway.
        noise = torch.stack([*drawn.values()]).to(device)
        noise = noise if token_ids is None else noise.index_select(1, token_ids)
        gumbel = noise.new_zeros(self._proposer.batch, noise.shape[1])
        for number, logs in zip(drawn, noise.clamp_min_(1e-20).log_(), strict=True):
            torch.mul(logs, -guides[number].temperature / hottest, out=gumbel[number])
        return gumbel

    def _beam_depth(self, roots: list[Node]) -> int:
        """Choose how many steps to run, where that must be settled before the first."""
        size, branches = self._drafting.size, self._drafting.branches
        if size is not None:
            return (
                min(size, _BEAM_DEPTHS[-1])
                if branches
                else min(size, 1 << max(self._depths.values()).bit_length())
            )
        chance = self._rows[roots[0].row].calibration.typical_chance ** (0.6 if branches else 1)

        def worth(depth: int) -> float:
            levels = range(1, depth + 1)
            hoped = [Node(root.row, (), root.gain * chance**n) for root in roots for n in levels]
            return self._worth(hoped) - depth * self._budget.step_price

        return max(_BEAM_DEPTHS, key=worth)
