"""A ready `speculative_config`. Needs no vLLM."""

import os
import sys
from contextlib import redirect_stdout
from importlib.util import find_spec
from typing import Any

from mtp.limits import MAX_DRAFT_TOKENS
from mtp.vllm_plugin.schedule import CPU_SCHEDULE, with_schedule
from mtp.vllm_plugin.versions import has_speculators

DEFAULT_DRAFTS = 3


def speculative_config(
    model: str, head: str | os.PathLike[str] | None = None, num_draft_tokens: int | None = None
) -> dict[str, Any]:
    """Return vLLM's `speculative_config` for `head`, or else for `model`'s own or ours for it.

    Without `num_draft_tokens`, that is 3, or follows the load if the installed vLLM is for a CPU.
    Other kinds than an MTP head get vLLM's own method, and the depth that they were made for.
    """
    from mtp.checkpoint.layout import Layout
    from mtp.draft.loading import expecting_a_model, find_drafter
    from mtp.model.spec import ModelSpec
    from mtp.vllm_plugin.folder import head_folder
    from mtp.vllm_plugin.own_methods import own_method

    drafts = DEFAULT_DRAFTS if num_draft_tokens is None else num_draft_tokens
    if type(drafts) is not int or not 1 <= drafts <= MAX_DRAFT_TOKENS:
        raise ValueError(
            f"num_draft_tokens must be 1 or more, up to {MAX_DRAFT_TOKENS}, got {drafts!r}"
        )
    base = ModelSpec(os.fspath(model))
    with expecting_a_model(base):
        found = find_drafter(base, head)
    if not isinstance(found, Layout):
        method = own_method(found, base)
        if num_draft_tokens or "num_speculative_tokens" not in method:
            method["num_speculative_tokens"] = drafts
        return method
    config = {
        "method": "mtp",
        "model": head_folder(found, head or model),
        "num_speculative_tokens": drafts,
    }
    if find_spec("vllm") is None:
        return config
    with redirect_stdout(sys.stderr):  # vLLM logs as it is imported, and our caller may print JSON.
        import vllm
        from vllm.platforms import current_platform

        is_cpu = current_platform.is_cpu()
    if not has_speculators(vllm.__version__):  # Ours takes the fused argmax without being told.
        config["use_local_argmax_reduction"] = True
    return with_schedule(config, CPU_SCHEDULE) if is_cpu and num_draft_tokens is None else config
