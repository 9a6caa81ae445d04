"""Each pass's drafts: the likeliest paths that the proposers offer, as many as pay."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

from mtp.draft.budget import Budget
from mtp.draft.calibration import Ballot, Candidate
from mtp.draft.proposer import Branch, Expansion, Proposer, Text

if TYPE_CHECKING:
    from mtp.draft.head import AnyHead

_MAX_DEPTH = 15  # unless a chain's length is given
_LEVEL_WIDTH = 6
_BEAM_DEPTHS = (1, 2, 4, 6)  # On a GPU, each is a graph to capture.
_GOOD_CHANCE, _LEAST_GAIN = 0.8, 0.05
# What a step adds below a node, in units of its first guess's typical chance: that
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
    head: "AnyHead | None"
    size: int | None = None  # drafts in a pass; None for whatever pays
    branches: bool = True
    lookup: bool = True


class TreeBuilder:
    """Grows one pass's trees a level at a time, below the nodes that are worth sending."""

    def __init__(
        self,
        rows: Mapping[int, Text],
        drafting: Drafting,
        proposers: Sequence[Proposer],
        budget: Budget,
    ) -> None:
        self._rows, self._drafting, self._budget = rows, drafting, budget
        self._proposers = proposers

    def build(self, depths: Mapping[int, int]) -> dict[int, list[Node]]:
        """Return each row's nodes, to no more than its depth: the root, and then parents first."""
        deepest = _MAX_DEPTH if self._drafting.size is None else self._drafting.size
        self._depths = {number: min(depth, deepest) for number, depth in depths.items()}
        roots = [Node(number, (), row.guide.weight) for number, row in self._rows.items()]
        for proposer in self._proposers:
            proposer.start_round()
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
        """Return the children of nodes of one depth, having run the steps that pay."""
        children = {node: self._children(node) for node in frontier}
        for proposer in self._proposers:
            asking = self._reachable(proposer, frontier)
            if asking and self._pays(proposer, asking, children, drafts):
                self._ask(proposer, asking)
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
        text, branch, ballot = self._rows[node.row], node.branch, Ballot()
        if constraint := text.guide.constraint:
            answer = [*text.guide.tokens, *branch]
            ballot.allowed, forced = partial(constraint.allowed, answer), constraint.forced(answer)
            if forced is not None:
                return [Node(node.row, (*branch, forced), node.gain, node, "grammar")]
        for proposer in self._proposers:
            proposer.propose(node.row, text, branch, ballot)
        node.candidates = text.calibration.weigh(ballot)
        return [
            Node(node.row, (*branch, token), node.gain * chance, node, source)
            for chance, token, source, *_ in node.candidates[
                : None if self._drafting.branches else 1
            ]
        ]

    def _reachable(self, proposer: Proposer, frontier: list[Node]) -> list[Node]:
        """Return the likeliest nodes below which a step could guess."""
        counts, nodes = dict.fromkeys(self._rows, 0), []
        for node in sorted(frontier, key=lambda node: -node.gain) if proposer.step_depth else ():
            if counts[node.row] < _LEVEL_WIDTH and proposer.can_expand(node.row, node.branch):
                counts[node.row] += 1
                nodes.append(node)
        return nodes

    def _pays(
        self,
        proposer: Proposer,
        asking: list[Node],
        children: dict[Node, list[Node]],
        drafts: list[Node],
    ) -> bool:
        """Say whether a step is likely to add more to the trees than it costs."""
        if self._drafting.size is not None or (not asking[0].branch and self._budget.is_probe_due):
            return True
        known = drafts + [child for some in children.values() for child in some]
        chance = self._rows[asking[0].row].calibration.typical_chance
        hopes = *_HOPES, *(_HOPES[0] * chance**depth for depth in range(2, proposer.step_depth))
        hoped = [
            Node(node.row, (), self._room_for_step(node, children[node]) * hope)
            for node in asking
            for hope in hopes
        ]
        return self._worth(known + hoped) - self._worth(known) > self._budget.step_price

    def _room_for_step(self, node: Node, children: list[Node]) -> float:
        """Where the next token is forced, a step can still find what follows it."""
        first = next((child.gain for child in children if child.source != "grammar"), 0.0)
        return (node.gain - first) * self._rows[node.row].calibration.typical_chance

    def _worth(self, drafts: list[Node]) -> float:
        return self._choose(sorted(drafts, key=lambda node: -node.gain))[1]

    def _ask(self, proposer: Proposer, nodes: list[Node]) -> None:
        texts, places = (
            {n.row: self._rows[n.row] for n in nodes},
            [(n.row, n.branch) for n in nodes],
        )
        width = _LEVEL_WIDTH if self._drafting.branches else 1
        expansion = Expansion(texts, places, width, partial(self._beam_depth, nodes))
        self._budget.record_step(proposer.expand(expansion))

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
