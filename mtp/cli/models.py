"""The model that we decode with, and the one that plain decoding runs on."""

import argparse
import gc
from functools import cached_property

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.schemes import head_tensors
from mtp.cli.base_model import chosen_device, load_base
from mtp.engine.engine import engine_for
from mtp.errors import CheckpointError
from mtp.target.families import FAMILIES

_HALF_TYPES = {"BF16": "bfloat16", "F16": "float16"}


class Models:
    """With no --dtype a CPU gives fp32's results, and the fused target gets them from 16 bits.

    It computes in fp32 whatever it reads. transformers doesn't, so it then needs its own model.
    """

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        narrow = load_narrow(arguments)
        self.is_narrow = narrow is not None
        self.ours, self.tokenizer = narrow or load_base(arguments)

    @cached_property
    def plain(self) -> PreTrainedModel:
        return load_base(self._arguments)[0] if self.is_narrow else self.ours

    def precision(self) -> dict[str, str]:
        """Name the precision of plain decoding, whose text ours should be, and of our weights."""
        held = str(self.ours.dtype).removeprefix("torch.")
        return {"dtype": "float32" if self.is_narrow else held, "weights_dtype": held}


def load_narrow(
    arguments: argparse.Namespace,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase] | None:
    is_chosen = arguments.dtype or arguments.load_in_4bit or arguments.device_map
    if is_chosen or chosen_device(arguments.device).type != "cpu":
        return None
    try:
        checkpoint = Checkpoint(arguments.model, arguments.revision)
        dtype = _half_type(checkpoint) if _may_be_fused(checkpoint) else None
    except (CheckpointError, OSError):  # If that stops the load too, the load explains it.
        return None
    if dtype is None:
        return None
    base, tokenizer = load_base(argparse.Namespace(**vars(arguments) | {"dtype": dtype}))
    if engine_for(base).obstacle(base) is None:
        return base, tokenizer
    del base
    gc.collect()  # Make room for the fp32 model.
    return None


def _may_be_fused(checkpoint: Checkpoint) -> bool:
    """Tell what can be told without loading. A model's own code may build on a known family."""
    config = checkpoint.config
    is_known = config.get("model_type") in FAMILIES or "auto_map" in config
    return is_known and not checkpoint.adapter and "quantization_config" not in config


def _half_type(checkpoint: Checkpoint) -> str | None:
    """Name the one 16-bit type of all of the base's tensors. The config's word may be stale."""
    if "transformers_weights" in checkpoint.config:  # It loads other files than are listed.
        return None
    heads = head_tensors(checkpoint.listed)
    listed = [(name, file) for name, file in checkpoint.listed.items() if name not in heads]
    types = {checkpoint.describe(name, file).dtype for name, file in listed}
    return _HALF_TYPES.get(types.pop()) if len(types) == 1 else None
