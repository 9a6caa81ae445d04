"""Serving a head in vLLM. vLLM finds `register` and `choose_platform` through entry points."""

import os
from importlib.metadata import entry_points

from mtp.vllm_plugin.speculation import speculative_config
from mtp.vllm_plugin.versions import trips_on_numba

__all__ = ["register", "speculative_config"]


def register() -> None:
    """Make head folders known to vLLM. The rest is imported only when one is served."""
    from transformers import AutoConfig
    from vllm import ModelRegistry

    from mtp.vllm_plugin.config import ARCHITECTURE, FusedMTPConfig

    AutoConfig.register(FusedMTPConfig.model_type, FusedMTPConfig, exist_ok=True)
    ModelRegistry.register_model(ARCHITECTURE, "mtp.vllm_plugin.model:FusedMTP")


def choose_platform() -> str | None:
    """Name ours for a CPU engine in the caller's process, unless another package brings one."""
    from vllm.platforms import cpu_platform_plugin
    from vllm.version import __version__

    is_here = os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") == "0"
    is_alone = len(entry_points(group="vllm.platform_plugins")) == 1
    if is_here and trips_on_numba(__version__) and is_alone and cpu_platform_plugin():
        return "mtp.vllm_plugin.platform.CpuPlatform"
    return None
