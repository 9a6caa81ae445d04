"""The engine of one base: all that outlasts a call."""

from collections.abc import Iterator
from contextlib import ExitStack
from weakref import WeakKeyDictionary

from transformers import PreTrainedModel

from mtp.block.graphs import Capture
from mtp.draft.step import path_of
from mtp.engine.experience import Experience
from mtp.engine.request import Request
from mtp.engine.rounds import Rounds
from mtp.head.module import Head
from mtp.target.selection import Targets
from mtp_kernels.backend import Path


class Engine:
    """Owns the targets, the drafters, their graphs and measured costs. Threads may share one.

    It holds neither its base nor any head, so that those are freed when their owner drops them.
    """

    def __init__(self, path: Path | None = None, capture: Capture | None = None) -> None:
        """By default, the target's kernels and all graphs are those of the base's device."""
        self._targets, self._capture = Targets(path, capture), capture
        self._with_heads: WeakKeyDictionary[Head, Experience] = WeakKeyDictionary()
        self._headless = Experience()

    def obstacle(self, base: PreTrainedModel) -> str | None:
        """Say why the fused target doesn't apply to the base, or return None if it does."""
        return self._targets.obstacle(base)

    def decode(self, base: PreTrainedModel, request: Request) -> Iterator[list[list[int]]]:
        """Complete the request's sequences, and yield the tokens [count, batch] of each pass."""
        drafting, prompt, stats = request.drafting, request.prompt, request.stats
        head = None if drafting.size == 0 else drafting.head
        experience = self._headless
        if drafting.head is not None:
            experience = self._with_heads.setdefault(drafting.head, Experience())
        wants_trees = drafting.branches and drafting.size not in (0, 1)
        with ExitStack() as stack:
            opened = self._targets.open(base, prompt, request.sequences.room, wants_trees)
            target, stats.target_reason = stack.enter_context(opened)
            stats.target, guesser = target.name, None
            if head is not None:
                is_unsafe = head.backend == "auto" and self._targets.has_failed
                path = "torch" if is_unsafe else path_of(head)
                lent = experience.guesser(head, path, self._capture, len(prompt.mask))
                guesser = stack.enter_context(lent)
            has_graphs = self._capture is not None or base.device.type != "cpu"
            yield from Rounds(request, target, guesser, experience, has_graphs).run()


# `mtp.generate(base, None)` gives us no object of ours to keep an engine on, and the base must stay
# as it is. An entry goes when its base does, and affects only speed.
_ENGINES: WeakKeyDictionary[PreTrainedModel, Engine] = WeakKeyDictionary()


def engine_for(base: PreTrainedModel) -> Engine:
    return _ENGINES.setdefault(base, Engine())
