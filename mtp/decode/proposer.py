"""Each pass's drafts: from the head and from lookup, as deep as asked or as pays."""

import math
import time
import warnings
from collections.abc import Iterator

from torch import Tensor

from mtp.decode.acceptance import AcceptanceRecord, Candidate
from mtp.decode.depth import MAX_DRAFTS, DepthControl
from mtp.decode.drafter import Drafter, drafting_mode
from mtp.decode.lookup import Lookup

_CHAIN_LENGTHS = (1, 2, 4, 6)  # On a GPU, each is a graph to capture.


class Proposer:
    """Follows one text. The depth is `fixed_depth`, or with `None`, what `control` chooses."""

    def __init__(
        self,
        drafter: Drafter,
        lookup: Lookup | None,
        fixed_depth: int | None,
        control: DepthControl,
        record: AcceptanceRecord,
    ) -> None:
        self._drafter, self._lookup, self._fixed_depth = drafter, lookup, fixed_depth
        self._control, self._record = control, record
        self._considered: list[list[Candidate]] = []
        self._warned = False

    def propose(self, next_token_ids: Tensor, base_hidden: Tensor, room: int) -> list[int]:
        """Take the newly verified entries, and return at most `room` drafts."""
        fixed, whole = self._fixed_depth, self._drafter.drafts_whole_chains
        if fixed == 0:
            return []
        steps = fixed or max(_CHAIN_LENGTHS)
        if whole and not fixed:
            steps = self._control.best_chain(self._record.typical_chance, _CHAIN_LENGTHS)
        with drafting_mode(base_hidden.device):
            start = time.perf_counter()
            head = self._drafter.propose_lazily(next_token_ids, base_hidden, steps)
            if whole:
                self._control.record_draft((time.perf_counter() - start) / steps)
            lazy_steps = 0 if whole or fixed else steps
            drafts, chances = self._merge(head, min(room, fixed or MAX_DRAFTS), lazy_steps)
        return drafts if fixed else drafts[: self._control.best_depth(chances)]

    def _merge(
        self, head: Iterator[tuple[int, float]] | None, limit: int, lazy_steps: int
    ) -> tuple[list[int], list[float]]:
        """Take the likelier source at each position. Of `lazy_steps`, run only those that pay."""
        drafts: list[int] = []
        chances: list[float] = []
        self._considered = []
        while len(drafts) < limit:
            match = self._lookup.predict(drafts) if self._lookup else None
            # The first draft is always made, so that the record of the head stays current.
            if head and drafts and lazy_steps:
                typical, reach = self._record.typical_chance, min(limit, lazy_steps)
                head = head if self._control.worth_drafting(chances, typical, reach) else None
            guess = self._next_guess(head) if head else None
            candidates = self._record.candidates(guess, match)
            if not candidates:
                break
            if guess is None or candidates[0].token != guess[0]:
                head = None  # Its later drafts would follow a token that isn't sent.
            self._considered.append(candidates)
            drafts.append(candidates[0].token)
            chances.append(candidates[0].chance)
        return drafts, chances

    def observe(self, tokens: list[int]) -> None:
        """Take the tokens that the text gained, and learn from the drafts that they judge."""
        for candidates, token in zip(self._considered, tokens, strict=False):
            for candidate in candidates:
                self._record.record(candidate, token)
        if self._lookup:
            self._lookup.extend(tokens)

    def _next_guess(self, head: Iterator[tuple[int, float]]) -> tuple[int, float] | None:
        start = time.perf_counter()
        guess = next(head, None)
        if guess is None:
            return None
        if not self._drafter.drafts_whole_chains:
            self._control.record_draft(time.perf_counter() - start)
        if math.isfinite(guess[1]):
            return guess
        if not self._warned:
            self._warned = True
            warnings.warn(
                "The head's logits are not finite, so its drafts are skipped. The text is "
                "unaffected. If the model is in float16, load it in bfloat16.",
                stacklevel=1,
            )
        return None
