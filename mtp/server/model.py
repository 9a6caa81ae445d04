"""The model that is served, with what reads its prompts and its answers."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers import AutoProcessor, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin
from transformers.models.auto.modeling_auto import MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES

from mtp.bundle.merging import merge_adapter
from mtp.checkpoint.base import token_list
from mtp.checkpoint.files import Checkpoint
from mtp.draft.loading import expecting_a_model
from mtp.errors import first_line
from mtp.generation.call import settings
from mtp.generation.models import load_narrow
from mtp.generation.override import is_bundle_hook
from mtp.model.loading import Loaded, is_gguf, load_model
from mtp.model.placement import chosen_device, move_model
from mtp.model.pretrained import stored_dtype
from mtp.model.spec import ModelSpec, hub_arguments
from mtp.server.dialects import Dialect
from mtp.target.runner import context_length


@dataclass(frozen=True)
class ServedModel:
    name: str
    base: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    processor: ProcessorMixin | None  # if it takes images, audio or video
    dialect: Dialect
    defaults: dict[str, Any]  # its generation config, with transformers' values for the rest
    special_tokens: dict[str, int]
    context: int
    vocabulary: int
    max_sequences: int  # at once


def load_served(spec: ModelSpec, name: str, max_sequences: int) -> ServedModel:
    with expecting_a_model(spec):
        (base, tokenizer), processor = _load(spec)
    if (own := vars(base).pop("generate", None)) and not is_bundle_hook(own):
        warnings.warn("The model's own custom_generate gives way to ours.", stacklevel=1)
    defaults = settings(base, {}).to_dict()
    dialect = Dialect(tokenizer, base.config.model_type, token_list(defaults["eos_token_id"]))
    added = tokenizer.added_tokens_decoder.items()
    special = {token.content: index for index, token in added if token.special}
    sizes = context_length(base), base.config.get_text_config().vocab_size, max_sequences
    return ServedModel(name, base, tokenizer, processor, dialect, defaults, special, *sizes)


def _load(spec: ModelSpec) -> tuple[Loaded, ProcessorMixin | None]:
    if spec.quantize or is_gguf(spec):
        return load_model(spec), None
    named, whole = spec.checkpoints()
    if named is not whole:
        return _load_merged(spec, whole), None
    if whole.config.get("model_type") in MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES:
        return load_model(replace(spec, multimodal=True)), _processor(whole, spec)
    return load_narrow(spec) or load_model(spec), None


def _load_merged(spec: ModelSpec, whole: Checkpoint) -> Loaded:
    """An adapter that is merged into its base can run on the fused target."""
    if spec.load_in_4bit or spec.device_map or "quantization_config" in whole.config:
        return load_model(spec)
    device = chosen_device(spec.device)
    dtype = spec.dtype or (torch.float32 if device.type == "cpu" else stored_dtype(whole))
    base, tokenizer = load_model(replace(spec, device="cpu", dtype=torch.float32))
    merge_adapter(base, dtype)
    move_model(base, device)
    return base, tokenizer


def _processor(checkpoint: Checkpoint, spec: ModelSpec) -> ProcessorMixin | None:
    try:
        processor = AutoProcessor.from_pretrained(
            checkpoint.model, trust_remote_code=spec.trust_remote_code, **hub_arguments(checkpoint)
        )
    except (ImportError, OSError, ValueError) as error:  # Most need torchvision.
        message = f"Only text is served, as the model's processor didn't load: {first_line(error)}"
        warnings.warn(message, stacklevel=1)
        return None
    return processor if isinstance(processor, ProcessorMixin) else None
