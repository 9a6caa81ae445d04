"""What a checkpoint's headers say about its head."""

from dataclasses import dataclass, field
from typing import Any

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.formats import FLOAT_TYPES
from mtp.checkpoint.layout import Layout, find_layout
from mtp.checkpoint.location import Repository
from mtp.checkpoint.schemes import family_of
from mtp.checkpoint.settings import folder_config
from mtp.checkpoint.shipped import pointing_to_shipped
from mtp.errors import CheckpointError


@dataclass
class Report:
    source: str
    family: str | None = None
    config: dict[str, Any] | None = None
    parameters: int = 0
    bytes: int = 0
    tensors: list[dict[str, Any]] = field(default_factory=list)
    shared: list[str] = field(default_factory=list)
    ignored: dict[str, str] = field(default_factory=dict)  # and why
    base_tensors: int = 0
    warnings: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def inspect_checkpoint(source: str, revision: str | None = None) -> Report:
    """Describe a checkpoint. What would stop its head from loading is in `problems`."""
    report = Report(source)
    try:
        checkpoint = Checkpoint(source, revision)
        report.family = family_of(checkpoint.listed, str(checkpoint.config.get("model_type")))
        with pointing_to_shipped(source):
            _describe(report, find_layout(checkpoint))
    except CheckpointError as error:
        report.problems.append(str(error))
    return report


def _describe(report: Report, layout: Layout) -> None:
    is_folder = folder_config(layout.checkpoint) is not None
    report.family = "fused-mtp head folder" if is_folder else layout.scheme.family
    report.config = layout.config.to_dict()
    report.shared = ["embeddings", "lm_head"]
    if not is_folder and not layout.scheme.owns(layout.pieces["final_gain"][0].name):
        report.shared.append("final norm (copied)")
    parameters = {piece.name: key for key, pieces in layout.pieces.items() for piece in pieces}
    for name in parameters:
        info = layout.describe(name)
        report.parameters += info.count
        report.bytes += info.count * FLOAT_TYPES[info.dtype].itemsize
    if layout.draft_vocab:
        parameters[layout.draft_vocab] = "draft_vocab"
    for name, key in parameters.items():
        info = layout.describe(name)
        stored = {"file": layout.files[name], "shape": list(info.shape), "dtype": info.dtype}
        report.tensors.append({"name": name, "parameter": key, **stored})
    report.ignored = dict.fromkeys(layout.recomputed, "computed from the config")
    report.ignored |= dict.fromkeys(layout.zero_biases, "must be zero, which loading checks")
    report.base_tensors = len(layout.files) - len(parameters) - len(report.ignored)
    report.warnings = layout.notes + _other_shards(layout, {t["file"] for t in report.tensors})


def _other_shards(layout: Layout, needed: set[str]) -> list[str]:
    """Return the faults of the local files that only the base needs."""
    faults: list[str] = []
    if not isinstance(layout.checkpoint.folder, Repository):
        for file in sorted(set(layout.files.values()) - needed):
            try:
                layout.checkpoint.header(file)
            except CheckpointError as error:
                faults.append(f"the head is whole, but the base is not: {error}")
    return faults
