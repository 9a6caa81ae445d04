"""fp32's results from a checkpoint's 16-bit weights, which the fused target gives on a CPU."""

import gc
import re
from collections.abc import Callable
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from mtp.block.families import family_of
from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.schemes import head_tensors
from mtp.errors import CheckpointError
from mtp.model.loading import Loaded, load_model
from mtp.model.placement import chosen_device
from mtp.model.slots import model_keys
from mtp.model.spec import ModelSpec

_HALF_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
# Routers, and parts of gated delta layers. Both targets take these in fp32 in a 16-bit model.
_MAY_BE_WIDE = re.compile(
    r"\.(?:mlp\.gate\.weight|e_score_correction_bias|linear_attn\.(?:A_log|dt_bias|norm\.weight))$"
)


def load_if_fused(spec: ModelSpec, is_fused: Callable[[PreTrainedModel], bool]) -> Loaded | None:
    """Load the model in 16 bits, if no precision was chosen and the fused target takes it.

    That computes in fp32 whatever it reads. transformers doesn't, so it needs its own model.
    """
    is_chosen = spec.dtype or spec.quantize or spec.load_in_4bit or spec.device_map
    if is_chosen or chosen_device(spec.device).type != "cpu":
        return None
    try:
        checkpoint = Checkpoint(spec.source, spec.revision, **spec.hub)
        dtype = _half_type(checkpoint) if _may_be_fused(checkpoint) else None
    except (CheckpointError, OSError):  # If that stops the load too, the load explains it.
        return None
    if dtype is None:
        return None
    base, tokenizer = load_model(replace(spec, dtype=dtype))
    _restore_wide(base, checkpoint)
    if is_fused(base):
        return base, tokenizer
    del base
    gc.collect()  # Make room for the fp32 model.
    return None


def _may_be_fused(checkpoint: Checkpoint) -> bool:
    """Tell what can be told without loading. A model's own code may build on a known family."""
    config = checkpoint.config
    is_known = family_of(str(config.get("model_type"))) is not None or "auto_map" in config
    return is_known and not checkpoint.adapter and "quantization_config" not in config


def _wide_tensors(checkpoint: Checkpoint) -> list[str]:
    names = filter(_MAY_BE_WIDE.search, checkpoint.listed)
    return [n for n in names if checkpoint.describe(n, checkpoint.listed[n]).dtype == "F32"]


def _restore_wide(base: PreTrainedModel, checkpoint: Checkpoint) -> None:
    """transformers has rounded most of them."""
    held = base.state_dict(keep_vars=True)
    for name, (key, _) in model_keys(base, _wide_tensors(checkpoint)).items():
        held[key].data = checkpoint.read(name, checkpoint.listed[name]).clone()


def _half_type(checkpoint: Checkpoint) -> torch.dtype | None:
    """Name the one 16-bit type of the base's other tensors. The config's word may be stale."""
    if "transformers_weights" in checkpoint.config:  # It loads other files than are listed.
        return None
    others = {*head_tensors(checkpoint.listed), *_wide_tensors(checkpoint)}
    listed = [(name, file) for name, file in checkpoint.listed.items() if name not in others]
    types = {checkpoint.describe(name, file).dtype for name, file in listed}
    return _HALF_TYPES.get(types.pop()) if len(types) == 1 else None
