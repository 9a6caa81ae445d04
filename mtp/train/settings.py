"""What a user asks of a run."""

import math
from dataclasses import dataclass, field

from mtp.train.recipe import Recipe


@dataclass(frozen=True)
class Settings:
    tokens: int | None  # None: as many as the data and the time allow
    epochs: int
    seed: int
    data: tuple[str, ...] = ()
    init: str | None = None
    recipe: Recipe = field(default_factory=Recipe)  # unless the run has begun with another
    # The rest may change when a run resumes.
    server: str | None = None
    server_model: str | None = None
    max_state_bytes: float = math.inf
    deadline: float = math.inf  # on the clock of time.monotonic
    # If the deadline cuts the corpus short, it ends the training too, whatever `epochs` is.
    fills_time: bool = False
