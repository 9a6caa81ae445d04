"""What a checkpoint's headers say about its head."""

from dataclasses import dataclass, field
from typing import Any

import torch

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.finding import BundledDrafterError, find_head
from mtp.checkpoint.formats import FLOAT_TYPES
from mtp.checkpoint.layout import Layout, find_layout
from mtp.checkpoint.location import Repository
from mtp.checkpoint.schemes import family_name
from mtp.checkpoint.settings import folder_config, model_type_of
from mtp.errors import CheckpointError
from mtp.head.names import BASE_NORM


@dataclass
class Report:
    source: str
    found_in: str | None = None  # differs for a bundle, an adapter, or a head that we ship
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
    kind: str | None = None  # of drafter
    facts: dict[str, Any] = field(default_factory=dict)  # of any kind but an MTP head


def inspect_checkpoint(source: str, revision: str | None = None) -> Report:
    """Describe a checkpoint. What would stop its head from loading is in `problems`."""
    report = Report(source)

    def read(checkpoint: Checkpoint) -> Layout:
        report.family = family_name(checkpoint.listed, model_type_of(checkpoint.config))
        return find_layout(checkpoint)

    try:
        _describe(report, find_head(source, revision, read))
    except BundledDrafterError:
        raise
    except CheckpointError as error:
        report.problems.append(str(error))
    return report


def _describe(report: Report, layout: Layout) -> None:
    is_folder = folder_config(layout.checkpoint) is not None
    report.family = "fused-mtp head folder" if is_folder else layout.family.name
    report.found_in = layout.checkpoint.source
    report.config = layout.config.to_dict()
    report.shared = ["embeddings", "lm_head"]
    if not is_folder and layout.family.names.final_gain == BASE_NORM:
        report.shared.append("final norm (copied)")
    parameters = {piece.name: key for key, pieces in layout.pieces.items() for piece in pieces}
    for name in parameters:
        info = layout.describe(name)
        report.parameters += info.count
        size = FLOAT_TYPES.get(info.dtype, torch.float8_e4m3fn).itemsize
        report.bytes += info.blocks[1] if info.blocks else info.count * size
    for key, pieces in layout.pieces.items():
        parameters |= {piece.scales[0]: f"{key} (scales)" for piece in pieces if piece.scales}
    if layout.draft_vocab:
        parameters[layout.draft_vocab] = "draft_vocab"
    for name, key in parameters.items():
        info = layout.describe(name)
        dtype = info.blocks[0] if info.blocks else info.dtype
        stored = {"file": layout.files[name], "shape": list(info.shape), "dtype": dtype}
        report.tensors.append({"name": name, "parameter": key, **stored})
    report.ignored = dict(layout.ignored)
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
                faults.append(f"the head is whole, but the model is not: {error}")
    return faults
