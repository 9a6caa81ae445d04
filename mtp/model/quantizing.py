"""A checkpoint's matrices as quantised ones: rounded as they load, or stored packed."""

import re
import warnings
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.formats import FLOAT_TYPES
from mtp.checkpoint.packed import PARTS, UnsupportedSchemeError, check_scheme, packed_matrix
from mtp.checkpoint.settings import blaming
from mtp.errors import CheckpointError
from mtp.model.slots import Slot, find_slots
from mtp.model.streaming import UnevenExpertsError, assemble, kept_in_half, release_freed_memory
from mtp_kernels.compact import CompactTensor, stored
from mtp_kernels.formats import CHUNK, FORMATS, Format
from mtp_kernels.quantize import quantize_blocks
from mtp_kernels.quantized import QuantizedTensor


class Scheme(NamedTuple):
    layers: Format
    vocabulary: Format  # for the embeddings and the output layer


# On SmolLM2-135M, Q4_1 is no closer than Q4_0, and 4-bit embeddings add a quarter to the KL
# divergence. A search for each scale takes off a tenth, and more than doubles the time to load.
SCHEMES = {
    "int8": Scheme(FORMATS["Q8_0"], FORMATS["Q8_0"]),
    "int4": Scheme(FORMATS["Q4_0"], FORMATS["Q8_0"]),
}
# It is small, and rounding it would change which experts run.
_ROUTER = re.compile(r"\b(?:router|gate|shared_expert_gate)\b")
_NOTABLE_SHARE = 0.1  # of the weights, if they are left unquantised


def load_quantizing(
    empty: PreTrainedModel, checkpoint: Checkpoint, device: torch.device, scheme: str
) -> PreTrainedModel:
    slots = find_slots(empty, list(checkpoint.listed))
    matrices: dict[str, CompactTensor] = {}
    for name, slot in slots.items():
        if slot is None or not _fits(checkpoint, name, slot):
            continue
        matrix = checkpoint.read(name, checkpoint.listed[name]).flatten(0, -2)
        if slot.shape[-1] % CHUNK == 0 and not _ROUTER.search(slot.path):
            format = SCHEMES[scheme].vocabulary if slot.is_vocabulary else SCHEMES[scheme].layers
            with blaming(f"{checkpoint.source}: tensor {name!r}"):
                rounded = quantize_blocks(matrix.to(device), format)
            matrices[name] = QuantizedTensor(rounded.contents, format, len(matrix), empty.dtype)
            release_freed_memory()
        elif (half := kept_in_half(matrix, empty.dtype, device)) is not None:
            matrices[name] = half
    model = assemble(empty, checkpoint, slots, matrices, device)
    _warn_of_floats(model, checkpoint.source)
    return model


def load_packed(
    empty: PreTrainedModel, checkpoint: Checkpoint, device: torch.device
) -> PreTrainedModel:
    """Load a compressed-tensors checkpoint, or raise `UnsupportedSchemeError`."""
    check_scheme(checkpoint.config)
    listed = checkpoint.listed
    packed = {name.removesuffix("_packed") for name in listed if name.endswith(".weight_packed")}
    others = [name for name in listed if name.rpartition(".")[2] not in PARTS]
    slots = find_slots(empty, [*sorted(packed), *others])
    if any(slot is None or len(slot.shape) > 2 for n, slot in slots.items() if n in packed):
        raise UnsupportedSchemeError(
            "packed layers that are neither nn.Linear nor a usual expert's"
        )
    matrices: dict[str, CompactTensor] = {}
    for name, slot in slots.items():
        if slot and name in packed:
            names = {part: name.removesuffix("weight") + part for part in PARTS}
            parts = {p: checkpoint.read(n, listed[n]) for p, n in names.items() if n in listed}
            try:
                matrices[name] = packed_matrix(parts, slot.shape, empty.dtype, device)
            except UnsupportedSchemeError:
                raise
            except CheckpointError as error:
                raise CheckpointError(f"{checkpoint.source}: {slot.path}: {error}") from error
            release_freed_memory()
        elif slot and _fits(checkpoint, name, slot):
            half = kept_in_half(checkpoint.read(name, listed[name]), empty.dtype, device)
            if half is not None:
                matrices[name] = half
    try:
        return assemble(empty, checkpoint, slots, matrices, device)
    except UnevenExpertsError as error:
        raise UnsupportedSchemeError("experts of one layer that differ in their scheme") from error


def _fits(checkpoint: Checkpoint, name: str, slot: Slot) -> bool:
    """A matrix that doesn't is left to transformers, which explains the fault."""
    info = checkpoint.describe(name, checkpoint.listed[name])
    return info.shape == slot.shape and info.dtype in FLOAT_TYPES


def _warn_of_floats(model: PreTrainedModel, source: str) -> None:
    floats = {n: p for n, p in model.named_parameters() if not isinstance(p, QuantizedTensor)}
    share = sum(p.numel() for p in floats.values()) / model.num_parameters()
    if share > _NOTABLE_SHARE:
        size = sum(stored(p).nbytes for p in floats.values())
        largest = max(floats, key=lambda name: floats[name].numel())
        warnings.warn(
            f"{share:.0%} of the weights of {source} stay unquantised, in {size / 1e9:.2g} GB, "
            f"such as {largest}. Only embeddings, nn.Linear layers and SwiGLU experts are "
            f"quantised, and only with a multiple of {CHUNK} inputs.",
            stacklevel=5,
        )
