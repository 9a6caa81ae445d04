"""What one call asks of the engine."""

from dataclasses import dataclass

from mtp.engine.sequences import Sequences
from mtp.engine.stats import Stats
from mtp.head.module import Head
from mtp.target.prompts import PromptBatch


@dataclass(frozen=True)
class Drafting:
    head: Head | None
    size: int | None = None  # drafts in a pass; None for whatever pays
    branches: bool = True
    lookup: bool = True


@dataclass(frozen=True)
class Request:
    drafting: Drafting
    prompt: PromptBatch
    sequences: Sequences
    fills_cache: bool  # whether to leave the prompt's cache as plain decoding would
    stats: Stats
