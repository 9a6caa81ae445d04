"""Lines in vLLM's log, from one tensor-parallel rank."""

import logging

from vllm.distributed import get_tensor_model_parallel_rank

_LOGGER = logging.getLogger("vllm.fused_mtp")  # Only names under "vllm" reach its handlers.


def info(message: str) -> None:
    _log(logging.INFO, message)


def warning(message: str) -> None:
    _log(logging.WARNING, f"fused-mtp: {message}")


def _log(level: int, message: str) -> None:
    # vLLM's own `info_once` speaks on the first pipeline stage, and a head is on the last.
    if get_tensor_model_parallel_rank() == 0:
        _LOGGER.log(level, message, stacklevel=3)
