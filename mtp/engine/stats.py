"""What a call gained, and where its time went."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

_SOURCES = ("head", "lookup", "both")
_PHASES = ("prompt", "draft", "verify", "other")


@dataclass
class Stats:
    """Counts are summed over a batch's rows, and leave out what follows a row's end."""

    new_tokens: int = 0
    passes: int = 0  # of the base, the prompt's included, once for each row that took part
    # By depth: the passes that offered a draft there, below a path that was accepted.
    drafted: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)
    drafted_by_source: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_SOURCES, 0))
    accepted_by_source: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_SOURCES, 0))
    seconds: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(_PHASES, 0.0), compare=False
    )
    target: str = ""  # "fused" or "general"
    target_reason: str = ""  # why the fused target didn't apply
    plain_reason: str = ""  # why some or all of the call was decoded plainly
    cached_tokens: int = 0  # of the prompts, which the prefix cache spared the base

    @property
    def tokens_per_pass(self) -> float:
        return self.new_tokens / self.passes


@contextmanager
def timing(stats: Stats, phase: str) -> Iterator[None]:
    """Add the block's time to `phase`, less what blocks inside it add to theirs."""
    start, counted = time.perf_counter(), sum(stats.seconds.values())
    yield
    inside = sum(stats.seconds.values()) - counted
    stats.seconds[phase] += time.perf_counter() - start - inside
