"""What a head takes from its base model: its shape, its identity and its two large matrices."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mtp.checkpoint.formats import FLOAT_TYPES
from mtp.checkpoint.identity import fingerprint
from mtp.checkpoint.packed import PARTS, UnsupportedSchemeError, packed_matrix
from mtp.checkpoint.settings import block_fields
from mtp.errors import CheckpointError
from mtp.head.rounding import draft_format
from mtp_kernels.compact import CompactTensor
from mtp_kernels.formats import Format
from mtp_kernels.quantized import QuantizedTensor


def end_tokens(base: PreTrainedModel) -> list[int]:
    return token_list(getattr(getattr(base, "generation_config", None), "eos_token_id", None))


def token_list(setting: int | Sequence[int] | Tensor | None) -> list[int]:
    """A setting such as `eos_token_id` may name no token, one or several."""
    return [] if setting is None else torch.as_tensor(setting, device="cpu").flatten().tolist()


def norm_layer(base: PreTrainedModel) -> nn.Module | None:
    return getattr(base.get_decoder(), "norm", None)


def shared_matrices(base: PreTrainedModel) -> tuple[Tensor, Tensor]:
    """Return the base's own embedding and output matrices, where its output layer runs.

    A matrix is copied only if the base keeps it on another device, or offloaded. A bias in the
    output layer is left out, since a draft need not be exact.
    """
    output_layer, input_layer = base.get_output_embeddings(), base.get_input_embeddings()
    if output_layer is None:
        raise CheckpointError(
            f"{type(base).__name__} has no output layer; load the model with AutoModelForCausalLM"
        )
    output = _matrix(output_layer, base.dtype)
    if getattr(input_layer, "weight", None) is getattr(output_layer, "weight", output):
        return output, output
    return _matrix(input_layer, base.dtype).to(output.device, output.dtype), output


def input_embeddings(base: PreTrainedModel) -> Tensor | None:
    """Return the matrix by which a base is known, if it can be read."""
    with suppress(CheckpointError):
        return _matrix(base.get_input_embeddings(), base.dtype)
    return None


def final_norm(base: PreTrainedModel) -> Tensor | None:
    """Return the gain of the base's last norm, if it has one under Llama's name."""
    norm = norm_layer(base)
    return None if norm is None else _parameter(norm, "weight")


def draft_format_for(base: PreTrainedModel) -> Format | None:
    """Return the format that suits most of the weights of the base's layers, if it is quantised."""
    ends = base.get_input_embeddings(), base.get_output_embeddings()
    counts: Counter[int] = Counter()
    for module in (module for module in base.modules() if module not in ends):
        for matrix in module.parameters(recurse=False):
            if isinstance(matrix, QuantizedTensor):
                counts[matrix.format.bits] += matrix.numel()
    return draft_format(counts.most_common(1)[0][0]) if counts else None


def fields_from_base(
    base: PreTrainedModel, matrices: tuple[Tensor, Tensor] | None = None
) -> dict[str, Any]:
    """Return the `HeadConfig` fields of a head whose block is shaped like the base's.

    `matrices` are its `shared_matrices`, if the caller has them already.
    """
    config = base.config.get_text_config()
    embeddings, output = matrices or shared_matrices(base)
    scale = getattr(config, "embedding_multiplier", None)
    return block_fields(config, *output.shape) | {
        "embedding_scale": float(scale or getattr(base.get_input_embeddings(), "embed_scale", 1.0)),
        "base_model": _address(base.name_or_path or ""),
        "base_fingerprint": fingerprint(embeddings),
    }


def _address(name: str) -> str:
    """Return a hub id as it is, and a path so that it is good from any other."""
    return str(Path(name).resolve()) if name and Path(name).exists() else name


def _matrix(layer: nn.Module, dtype: torch.dtype) -> Tensor:
    """transformers keeps a compressed-tensors layer packed until the model first runs."""
    parts = {name: part for name in PARTS if (part := getattr(layer, name, None)) is not None}
    if "weight_packed" not in parts or (packed := parts["weight_packed"]).is_meta:
        return _parameter(layer, "weight")
    try:
        return packed_matrix(parts, tuple(parts["weight_shape"].tolist()), dtype, packed.device)
    except UnsupportedSchemeError as error:
        raise CheckpointError(
            f"a head shares the model's embeddings and lm_head, and can't read them with {error}; "
            "load the model with CompressedTensorsConfig(dequantize=True)"
        ) from error


def _parameter(module: nn.Module, name: str) -> Tensor:
    tensor: Any = getattr(module, name, None)
    if isinstance(tensor, Tensor) and tensor.is_meta:
        tensor = _offloaded(module, tensor)
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.dtype in FLOAT_TYPES.values()
    if not (is_plain or isinstance(tensor, CompactTensor)):
        raise CheckpointError(
            f"the model's {type(module).__name__} is quantised or sharded, and a head shares the "
            "plain matrices of the embeddings and lm_head; leave those two as they are (with "
            "bitsandbytes, add 'lm_head' to llm_int8_skip_modules)"
        )
    return cast(Tensor, tensor)


def _offloaded(module: nn.Module, placeholder: Tensor) -> Tensor:
    """Fetch a parameter that accelerate brings in only while its module runs."""
    path = next(path for path, tensor in module.named_parameters() if tensor is placeholder)
    owner, _, name = path.rpartition(".")
    hook = getattr(module.get_submodule(owner), "_hf_hook", None)
    for candidate in getattr(hook, "hooks", [hook]):
        if getattr(candidate, "weights_map", None) is not None:
            stored: Tensor = candidate.weights_map[name]
            return stored.to(candidate.execution_device, placeholder.dtype)
    raise CheckpointError("the model is on the meta device; load its weights before the head")
