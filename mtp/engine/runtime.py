"""What outlasts an engine: one base's checks, graphs, measured costs and acceptance."""

import math
import warnings
import weakref
from weakref import WeakKeyDictionary

from transformers import Cache, PreTrainedModel

from mtp.block.graphs import Capture, GraphPool
from mtp.draft.budget import Budgets
from mtp.draft.calibration import Calibration
from mtp.draft.checks import DraftCheck
from mtp.draft.head import AnyHead
from mtp.draft.model import ModelProposer
from mtp.engine.prefix_cache import PrefixCache
from mtp.target.selection import Targets
from mtp_kernels.backend import ResolvedBackend

_LEAST_GUESSES = 96
# Of the recorded rate. That is over all positions, and a round mostly starts after a hard one.
_FAR_LESS = 0.4


class Statistics:
    """What decoding with one base and one head, or none, has measured."""

    def __init__(self) -> None:
        self.greedy, self.sampled = Calibration(), Calibration()
        self.guesses = self.right_guesses = 0  # the head's first, in greedy decoding
        self.budgets, self.proposers = Budgets(), GraphPool[ModelProposer]()
        self.check, self._has_warned = DraftCheck(), False

    def review(self, recorded: float) -> None:
        """Warn once if the head does far worse than it did when it was trained."""
        is_poor = self.right_guesses < _FAR_LESS * recorded * self.guesses
        if is_poor and self.guesses >= _LEAST_GUESSES and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The head's first guess is right {self.right_guesses / self.guesses:.0%} of the "
                f"time here, against {recorded:.0%} when it was trained. The text is unaffected. "
                "To adapt it, run `mtp train MODEL --init HEAD --data YOUR_PROMPTS --out DIR`.",
                stacklevel=1,
            )


class Runtime:
    """Holds neither its base, nor any head or cache, so those are freed when they are dropped.

    Threads may share one.
    """

    def __init__(
        self,
        backend: ResolvedBackend | None = None,
        capture: Capture | None = None,
        takes_bf16: bool = False,
        is_thorough: bool = False,
    ) -> None:
        """The arguments are those of `Targets`."""
        self.targets, self.capture = Targets(backend, capture, takes_bf16, is_thorough), capture
        self._with_heads: WeakKeyDictionary[AnyHead, Statistics] = WeakKeyDictionary()
        self._headless = Statistics()
        self._conversations: WeakKeyDictionary[Cache, PrefixCache] = WeakKeyDictionary()
        self._latest: weakref.ref[PrefixCache] | None = None

    def obstacle(self, base: PreTrainedModel) -> str | None:
        """Say why the fused target doesn't apply to the base, or return None if it does."""
        return self.targets.obstacle(base)

    def statistics(self, head: AnyHead | None) -> Statistics:
        if head is None:
            return self._headless
        return self._with_heads.get(head) or self._with_heads.setdefault(head, Statistics())

    def conversation(self, cache: Cache | None) -> PrefixCache | None:
        """Take what the call that last filled a caller's cache left with it."""
        return None if cache is None else self._conversations.pop(cache, None)

    def new_conversation(self, cache: Cache) -> PrefixCache:
        """Only the latest may copy the base's keys and values, as a caller may hold many caches."""
        if latest := self._latest and self._latest():
            latest.drop_keys()
        prefixes = self._conversations[cache] = PrefixCache(math.inf)
        self._latest = weakref.ref(prefixes)
        return prefixes


# `mtp.generate(base, None)` gives us no object of ours to keep a runtime on, and the base must stay
# as it is. An entry goes when its base does, and affects only speed.
_RUNTIMES: WeakKeyDictionary[PreTrainedModel, Runtime] = WeakKeyDictionary()


def runtime_for(base: PreTrainedModel) -> Runtime:
    return _RUNTIMES.get(base) or _RUNTIMES.setdefault(base, Runtime())
