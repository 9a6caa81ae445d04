"""Multi-token prediction: the same text from a language model, sooner."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mtp.errors import CheckpointError

if TYPE_CHECKING:
    from mtp.draft.drafter import Drafter
    from mtp.draft.loading import load_head
    from mtp.generation.api import decoder, generate
    from mtp.generation.override import enable
    from mtp.grammar.grammar import Grammar
    from mtp.head.config import HeadConfig
    from mtp.head.module import Head
    from mtp.head.vocabulary import count_draft_vocab
    from mtp.model.loading import load

__all__ = [
    "CheckpointError",
    "Drafter",
    "Grammar",
    "Head",
    "HeadConfig",
    "count_draft_vocab",
    "decoder",
    "enable",
    "generate",
    "load",
    "load_head",
]

# Imported on first use, so that `mtp --help` doesn't wait for torch.
_MODULES = {
    "Drafter": "mtp.draft.drafter",
    "Grammar": "mtp.grammar.grammar",
    "Head": "mtp.head.module",
    "HeadConfig": "mtp.head.config",
    "count_draft_vocab": "mtp.head.vocabulary",
    "decoder": "mtp.generation.api",
    "enable": "mtp.generation.override",
    "generate": "mtp.generation.api",
    "load": "mtp.model.loading",
    "load_head": "mtp.draft.loading",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'mtp' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
