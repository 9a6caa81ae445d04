"""A GGUF's MTP head, shown as the checkpoint that it was converted from would hold it."""

from collections.abc import Iterator

from torch import Tensor

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.formats import TensorInfo
from mtp.checkpoint.gguf.file import GgufFile
from mtp.checkpoint.gguf.header import StoredTensor
from mtp.checkpoint.gguf.parameters import Parameters, in_block, renamed
from mtp.checkpoint.gguf.tensors import is_float
from mtp.checkpoint.location import Folder
from mtp.head.families import FAMILIES
from mtp.head.families.family import Family
from mtp.head.names import BASE_NORM

_REPEATED = ("nextn.embed_tokens.weight", "nextn.shared_head_head.weight")  # of the base's


def family_for(model_type: str) -> Family | None:
    """Return the family of the heads that such models come with."""
    return next((family for family in FAMILIES if model_type in family.model_types), None)


class GgufCheckpoint(Checkpoint):
    """The base's tensors keep llama.cpp's names, so that nothing takes them for the head's."""

    def __init__(self, file: GgufFile, source: str, base_address: str) -> None:
        self.source, self.model, self.address = source, base_address, base_address
        self.folder, self.is_one_file = Folder(file.path.parent), True
        self._parameters = Parameters(file)
        settings, first = self._parameters.settings, file.base_layers
        family = family_for(settings["model_type"])
        if family is None or family.names.final_gain == BASE_NORM:
            raise file.unsupported(f"it has a head that is unknown for {settings['model_type']}")
        self._tensors: dict[str, StoredTensor] = {}
        for stored in self._parameters.tensors.values():
            is_heads = in_block(stored.name)[0] >= first
            self._tensors |= self._named(stored, family) if is_heads else {stored.name: stored}
        self.config = settings | {family.layer_count_key: file.size(".block_count") - first}
        self.adapter, self.entry_file = None, file.path.name
        self.listed = {name: stored.path.name for name, stored in self._tensors.items()}

    def unlisted(self) -> list[tuple[str, str]]:
        return []

    def is_one_shard(self) -> bool:
        return False

    def is_mlx(self, file: str) -> bool:
        return False

    def header(self, file: str) -> dict[str, TensorInfo]:
        return {name: self.describe(name, file) for name, at in self.listed.items() if at == file}

    def describe(self, name: str, file: str) -> TensorInfo:
        stored = self._tensors[name]
        if is_float(stored):
            return TensorInfo(stored.shape, stored.type)
        # fp16 is finer than any quantised type.
        return TensorInfo(stored.shape, "F16", (stored.type, stored.nbytes))

    def read(self, name: str, file: str) -> Tensor:
        return self._parameters.floats(self._tensors[name])

    def _named(self, stored: StoredTensor, family: Family) -> dict[str, StoredTensor]:
        (number, own), names = in_block(stored.name), family.names
        if own in _REPEATED:
            return {stored.name: stored}
        first = 0 if names.follows_base_layers else self._parameters.settings["num_hidden_layers"]
        originals = {theirs: ours for ours, theirs in self._parameters.layer_names.items()}
        name = {
            "nextn.enorm.weight": names.embed_gain,
            "nextn.hnorm.weight": names.hidden_gain,
            "nextn.eh_proj.weight": names.projection,
            "nextn.shared_head_norm.weight": names.final_gain,
        }.get(own, names.block + (renamed(own, originals) or own))
        name = name.replace("{layer}", str(number - first))
        if ".experts." in name:
            return dict(_by_expert(name, stored))
        return {name: stored.as_matrix() if name.endswith("_gate.weight") else stored}


def _by_expert(name: str, stack: StoredTensor) -> Iterator[tuple[str, StoredTensor]]:
    """Part a stack, so that only one expert's matrix is decoded at a time."""
    owner, _, module = name.rpartition(".")
    parts = ("gate_proj", "up_proj") if module == "gate_up_proj" else (module,)
    for expert in range(stack.shape[0]):
        matrix = stack.part(stack.name, expert, expert + 1).as_matrix()
        rows = matrix.shape[0] // len(parts)
        for place, part in enumerate(parts):
            own = matrix.part(stack.name, place * rows, (place + 1) * rows)
            yield f"{owner}.{expert}.{part}.weight", own
