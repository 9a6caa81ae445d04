"""Each pass's drafts: the likeliest paths that the head and lookup offer, as many as pay."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

from mtp.draft.budget import Budget
from mtp.draft.calibration import Calibration, Candidate
from mtp.draft.guesser import Branch, Guesser, History
from mtp.draft.levels import Picking

GUESSES = 8  # of the head's, at each node
_MAX_DEPTH = 15  # unless a chain's length is given
_LEVEL_WIDTH = 6
_BEAM_DEPTHS = (1, 2, 4, 6)  # On a GPU, each is a graph to capture.
_LEAD_THAT_HALVES_WEIGHT = 3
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


class Shape(NamedTuple):
    size: int | None  # drafts in each row; None for whatever pays
    branches: bool


class TreeBuilder:
    """Grows the trees of one batch a level at a time, below the nodes that are worth sending."""

    def __init__(
        self,
        rows: Sequence[History],
        shape: Shape,
        guesser: Guesser | None,
        picking: Picking,
        calibration: Calibration,
    ) -> None:
        self._rows, self._shape, self._guesser = rows, shape, guesser
        self._picking, self._calibration = picking, calibration

    def build(self, depths: Sequence[int], budget: Budget, usable: float) -> list[list[Node]]:
        """Return each row's nodes, parents first: none if its depth is -1, or else its root too.

        `usable` is the share of accepted drafts that saves a pass.
        """
        self._budget, shape = budget, self._shape
        deepest = _MAX_DEPTH if shape.size is None else shape.size
        self._depths = [min(depth, deepest) for depth in depths]
        # A batch ends when its slowest row does, so a row counts for less the further it leads.
        weights = {
            number: 0.5 ** (len(row.ahead) / _LEAD_THAT_HALVES_WEIGHT)
            for number, row in enumerate(self._rows)
            if depths[number] >= 0
        }
        budget.start_round(len(weights))
        scale = usable * len(weights) / sum(weights.values())
        roots = [Node(number, (), scale * weight) for number, weight in weights.items()]
        if self._guesser is not None:
            self._guesser.forget()
        drafts: list[Node] = []
        frontier = roots if self._could_pay(roots) else []
        while frontier := [node for node in frontier if len(node.branch) < self._depths[node.row]]:
            born = self._grow(frontier, drafts)
            drafts = sorted(drafts + born, key=lambda node: -node.gain)
            chosen = set(self._choose(drafts)[0])
            frontier = [node for node in born if node in chosen]

        trees: list[list[Node]] = [[] for _ in self._rows]
        for node in (*roots, *self._choose(drafts)[0]):
            node.index = len(trees[node.row])
            trees[node.row].append(node)
            if node.parent is not None:
                node.parent.children[node.branch[-1]] = node
        return trees

    def _could_pay(self, roots: list[Node]) -> bool:
        """In a large batch a draft costs nearly what a token does, and then looking is a loss."""
        if self._shape.size is not None or len(roots) == 1:
            return True
        hoped = [Node(root.row, (), _GOOD_CHANCE * root.gain) for root in roots]
        return self._worth(hoped) - self._worth([]) > _LEAST_GAIN * len(roots)

    def _choose(self, drafts: list[Node]) -> tuple[list[Node], float]:
        """Take the best of `drafts`, which are in order of gain, and give their worth."""
        size = self._shape.size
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
        row, branch = self._rows[node.row], node.branch
        if row.filler is not None:
            return [Node(node.row, (*branch, row.filler), node.gain, node)]
        guesses = self._guesser.known.get((node.row, branch), ()) if self._guesser else ()
        drafts, lookup = (*row.ahead, *branch), row.lookup
        recalled = (lookup.predict(drafts), lookup.hints(drafts)) if lookup else ([], [])
        node.candidates = self._calibration.weigh(guesses, *recalled, len(branch))
        return [
            Node(node.row, (*branch, token), node.gain * chance, node, source)
            for chance, token, source, _ in node.candidates[: None if self._shape.branches else 1]
        ]

    def _reachable(self, frontier: list[Node]) -> list[Node]:
        """Return the likeliest nodes at which the head could guess, and hasn't."""
        guesser, counts, nodes = self._guesser, [0] * len(self._rows), []
        for node in sorted(frontier, key=lambda node: -node.gain) if guesser else ():
            assert guesser is not None
            is_open = self._rows[node.row].filler is None and counts[node.row] < _LEVEL_WIDTH
            if is_open and (not node.branch or guesser.can_guess(node.row, node.branch)):
                counts[node.row] += 1
                nodes.append(node)
        return nodes

    def _pays(
        self, asking: list[Node], children: dict[Node, list[Node]], drafts: list[Node]
    ) -> bool:
        """Say whether a step of the head is likely to add more to the trees than it costs."""
        if self._shape.size is not None or (not asking[0].branch and self._budget.is_probe_due):
            return True
        typical = self._calibration.typical_chance
        known = drafts + [child for some in children.values() for child in some]
        hoped = [
            Node(
                node.row, (), (node.gain - sum(c.gain for c in children[node][:1])) * typical * hope
            )
            for node in asking
            for hope in _HOPES
        ]
        return self._worth(known + hoped) - self._worth(known) > self._budget.step_price

    def _worth(self, drafts: list[Node]) -> float:
        return self._choose(sorted(drafts, key=lambda node: -node.gain))[1]

    def _ask(self, nodes: list[Node]) -> None:
        if self._picking.noise is not None:  # The draws need it anyway, so it is no cost of ours.
            self._picking.noise(len(nodes[0].branch))
        guesser, start, steps = self._guesser, time.perf_counter(), 1
        assert guesser is not None
        if nodes[0].branch:
            branches: list[list[Branch]] = [[] for _ in self._rows]
            for node in nodes:
                branches[node.row].append(node.branch)
            guesser.descend(branches)
        else:
            steps = self._beam_depth(nodes) if guesser.guesses_at_once else 1
            width = _LEVEL_WIDTH if self._shape.branches else 1
            guesser.start(self._rows, self._picking, steps, width)
        self._budget.record_step((time.perf_counter() - start) / steps)

    def _beam_depth(self, roots: list[Node]) -> int:
        """Choose how many steps to run, where that must be settled before the first."""
        size, branches = self._shape
        if size is not None:
            return (
                min(size, _BEAM_DEPTHS[-1])
                if branches
                else min(size, 1 << max(self._depths).bit_length())
            )
        chance = self._calibration.typical_chance ** (0.6 if branches else 1)

        def worth(depth: int) -> float:
            levels = range(1, depth + 1)
            hoped = [Node(root.row, (), root.gain * chance**n) for root in roots for n in levels]
            return self._worth(hoped) - depth * self._budget.step_price

        return max(_BEAM_DEPTHS, key=worth)
