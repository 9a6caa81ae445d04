"""A head folder's `config.json`, as vLLM needs to see it."""

from pathlib import Path
from typing import Any

import vllm
from transformers import PreTrainedConfig

from mtp.head.config import MODEL_TYPE, HeadConfig
from mtp.vllm_plugin.versions import check_version

ARCHITECTURE = "FusedMTP"

_SIZES = ("vocab_size", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")


class FusedMTPConfig(PreTrainedConfig):
    """Shows vLLM the head's sizes, but no length limit and no RoPE.

    vLLM would stop drafting at that limit, even for a target that has been extended beyond it.
    """

    model_type = MODEL_TYPE

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.model_type = "mtp"  # type: ignore[misc]  # vLLM picks its method from this.

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **options: Any) -> Any:
        """Runs before vLLM starts a worker or loads the target, so a bad head fails at once."""
        from mtp.checkpoint.reading import read_config

        check_version(vllm.__version__)
        source = options.get("name_or_path", "")
        # The revision of a head on the hub isn't known here. Its tensors are checked on loading.
        is_local = source and Path(source).is_dir()
        head = read_config(source) if is_local else HeadConfig.from_dict(config_dict)
        settings = {name: getattr(head, name) for name in _SIZES}
        settings |= {"architectures": [ARCHITECTURE], "num_hidden_layers": 1, "n_predict": 1}
        # vLLM keys its cache of compiled graphs by the config, so all of the head's is in it.
        return super().from_dict(settings | {"head": head.to_dict()}, **options)

    def standardize_rope_params(self) -> None:
        """vLLM 0.35 copies the target's RoPE overrides here. We read them from the target."""

    def validate_rope(self) -> None:
        """As `standardize_rope_params`: both would need the length limit that we leave out."""
