"""A transformers config for a GGUF."""

from collections.abc import Mapping
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig

from mtp.checkpoint.gguf.file import GgufFile
from mtp.model.gguf.vocabulary import Vocabulary


def build_config(file: GgufFile, settings: Mapping[str, Any], name: str) -> PreTrainedConfig:
    ids = _token_ids(file, settings["vocab_size"])
    try:
        config: PreTrainedConfig = AutoConfig.for_model(**settings, **ids, name_or_path=name)
    except (ValueError, StrictDataclassError) as error:
        reason = " ".join(str(error).split())
        raise file.invalid(f"transformers refuses its settings ({reason})") from error
    return config


def _token_ids(file: GgufFile, rows: int) -> dict[str, Any]:
    vocabulary = Vocabulary(file)
    if len(vocabulary.tokens) > rows:
        raise file.invalid(f"it has {len(vocabulary.tokens)} tokens, and embeddings for {rows}")
    ends = vocabulary.end_ids()
    return {
        "bos_token_id": vocabulary.id_of("bos"),
        "eos_token_id": ends[0] if len(ends) == 1 else ends or None,
        "pad_token_id": vocabulary.id_of("padding"),
    }
