"""The plugin's keys in vLLM's `additional_config`, and what they come to in this engine."""

from importlib import import_module
from typing import Any

import torch
import vllm
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.triton_utils import HAS_TRITON

from mtp.vllm_plugin import log
from mtp.vllm_plugin.versions import has_speculators
from mtp_kernels.backend import ResolvedBackend, resolve_backend

BACKEND_KEY, LOOKUP_KEY = "fused_mtp_backend", "fused_mtp_lookup"


def option(vllm_config: VllmConfig, key: str, default: Any) -> Any:
    extra = vllm_config.additional_config
    return extra.get(key, default) if isinstance(extra, dict) else default


def check_keys(vllm_config: VllmConfig) -> None:
    extra = vllm_config.additional_config
    for key in extra if isinstance(extra, dict) else ():
        if key.startswith("fused_mtp") and key not in (BACKEND_KEY, LOOKUP_KEY):
            log.warning(f"{key} is ignored: the keys are {BACKEND_KEY} and {LOOKUP_KEY}.")


def backend_of(vllm_config: VllmConfig) -> ResolvedBackend:
    """Call this in a worker, which is then past the search that `platform.py` tells of."""
    like = torch.empty(0, device=vllm_config.device_config.device)
    asked = option(vllm_config, BACKEND_KEY, "auto")
    if spares_numba(vllm_config):
        return "torch"
    if like.is_cpu and asked in ("auto", "cpu"):
        import_module("numba")
    backend = resolve_backend(asked, like)
    if backend == "triton":
        # A graph out of vLLM's cache refers to these, without the Python that registers them.
        for name in ("concat", "linear", "residual", "swiglu"):
            import_module(f"mtp_kernels.triton_ops.{name}")
    return backend


def spares_numba(vllm_config: VllmConfig) -> bool:
    """Say whether "auto" leaves out the CPU kernels, for the sake of the process's next engine.

    That takes an engine in the caller's process, without the platform in `platform.py`.
    """
    return (
        option(vllm_config, BACKEND_KEY, "auto") == "auto"
        and vllm_config.device_config.device_type == "cpu"
        and not HAS_TRITON
        and not getattr(type(current_platform), "allows_numba", False)
        and vllm_config.parallel_config.distributed_executor_backend in ("uni", "external_launcher")
    )


def lookup_obstacle(vllm_config: VllmConfig) -> str | None:
    """Say why the head drafts alone, or return None if lookup drafts beside it."""
    wanted = option(vllm_config, LOOKUP_KEY, True)
    if not isinstance(wanted, bool):
        raise ValueError(f"{LOOKUP_KEY} must be true or false, got {wanted!r}")
    if not wanted:
        return f"{LOOKUP_KEY} is false"
    if not has_speculators(vllm.__version__):
        return "lookup needs vLLM 0.35"
    if option(vllm_config, BACKEND_KEY, "auto") == "torch" or not HAS_TRITON:
        return "lookup is a Triton kernel"
    if reads_draft_logits(vllm_config):
        return "vLLM verifies these drafts by the head's logits"
    return None


def reads_draft_logits(vllm_config: VllmConfig) -> bool:
    speculative = vllm_config.speculative_config
    return bool(
        speculative.draft_sample_method == "probabilistic"
        or speculative.enable_adaptive_verification
    )
