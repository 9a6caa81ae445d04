"""Each pass's drafts: from the head and from lookup, as deep as asked or as pays."""

import math
import time
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mtp.decode.acceptance import AcceptanceRecord, Candidate
from mtp.decode.chain import Sampler
from mtp.decode.depth import MAX_DRAFTS, DepthControl
from mtp.decode.drafter import Drafter, drafting_mode
from mtp.decode.lookup import Match
from mtp.decode.row import Row

_CHAIN_LENGTHS = (1, 2, 4, 6)  # On a GPU, each is a graph to capture.
_TRUSTED_MATCH = 8  # The head seldom corrects a match this long, so it isn't asked.
_LEAD_THAT_HALVES_WEIGHT = 3

Guess = tuple[int, float]  # the head's token and confidence


class Plan:
    """One row's drafts for a pass."""

    def __init__(self, row: Row, room: int) -> None:
        """`room` is the most drafts that the row may have, or -1 if it sits the pass out."""
        self.row, self.room = row, room
        self.weighed: list[list[Candidate]] = []  # at each position, likeliest first
        self.depth = 0  # how many of those positions are sent
        self.follows_head = row.filler is None
        self.reach = 1.0  # the chance that all its drafts are accepted

    @property
    def drafts(self) -> list[int]:
        return [candidates[0].token for candidates in self.weighed[: self.depth]]

    def match(self) -> Match | None:
        lookup = self.row.lookup
        return lookup.predict(self.row.ahead + self.drafts) if lookup else None

    def extend(self, record: AcceptanceRecord, guess: Guess | None, match: Match | None) -> None:
        """Take the likelier source's token, if either has one."""
        guess = guess if self.follows_head else None
        filler = self.row.filler
        candidates = record.candidates(guess, match) if filler is None else [_certain(filler)]
        if not candidates:
            self.room, self.reach = self.depth, 0.0
            return
        # The head's later drafts would follow a token that isn't sent.
        self.follows_head = guess is not None and candidates[0].token == guess[0]
        self.weighed.append(candidates)
        self.depth += 1
        self.reach *= candidates[0].chance


def _certain(token: int) -> Candidate:
    return Candidate(token, 1.0, ("filler", -1, 0))


class Proposer:
    """Follows one batch. The depth is `fixed_depth`, or with `None`, what pays."""

    def __init__(
        self,
        drafter: Drafter,
        device: torch.device,
        fixed_depth: int | None,
        record: AcceptanceRecord,
        sampler: Sampler | None,
    ) -> None:
        self._drafter, self._device, self._fixed_depth = drafter, device, fixed_depth
        self._record, self._sampler = record, sampler
        self._states_in_head: list[int] = []
        self._warned = False

    def propose(self, plans: list[Plan], control: DepthControl, usable: float) -> None:
        """Fill each row's plan. `usable` is the share of accepted drafts that saves a pass."""
        with drafting_mode(self._device):
            chances = self._draft(plans, control, usable)
        if self._fixed_depth is None:
            depth = control.best_depth(chances)
            for plan in plans:
                plan.depth = min(plan.depth, depth)

    def _draft(self, plans: list[Plan], control: DepthControl, usable: float) -> list[float]:
        """Return the chance that each further position moves the batch on."""
        fixed, typical = self._fixed_depth, self._record.typical_chance
        whole = self._drafter.drafts_whole_chains
        steps = max(_CHAIN_LENGTHS) if fixed is None else fixed
        if whole and fixed is None:
            steps = control.best_chain(typical, _CHAIN_LENGTHS)
        limit = min(max(plan.room for plan in plans), MAX_DRAFTS if fixed is None else fixed)
        # A batch ends when its slowest row does, so a row counts for less the further it leads.
        weights = {p: 0.5 ** (len(p.row.pending) / _LEAD_THAT_HALVES_WEIGHT) for p in plans}
        reach = sum(weight for plan, weight in weights.items() if plan.room >= 0)
        head = self._guesses(plans, steps, control)
        chances: list[float] = []
        for position in range(limit):
            matches = {plan: plan.match() for plan in plans if plan.room > position}
            asking = [match for plan, match in matches.items() if plan.follows_head]
            if fixed is not None or (whole and position):
                pays = True
            elif all(match and match.length >= _TRUSTED_MATCH for match in asking):
                pays = False
            elif position:
                pays = control.worth_drafting(chances, typical, min(limit, steps))
            else:
                pays = control.worth_starting(typical * usable)
            guesses = next(head, {}) if asking and pays else {}
            for plan, match in matches.items():
                plan.extend(self._record, guesses.get(plan), match)
            further = sum(weights[plan] * plan.reach for plan in matches)
            if not any(plan.depth > position for plan in matches):
                break
            chances.append(further / reach * (1.0 if position else usable) if reach else 0.0)
            reach = further
        return chances

    def _guesses(
        self, plans: list[Plan], steps: int, control: DepthControl
    ) -> Iterator[dict[Plan, Guess]]:
        """Yield the head's guesses, position by position. Nothing runs until one is asked for."""
        whole = self._drafter.drafts_whole_chains
        tokens, states, mask = self._unread_entries(plans)
        start = time.perf_counter()
        chain = self._drafter.propose_lazily(tokens, states, steps, mask, self._sampler)
        if whole:
            control.record_draft((time.perf_counter() - start) / steps)
        start = time.perf_counter()
        for guesses in chain:
            if not whole:
                control.record_draft(time.perf_counter() - start)
            pairs = zip(plans, guesses, strict=True)
            yield {plan: guess for plan, guess in pairs if plan.room > 0 and self._is_sound(guess)}
            start = time.perf_counter()

    def _unread_entries(self, plans: list[Plan]) -> tuple[Tensor, Tensor, Tensor | None]:
        """Collect what the rows have gained since the head last ran."""
        rows = [plan.row for plan in plans]
        still_right = [row.states_in_head for row in rows]
        if self._states_in_head and still_right != self._states_in_head:
            self._drafter.truncate(still_right)
        tokens, states = [], []
        for row in rows:
            unread = row.states[row.states_in_head :]
            tokens.append(torch.tensor(row.last_tokens(len(unread)), dtype=torch.long))
            states.append(torch.stack(unread) if unread else row.states[0][None][:0])
            row.states_in_head = len(row.states)
        self._states_in_head = [row.states_in_head for row in rows]
        counts = torch.tensor([len(ids) for ids in tokens])
        mask = torch.arange(int(counts.max())) < counts[:, None]
        return (
            pad_sequence(tokens, batch_first=True).to(self._device),
            pad_sequence(states, batch_first=True).to(self._device),
            None if mask.all() else mask.to(self._device),
        )

    def _is_sound(self, guess: Guess) -> bool:
        is_finite = math.isfinite(guess[1])
        if not (is_finite or self._warned):
            self._warned = True
            warnings.warn(
                "The head's logits are not finite, so its drafts are skipped. The text is "
                "unaffected. If the model is in float16, load it in bfloat16.",
                stacklevel=1,
            )
        return is_finite
