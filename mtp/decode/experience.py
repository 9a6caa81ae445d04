"""What a head keeps from one call to the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast
from weakref import WeakKeyDictionary, proxy

from transformers import PreTrainedModel

from mtp.decode.acceptance import AcceptanceRecord
from mtp.decode.chain import prepared_step
from mtp.decode.depth import DepthControl
from mtp.decode.drafter import Drafter
from mtp.head.module import Head
from mtp_kernels.cpu_linear import LinearTuner

# What a draft adds to a pass over one row, until it has been measured.
_CPU_COST_PER_DRAFT, _GPU_COST_PER_DRAFT = 0.11, 0.02


class Experience:
    """What earlier calls measured for one head with one base."""

    def __init__(self, is_cpu: bool) -> None:
        self.tuner = LinearTuner()
        self.greedy, self.sampled = AcceptanceRecord(), AcceptanceRecord()
        self._cost_per_draft = _CPU_COST_PER_DRAFT if is_cpu else _GPU_COST_PER_DRAFT
        self._controls: dict[int, DepthControl] = {}

    def control(self, rows: int) -> DepthControl:
        """Return the control for passes over about this many rows."""
        size = 1 << (rows - 1).bit_length()
        if size not in self._controls:
            self._controls[size] = DepthControl(min(self._cost_per_draft * size**0.5, 0.9))
        return self._controls[size]


def experience_of(head: Head, base: PreTrainedModel) -> Experience:
    known = head.memo.setdefault("bases", WeakKeyDictionary())
    experience: Experience = known.setdefault(base, Experience(base.device.type == "cpu"))
    return experience


@contextmanager
def borrowed_drafter(head: Head) -> Iterator[Drafter]:
    """Reuse the last call's drafter, and with it its CUDA graphs. A failed call returns none."""
    drafter = head.memo.pop("idle_drafter", None)
    if drafter is None or drafter.step is not prepared_step(head):
        drafter = Drafter(cast(Head, proxy(head)))  # The head will own it: avoid a cycle.
    yield drafter
    drafter.reset()
    head.memo["idle_drafter"] = drafter
