"""One growing text, and its way down the tree of a pass."""

import torch
from torch import Tensor

from mtp.draft.calibration import Calibration
from mtp.draft.lookup import Lookup
from mtp.draft.proposer import Guide
from mtp.draft.tree import Node
from mtp.engine.prefix_cache import Prefix
from mtp.target.interface import ModelOutput


class Sequence:
    """Its target holds all of its tokens but the last, which is the root of its next tree."""

    calibration: Calibration

    def __init__(self, tokens: list[int], guide: Guide) -> None:
        self.tokens, self.guide = tokens, guide
        self.lookup: Lookup | None = None
        self.prefix: Prefix | None = None  # that it started from
        # The base's states. The last gave the newest token, and so on backwards.
        self.states: list[Tensor] = []
        self.observed = 0  # how many of them the head holds, each with the right token
        self.is_decoding = False  # from the end of its prompt, until it needs no more passes
        self.tree: list[Node] = []
        self.node: Node | None = None  # of that, whose logits choose the next token
        self._path: list[Node] = []  # the nodes that have been chosen from
        self._stale = 0  # tokens of earlier passes that the target has yet to forget

    @property
    def logits(self) -> Tensor:
        assert self.node is not None
        return self.output.logits[self.node.index]

    @property
    def predicted(self) -> int:
        """The token that its request has predicted from those logits."""
        assert self.node is not None
        return self._predicted[self.node.index]

    def take_prompt(self, output: ModelOutput) -> None:
        self.states += output.states.unbind()
        # The head pairs a state with the next token, which a prompt of embeddings lacks.
        del self.states[: -len(self.tokens) - 1]
        self.take_pass([Node(0, (), 1.0)], output)
        self.is_decoding, self._is_prompt = True, True

    def take_pass(self, tree: list[Node], output: ModelOutput) -> None:
        self.tree, self.node, self.output, self._is_prompt = tree, tree[0], output, False

    def take_predictions(self, tokens: list[int]) -> None:
        """Take a token for each node. Those after rejected drafts are hints for later."""
        self._predicted = tokens
        if self.lookup is not None and len(tokens) > 1:
            self.lookup.catch_up(self.tokens)  # It isn't asked for a token that a grammar forces.
            self.lookup.recycle([(n.branch, t) for n, t in zip(self.tree, tokens, strict=True)])

    def append(self, token: int) -> None:
        """Add the token that was chosen at `node`, and go on to the draft that holds it, if any."""
        assert self.node is not None
        if not self._is_prompt:
            self._path.append(self.node)
            self.states.append(self.output.states[self.node.index])
        self.tokens.append(token)
        self.node = self.node.children.get(token)

    def rewind(self, count: int, last: int) -> None:
        """Take that many tokens back, and make the one before them `last`."""
        if count:
            self._stale += max(count - len(self._path), 0)
            del self.tokens[-count:], self.states[-count:], self._path[-count:]
        self.tokens[-1], self.node = last, None
        self.observed = min(self.observed, len(self.states) - 1)
        if self.lookup is not None:
            self.lookup.rewind(self.tokens, len(self.tokens) - 1)

    def close_pass(self) -> tuple[list[Node], int]:
        """Return the path and the stale count for the target, and let go of the pass's buffers."""
        path, stale = self._path, self._stale
        if len(path) == 1:
            self.states[-1] = self.states[-1].clone()
        elif path:
            self.states[-len(path) :] = torch.stack(self.states[-len(path) :]).unbind()
        if self.tree:
            del self.output
        self.tree, self.node, self._path, self._stale = [], None, [], 0
        return path, stale
