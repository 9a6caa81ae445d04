"""One row of a batch: its text, and the logits that it has computed ahead of that."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mtp.draft.lookup import Lookup
from mtp.draft.tree import Node
from mtp.target.interface import Reading


@dataclass
class Pending:
    """The base's logits for a token that isn't chosen yet."""

    logits: Tensor
    node: Node  # that gave them
    token: int | None = None  # a forecast of the choice, which later logits assume


class Row:
    """Each pending entry holds only if those before it assumed the right tokens."""

    def __init__(self, tokens: list[int], lookup: Lookup | None) -> None:
        self.tokens, self.lookup = tokens, lookup
        self.indexed = 0  # how many of the prompt's tokens `lookup` came with
        self.pending: list[Pending] = []
        # The base's final states. The last gave the newest logits, and so on backwards.
        self.states: list[Tensor] = []
        self.states_in_head = 0  # how many of them the head holds, each with the right token
        self.filler: int | None = None  # the only token that can follow the row's end
        self.tree: list[Node] = []  # of the last pass, until `close_pass`
        self._path: list[int] = []  # the nodes of it that the row has followed
        self._stale = 0  # earlier tokens that the target has yet to forget

    @property
    def ahead(self) -> list[int]:
        """The tokens that the row assumes beyond its text."""
        return [entry.token for entry in self.pending if entry.token is not None]

    @property
    def is_settled(self) -> bool:
        return not self.pending or self.pending[-1].token is not None

    def last_tokens(self, count: int) -> list[int]:
        return (self.tokens[-count:] + self.ahead)[-count:]

    def add_prompt(self, reading: Reading) -> None:
        if self.lookup is not None:
            self.lookup.extend(self.tokens[self.indexed :])
        self.states += reading.states.unbind()
        # The head pairs a state with the next token, which a prompt of embeddings lacks.
        del self.states[: -len(self.tokens) - 1]
        self.pending, self.reading = [Pending(reading.logits[0], Node(0, (), 1.0))], reading

    def add_pass(self, tree: list[Node], reading: Reading) -> None:
        """Take the result of a pass over the row's last token and its drafts."""
        self.tree, self.reading, self._assumed = tree, reading, self.ahead
        if tree:
            self._follow(tree[0])

    def recycle(self, answers: list[int]) -> None:
        """Take the base's best token at each node of the pass, before any is confirmed."""
        if self.lookup is not None and len(self.tree) > 1:
            drafts = [(*self._assumed, *node.branch) for node in self.tree]
            self.lookup.recycle(list(zip(drafts, answers, strict=True)))

    def assume(self, index: int, token: int) -> None:
        """Set a pending entry's token, and go on to the draft that holds it, if there is one."""
        entry = self.pending[index]
        if entry.token != token:
            entry.token = token
            self.discard_from(index + 1)
            self.states_in_head = min(self.states_in_head, len(self.states) - 1)
            if self._path and token in entry.node.children:
                self._follow(entry.node.children[token])

    def confirm(self, token: int) -> None:
        """Add the token that was chosen from the first pending entry to the text."""
        self.assume(0, token)
        del self.pending[0]
        self.tokens.append(token)
        if self.lookup is not None:
            self.lookup.extend([token])

    def discard_from(self, index: int) -> None:
        if count := len(self.pending) - index:
            self._stale += max(count - len(self._path), 0)
            del self.pending[index:], self.states[-count:], self._path[-count:]

    def close_pass(self) -> tuple[list[int], int]:
        """Return the path and the stale count for the target, and let go of the pass's buffers."""
        path, stale = self._path, self._stale
        if path:
            self.states[-len(path) :] = torch.stack(self.states[-len(path) :]).unbind()
            for entry in self.pending[-len(path) :]:
                entry.logits = entry.logits.clone()
        self.tree, self._path, self._stale = [], [], 0
        return path, stale

    def finish(self) -> None:
        """Drop what the row has computed beyond its text, and the last pass's logits."""
        self.discard_from(0)
        del self.reading

    def _follow(self, node: Node) -> None:
        self.pending.append(Pending(self.reading.logits[node.index], node))
        self.states.append(self.reading.states[node.index])
        self._path.append(node.index)
