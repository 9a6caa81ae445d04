"""A head's config, from a head folder or from the config of the model that it came with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.schemes import NamingScheme
from mtp.errors import CheckpointError
from mtp.head.config import MODEL_TYPE, HeadConfig
from mtp.head.folder import CONFIG_FILE

LAYER_COUNT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_BLOCK_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
    "rms_norm_eps",
    "rope_parameters",
    "rope_scaling",
    "rope_theta",
    "partial_rotary_factor",
)


@contextmanager
def blaming(where: str) -> Iterator[None]:
    """Report a bad value as a fault of the file that it came from."""
    try:
        yield
    except CheckpointError:
        raise
    except (ArithmeticError, KeyError, StrictDataclassError, TypeError, ValueError) as error:
        raise CheckpointError(f"{where}: {' '.join(str(error).split())}") from error


def text_settings(stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the language model's part of a `config.json`."""
    inner = stored.get("text_config")
    return {**stored, **inner} if isinstance(inner, Mapping) else stored


def declared_layers(stored: Mapping[str, Any]) -> Any:
    """Return the number of head layers that a model's config promises."""
    return next(filter(None, map(text_settings(stored).get, LAYER_COUNT_KEYS)), 0)


def folder_config(checkpoint: Checkpoint) -> HeadConfig | None:
    """Return a head folder's config, or `None` for any other checkpoint."""
    if checkpoint.config.get("model_type") != MODEL_TYPE:
        return None
    with blaming(f"{checkpoint.source}: {CONFIG_FILE}"):
        return HeadConfig.from_dict(checkpoint.config)


def block_fields(config: Any, vocab_size: int, hidden_size: int) -> dict[str, Any]:
    """Return the `HeadConfig` fields that follow from a transformers config.

    Where the layers differ in shape, the first one's counts.
    """
    if getattr(config, "is_heterogeneous", False):
        config = config.per_layer_config[0]

    def setting(name: str, default: Any) -> Any:
        value = getattr(config, name, None) or default
        return value[0] if isinstance(value, list | tuple) else value

    heads = setting("num_attention_heads", 1)
    return {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": setting("intermediate_size", 3 * hidden_size),
        "num_attention_heads": heads,
        "num_key_value_heads": setting("num_key_value_heads", heads),
        "head_dim": setting("head_dim", hidden_size // heads),
        "max_position_embeddings": setting("max_position_embeddings", 131072),
        "rms_norm_eps": setting("rms_norm_eps", 1e-5),
        "rope_parameters": dict(setting("rope_parameters", {})),
        "logit_scale": setting("logit_scale", 1.0) / setting("logits_scaling", 1.0),
        "logit_cap": setting("final_logit_softcapping", None),
    }


def native_fields(checkpoint: Checkpoint, scheme: NamingScheme) -> dict[str, Any]:
    """Return the fields of a head that is shaped like the blocks of its own checkpoint."""
    # Imported here because it takes seconds, and a head folder needs none of it.
    from transformers import AutoConfig

    stored = text_settings(checkpoint.config)
    if "hidden_size" not in stored:
        raise CheckpointError(
            f"{checkpoint.source} has no {CONFIG_FILE} with the model's sizes; "
            "put the model's own beside the weights"
        )
    # The family's class knows its defaults and RoPE's older spellings, and runs no remote code.
    with blaming(f"{checkpoint.source}: {CONFIG_FILE}"):
        given = {key: stored[key] for key in _BLOCK_KEYS if key in stored}
        config = AutoConfig.for_model(scheme.model_types[0], **given)
        return block_fields(config, config.vocab_size, config.hidden_size)
