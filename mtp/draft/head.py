"""The MTP head as a draft model."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

from mtp.block.graphs import Capture, capture_for
from mtp.draft.model import DraftModel, output_shape
from mtp.draft.step import FusedStep, backend_of, describe_step
from mtp.draft.stepwise import StepProposer
from mtp.head.module import Head

if TYPE_CHECKING:  # `Drafter` needs no transformers.
    from transformers import PreTrainedModel

AnyHead = Head | DraftModel  # what `mtp.load_head` gives


class MtpDraft(DraftModel):
    kind = "MTP head"

    def __init__(self, head: Head) -> None:
        self._head, self._weights = head, head.draft_weights()
        self._backend = backend_of(head)
        self.acceptance = head.config.acceptance[0] if head.config.acceptance else None

    def weights(self) -> Hashable:
        return self._weights

    def proposer(self, batch: int, trusts_kernels: bool, capture: Capture | None) -> StepProposer:
        head = self._head
        backend = self._backend if trusts_kernels or head.backend != "auto" else "torch"
        step, device = FusedStep(self._weights, backend, batch), head.output.device
        capture = (capture or capture_for(device)) if trusts_kernels else None
        return StepProposer(step, capture, self._weights.token_ids)

    def check_base(self, base: "PreTrainedModel") -> None:
        check_head(self._head, base)

    def describe(self) -> str:
        return describe_step(self._head)


def draft_model(head: AnyHead) -> DraftModel:
    """Take a `Head` as it is now."""
    return MtpDraft(head) if isinstance(head, Head) else head


def kind_of(head: AnyHead) -> str:
    return MtpDraft.kind if isinstance(head, Head) else head.kind


def check_head(head: AnyHead, base: "PreTrainedModel") -> None:
    if not isinstance(head, Head):
        head.check_base(base)
    elif (shape := output_shape(base)) and shape != head.output.shape:
        raise ValueError(
            f"the head is for a model with output matrix {list(head.output.shape)}, and this one's "
            f"is {list(shape)}; load a head for it with mtp.load_head(model)"
        )
