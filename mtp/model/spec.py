"""What to load, and how."""

from dataclasses import dataclass, field
from typing import Any

import torch

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.location import HubOptions, Repository
from mtp.checkpoint.settings import folder_config
from mtp.model.failures import require
from mtp.model.placement import DeviceMap


@dataclass(frozen=True)
class ModelSpec:
    """The arguments of `mtp.load`."""

    source: str
    quantize: str | None = None
    dtype: torch.dtype | None = None
    device: torch.device | str | None = None
    device_map: DeviceMap | None = None
    revision: str | None = None
    trust_remote_code: bool = False
    hub: HubOptions = field(default_factory=HubOptions)
    load_in_4bit: bool = False  # with bitsandbytes, which only the commands offer
    multimodal: bool = False  # with its parts for images and audio, which only the server uses

    def checkpoints(self) -> tuple[Checkpoint, Checkpoint]:
        """Return what the source names, and the whole model: for an adapter, its base."""
        named = whole = Checkpoint(self.source, self.revision, **self.hub)
        if named.is_one_file:
            raise ValueError(f"{self.source} is a file; give the model's folder")
        if head := folder_config(named):
            raise ValueError(
                f"{self.source} is a head; give it to --head, and as MODEL the one that it drafts "
                f"for: {head.base_model or 'not recorded'}"
            )
        if adapter := named.adapter:
            require("a PEFT adapter", "peft", "peft")
            name, revision = adapter["base_model_name_or_path"], adapter.get("revision")
            whole = Checkpoint(name, revision, **self.hub | {"subfolder": None})
        return named, whole


def hub_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the arguments with which transformers finds the same files at `checkpoint.model`."""
    if not isinstance(folder := checkpoint.folder, Repository):
        return {}
    given = {name: value for name, value in folder.hub.items() if value is not None}
    return given | {"revision": folder.commit}
