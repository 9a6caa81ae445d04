"""Serving a head in vLLM. vLLM finds `register` through an entry point."""

from mtp.vllm_plugin.speculation import speculative_config

__all__ = ["register", "speculative_config"]


def register() -> None:
    """Make head folders known to vLLM. The rest is imported only when one is served."""
    from transformers import AutoConfig
    from vllm import ModelRegistry

    from mtp.vllm_plugin.config import ARCHITECTURE, FusedMTPConfig

    AutoConfig.register(FusedMTPConfig.model_type, FusedMTPConfig, exist_ok=True)
    ModelRegistry.register_model(ARCHITECTURE, "mtp.vllm_plugin.model:FusedMTP")
