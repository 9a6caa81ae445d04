"""What `mtp inspect` says of any kind of drafter."""

from contextlib import suppress

from mtp.checkpoint.finding import BundledDrafterError
from mtp.checkpoint.report import Report, inspect_checkpoint
from mtp.draft.head import MtpDraft
from mtp.draft.loading import bundled_drafter, published_drafter
from mtp.draft.stored_model import StoredModel
from mtp.errors import CheckpointError
from mtp.model.spec import ModelSpec


def inspect_drafter(source: str, revision: str | None = None) -> Report:
    """A model without a head keeps that as its problem: it drafts only for a larger one."""
    try:
        if stored := published_drafter(source, revision):
            return Report(source, source, kind=stored.kind, facts=stored.facts())
        try:
            report = inspect_checkpoint(source, revision)
        except BundledDrafterError as error:
            carried = bundled_drafter(error.folder)
            return Report(source, str(error.folder), kind=carried.kind, facts=carried.facts())
    except CheckpointError as error:
        return Report(source, problems=[str(error)])
    if report.config is not None:
        report.kind = MtpDraft.kind
    elif report.family is None and (
        model := StoredModel.find(ModelSpec(source, revision=revision))
    ):
        with suppress(ValueError):  # transformers doesn't know it.
            report.facts, report.kind = model.facts(), model.kind
    return report
