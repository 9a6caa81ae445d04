"""The engine of one base: all that outlasts a call."""

from collections.abc import Iterator
from contextlib import ExitStack
from weakref import WeakKeyDictionary

from transformers import Cache, PreTrainedModel

from mtp.block.graphs import Capture
from mtp.draft.step import path_of
from mtp.engine.carryover import Carryover
from mtp.engine.experience import Experience
from mtp.engine.request import Request
from mtp.engine.rounds import Rounds
from mtp.head.module import Head
from mtp.target.selection import Targets
from mtp.target.spare import Turn
from mtp_kernels.backend import Path


class Engine:
    """Owns the targets, the drafters, their graphs and measured costs. Threads may share one.

    It holds neither its base, nor any head or cache, so that those are freed when they are dropped.
    """

    def __init__(self, path: Path | None = None, capture: Capture | None = None) -> None:
        """By default, the target's kernels and all graphs are those of the base's device."""
        self._targets, self._capture = Targets(path, capture), capture
        self._with_heads: WeakKeyDictionary[Head, Experience] = WeakKeyDictionary()
        self._headless = Experience()
        self._carried: WeakKeyDictionary[Cache, Carryover] = WeakKeyDictionary()

    def obstacle(self, base: PreTrainedModel) -> str | None:
        """Say why the fused target doesn't apply to the base, or return None if it does."""
        return self._targets.obstacle(base)

    def decode(self, base: PreTrainedModel, request: Request) -> Iterator[list[list[int]]]:
        """Extend the request's sequences, and yield the tokens [count, batch] of each pass.

        An `UndraftableError` comes before the sequences or the cache have changed.
        """
        drafting, prompt, stats = request.drafting, request.prompt, request.stats
        head = None if drafting.size == 0 else drafting.head
        experience, cache = self._experience(drafting.head), prompt.cache
        earlier = None if cache is None else self._carried.pop(cache, None)
        earlier = earlier if earlier and earlier.applies_to(prompt) else None
        later = Carryover() if request.fills_cache else None
        turn, start = Turn(earlier, later), request.sequences.ids.shape[1]
        with ExitStack() as stack:
            opened = self._targets.open(base, prompt, request.sequences.room, turn)
            target, stats.target_reason = stack.enter_context(opened)
            stats.target, guesser, has_head_cache = target.name, None, False
            if head is not None:
                is_unsafe = head.backend == "auto" and self._targets.has_failed
                path = "torch" if is_unsafe else path_of(head)
                lent = experience.guesser(head, path, self._capture, len(prompt.mask), turn)
                guesser, has_head_cache = stack.enter_context(lent)
            rows = request.new_rows(base.config.get_text_config().vocab_size)
            if earlier is not None:
                earlier.hand_over(prompt, rows, has_head_cache)
            has_graphs = self._capture is not None or base.device.type not in ("cpu", "meta")
            yield from Rounds(request, rows, target, guesser, experience, has_graphs).run()
        if head is not None and head.config.acceptance:
            experience.scorecard.review(head.config.acceptance[0])
        if later is not None and cache is not None:
            later.record(prompt, rows, request.sequences.ids.shape[1] - start)
            self._carried[cache] = later

    def _experience(self, head: Head | None) -> Experience:
        if head is None:
            return self._headless
        return self._with_heads.get(head) or self._with_heads.setdefault(head, Experience())


# `mtp.generate(base, None)` gives us no object of ours to keep an engine on, and the base must stay
# as it is. An entry goes when its base does, and affects only speed.
_ENGINES: WeakKeyDictionary[PreTrainedModel, Engine] = WeakKeyDictionary()


def engine_for(base: PreTrainedModel) -> Engine:
    return _ENGINES.get(base) or _ENGINES.setdefault(base, Engine())
