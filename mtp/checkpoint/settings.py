"""A head's config, from a head folder or from the config of the model that it came with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

from huggingface_hub.errors import StrictDataclassError

from mtp.checkpoint.files import Checkpoint
from mtp.errors import CheckpointError
from mtp.head.config import MODEL_TYPE, SHARED_FIELDS, HeadConfig
from mtp.head.families.family import Family
from mtp.head.folder import CONFIG_FILE

LAYER_COUNT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
_BLOCK_KEYS = (
    *SHARED_FIELDS,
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


def model_type_of(stored: Mapping[str, Any]) -> str:
    return str(text_settings(stored).get("model_type") or "")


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
        "logit_scale": setting("logit_scale", setting("lm_head_multiplier", 1.0))
        / setting("logits_scaling", 1.0),
        "logit_cap": setting("final_logit_softcapping", None),
    }


def native_fields(source: str, config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """Return the fields of a head that is shaped like the blocks of a model with this config."""
    # Imported here because it takes seconds, and a head folder needs none of it.
    from transformers import AutoConfig

    stored = text_settings(config)
    if "hidden_size" not in stored:
        raise CheckpointError(
            f"{source} has no {CONFIG_FILE} with the model's sizes; "
            "put the model's own beside the weights"
        )
    model_type, own_keys = family.model_types[0], family.block.keys if family.block else ()
    # The family's class knows its defaults and RoPE's older spellings, and runs no remote code.
    with blaming(f"{source}: {CONFIG_FILE}"):
        given = {key: deepcopy(stored[key]) for key in (*_BLOCK_KEYS, *own_keys) if key in stored}
        model = AutoConfig.for_model(model_type, **given)
        fields = block_fields(model, model.vocab_size, model.hidden_size)
    # Its axes for images coincide on text, which is all that a head reads.
    rope = {k: v for k, v in fields["rope_parameters"].items() if not k.startswith("mrope_")}
    own = {"model_type": model_type} | {key: getattr(model, key) for key in own_keys}
    return fields | {"rope_parameters": rope, "block_config": own if family.block else None}
