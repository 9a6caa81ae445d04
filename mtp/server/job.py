"""What passes between the thread that speaks HTTP and the one that runs the model."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mtp.engine.stats import Stats
from mtp.server.choice import Choice
from mtp.server.prompts import Prompt
from mtp.server.sampling import Settings


@dataclass(eq=False, kw_only=True)
class Task:
    """Its `results` get what the worker has for it, and then None, or an error."""

    results: asyncio.Queue[Any] = field(default_factory=asyncio.Queue)
    is_cancelled: bool = False


@dataclass(eq=False)
class Call(Task):
    """Anything else that needs the model."""

    function: Callable[[], Any]


@dataclass(eq=False)
class Job(Task):
    """One prompt to answer. Its results are each an `Update`."""

    prompt: Prompt
    settings: Settings
    choices: list[Choice]
    stats: list[Stats] = field(default_factory=list)  # of the engine, or of each `generate`
    arrival: float = field(default_factory=time.perf_counter)
    first_token: float | None = None

    @property
    def new_tokens(self) -> int:
        return sum(choice.count for choice in self.choices)

    @property
    def cached_tokens(self) -> int:
        return sum(stats.cached_tokens for stats in self.stats)
