"""`mtp.load`: a model and its tokenizer, from any source."""

import os
import warnings
from typing import Literal, Unpack

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mtp.block.host import on_host
from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.location import HubOptions, check_hub_options
from mtp.checkpoint.packed import UnsupportedSchemeError, is_compressed_tensors
from mtp.checkpoint.settings import text_settings
from mtp.model.adapter import apply_adapter
from mtp.model.gguf import find_gguf, gguf_tokenizer, load_gguf
from mtp.model.placement import DeviceMap, chosen_device
from mtp.model.pretrained import empty_model, load_pretrained, pretrained_tokenizer, stored_dtype
from mtp.model.quantizing import SCHEMES, load_packed, load_quantizing
from mtp.model.saving import refuse_saving
from mtp.model.spec import ModelSpec, hub_arguments

Loaded = tuple[PreTrainedModel, PreTrainedTokenizerBase]

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json")
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def load(
    source: str | os.PathLike[str],
    quantize: Literal["int8", "int4"] | None = None,
    *,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | None = None,
    device_map: DeviceMap | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    **hub: Unpack[HubOptions],
) -> Loaded:
    """Return a transformers model, ready for inference, and its tokenizer.

    `source` is a hub id, a folder, a PEFT adapter, a GGUF file or `OWNER/REPO:Q4_K_M`. `quantize`
    rounds an unquantised checkpoint as it loads. `dtype` is that of the activations and of weights
    that aren't quantised: by default float32 on a CPU, and on a GPU the checkpoint's, or 16 bits
    for a quantised model. `device` defaults to a GPU if there is one. The other arguments, with
    `token`, `cache_dir`, `local_files_only`, `force_download` and `subfolder`, are as in
    `from_pretrained`.
    """
    check_hub_options(hub)
    if quantize not in (None, *SCHEMES):
        raise ValueError(f"quantize must be 'int8', 'int4' or None, got {quantize!r}")
    if device is not None and device_map is not None:
        raise ValueError("device and device_map both place the model; give one of them")
    known = {key: each for each in _DTYPES for key in (each, str(each).removeprefix("torch."))}
    if dtype is not None and dtype not in known:
        raise ValueError(f"dtype must be float32, bfloat16, float16 or None, got {dtype!r}")
    placing = None if dtype is None else known[dtype], device, device_map
    return load_model(
        ModelSpec(os.fspath(source), quantize, *placing, revision, trust_remote_code, hub)
    )


@on_host()
def load_model(spec: ModelSpec) -> Loaded:
    device = chosen_device(spec.device)
    if found := find_gguf(spec.source, spec.revision, **spec.hub):
        _check_gguf_options(spec)
        model, tokenizer = load_gguf(found, spec.dtype or _quantized_dtype(device), device)
        refuse_saving(model)
        return model.eval(), tokenizer
    named, whole = spec.checkpoints()
    model = _load_weights(whole, spec, device, is_adapted=named is not whole)
    # `load_head` looks for the head at this commit, which newer transformers doesn't record.
    model.config._commit_hash = hub_arguments(whole).get("revision")
    tokenizer = _tokenizer(named, whole, spec)
    if named is not whole:
        apply_adapter(model, named, len(tokenizer))
    return model.eval(), tokenizer


def load_tokenizer(spec: ModelSpec) -> PreTrainedTokenizerBase:
    if found := find_gguf(spec.source, spec.revision, **spec.hub):
        return gguf_tokenizer(found)
    return _tokenizer(*spec.checkpoints(), spec)


def load_skeleton(spec: ModelSpec) -> PreTrainedModel:
    """Build an unquantised model on the meta device, in the dtype that it would get."""
    whole = spec.checkpoints()[1]
    # The device may be one that this machine lacks.
    on_cpu = str(spec.device or chosen_device(None)).startswith("cpu")
    dtype = spec.dtype or (torch.float32 if on_cpu else stored_dtype(whole))
    return empty_model(whole, dtype, spec.trust_remote_code)


def is_gguf(spec: ModelSpec) -> bool:
    return find_gguf(spec.source, spec.revision, **spec.hub) is not None


def _load_weights(
    checkpoint: Checkpoint, spec: ModelSpec, device: torch.device, is_adapted: bool
) -> PreTrainedModel:
    if spec.quantize:
        _check_quantize_options(checkpoint, spec, is_adapted)
        return load_quantizing(_empty(checkpoint, spec, device), checkpoint, device, spec.quantize)
    if is_compressed_tensors(checkpoint.config) and not (spec.load_in_4bit or spec.multimodal):
        if is_adapted or spec.device_map is not None:
            reason = "an adapter" if is_adapted else "a device map"
        else:
            try:
                return load_packed(_empty(checkpoint, spec, device), checkpoint, device)
            except UnsupportedSchemeError as error:
                reason = str(error)
        warnings.warn(
            f"{checkpoint.source} loads through transformers, which is slower and takes more "
            f"memory: fused-mtp's kernels don't take a quantised checkpoint with {reason}.",
            stacklevel=4,
        )
    return load_pretrained(checkpoint, spec, device)


def _empty(checkpoint: Checkpoint, spec: ModelSpec, device: torch.device) -> PreTrainedModel:
    dtype = spec.dtype or _quantized_dtype(device, stored_dtype(checkpoint))
    return empty_model(checkpoint, dtype, spec.trust_remote_code)


def _quantized_dtype(device: torch.device, stored: torch.dtype | None = None) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    if stored == torch.float16:
        return torch.float16
    # Some models overflow fp16, so it is only for a GPU that has nothing better.
    lacks_bf16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(False)
    return torch.float16 if lacks_bf16 else torch.bfloat16


def _tokenizer(named: Checkpoint, whole: Checkpoint, spec: ModelSpec) -> PreTrainedTokenizerBase:
    owner = named if any(map(named.folder.has, _TOKENIZER_FILES)) else whole
    return pretrained_tokenizer(owner, spec.trust_remote_code)


def _check_gguf_options(spec: ModelSpec) -> None:
    if spec.quantize or spec.load_in_4bit:
        flag = "--quantize" if spec.quantize else "--load-in-4bit"
        raise ValueError(
            f"{spec.source} is a GGUF, which runs as it is stored; leave out {flag}, or give the "
            "model's original checkpoint"
        )
    if spec.device_map is not None:
        raise ValueError("a GGUF loads onto one device; give a device in place of the device map")


def _check_quantize_options(checkpoint: Checkpoint, spec: ModelSpec, is_adapted: bool) -> None:
    if spec.load_in_4bit:
        raise ValueError("--quantize and --load-in-4bit both quantise the model; give one of them")
    if spec.device_map is not None:
        raise ValueError("quantising loads onto one device; give a device in place of the map")
    if text_settings(checkpoint.config).get("quantization_config"):
        raise ValueError(f"{checkpoint.source} is already quantised; leave out --quantize")
    if "transformers_weights" in checkpoint.config:
        raise ValueError(
            f"--quantize reads the usual weights files, and the config of {checkpoint.source} "
            "names others in transformers_weights; save the model again with save_pretrained"
        )
    if is_adapted:
        raise ValueError(
            f"{spec.source} is an adapter, and --quantize takes a whole model; merge it first, "
            "with `mtp bundle` or PEFT's merge_and_unload"
        )
