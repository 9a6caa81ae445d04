"""What a user asks of a run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    tokens: int | None  # None: as many as the data and the time allow
    epochs: int
    seed: int
    data: tuple[str, ...] = ()
    init: str | None = None
    # The rest may change when a run resumes.
    server: str | None = None
    server_model: str | None = None
    max_state_bytes: float = float("inf")
    deadline: float = float("inf")  # on the clock of time.monotonic
