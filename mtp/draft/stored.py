"""A drafter's files, before they meet a base."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

from transformers import PreTrainedModel

from mtp.checkpoint.files import Checkpoint
from mtp.draft.model import DraftModel
from mtp_kernels.backend import Backend


class StoredDrafter(ABC):
    """Making one reads configs and headers, and no weights."""

    kind: ClassVar[str]  # as users know it
    checkpoint: Checkpoint

    @classmethod
    @abstractmethod
    def recognise(cls, checkpoint: Checkpoint) -> Self | None:
        """Return None for another kind. Raise `CheckpointError` for a variant that is unknown."""

    @abstractmethod
    def load(self, base: PreTrainedModel, backend: Backend, draft_vocab: int | None) -> DraftModel:
        """Raise `CheckpointError` if it is for another base. See `mtp.load_head`."""

    @abstractmethod
    def mismatch(self, layers: int, vocabulary: int, hidden: int) -> str | None:
        """Say why it can't draft for a base of those sizes, with the remedy."""

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """Describe it for `mtp inspect`, in values that JSON takes."""

    @abstractmethod
    def vllm_method(self) -> dict[str, Any]:
        """Return vLLM's own `speculative_config` for it, without its `model`."""
