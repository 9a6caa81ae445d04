"""One row of a batch: its text, and the logits that it has computed ahead of that."""

from dataclasses import dataclass

from torch import Tensor

from mtp.decode.acceptance import Candidate
from mtp.decode.lookup import Lookup


@dataclass
class Pending:
    """The base's logits for a token that isn't chosen yet."""

    logits: Tensor
    token: int | None  # what later logits assume: a draft, or a forecast of the choice
    position: int  # in its pass
    candidates: list[Candidate]  # the drafts that were weighed here, likeliest first
    was_drafted: bool  # whether the first of them was sent to the base
    is_forecast: bool = False


class Row:
    """Each pending entry holds only if those before it assumed the right tokens."""

    def __init__(self, tokens: list[int], lookup: Lookup | None) -> None:
        self._tokens, self.lookup = tokens, lookup
        if lookup is not None:
            lookup.extend(tokens)
        self.pending: list[Pending] = []
        # The base's final states. The last gave the newest logits, and so on backwards.
        self.states: list[Tensor] = []
        self.states_in_head = 0  # how many of them the head holds, each with the right token
        self.stale = 0  # positions that the base's cache has yet to forget
        self.filler: int | None = None  # the only token that can follow the row's end

    @property
    def ahead(self) -> list[int]:
        """The tokens that the row assumes beyond its text."""
        return [entry.token for entry in self.pending if entry.token is not None]

    def last_tokens(self, count: int) -> list[int]:
        return (self._tokens[-count:] + self.ahead)[-count:] if count else []

    def add_prompt(self, logits: Tensor, states: Tensor) -> None:
        # The head pairs a state with the next token, which a prompt of embeddings lacks.
        self.states = list(states[-len(self._tokens) - 1 :].unbind())
        self.pending = [Pending(logits, None, 0, [], False)]

    def add_pass(
        self, logits: Tensor, states: Tensor, weighed: list[list[Candidate]], depth: int
    ) -> None:
        """Take the result of a pass over the row's last token and `depth` drafts."""
        for position in range(depth + 1):
            candidates = weighed[position] if position < len(weighed) else []
            draft = candidates[0].token if position < depth else None
            entry = Pending(logits[position], draft, position, candidates, position < depth)
            self.pending.append(entry)
            self.states.append(states[position])

    def assume(self, index: int, token: int) -> None:
        """Set a pending entry's token, and discard whatever followed from another."""
        if self.pending[index].token != token:
            self.pending[index].token = token
            self.discard_from(index + 1)
            self.states_in_head = min(self.states_in_head, len(self.states) - 1)

    def confirm(self, token: int) -> None:
        """Add the token that was chosen from the first pending entry to the text."""
        self.assume(0, token)
        del self.pending[0]
        self._tokens.append(token)
        if self.lookup is not None:
            self.lookup.extend([token])

    def discard_from(self, index: int) -> None:
        if count := len(self.pending) - index:
            del self.pending[index:], self.states[-count:]
            self.stale += count
