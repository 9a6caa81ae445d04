"""transformers' own loops, for a call that is plain from start to end."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from transformers.generation.utils import GENERATION_MODES_MAPPING

from mtp.engine.stats import Stats


def run_stock_loop(
    base: Any, input_ids: Tensor, arguments: Mapping[str, Any], prepared: Mapping[str, Any]
) -> Any:
    """Call the loop that `generate` would have. `arguments` are the caller's own."""
    config = prepared["generation_config"]
    mode = config.get_generation_mode(arguments.get("assistant_model"))
    loop = getattr(type(base), GENERATION_MODES_MAPPING[mode], None)
    if loop is None:
        raise ValueError(
            f"transformers fetches {mode.value.replace('_', ' ')} as a custom loop, and takes only "
            "one; leave the decoder out of this call"
        )
    given = {name: value for name, value in arguments.items() if value is not None}
    base._validate_generation_mode(mode, config, given)
    taken = {name: given[name] for name in inspect.signature(loop).parameters if name in given}
    return loop(base, input_ids, **taken | dict(prepared))


def count_plainly(stats: Stats, result: Any, prompt: Tensor | None, config: Any) -> None:
    """Count a pass for each token that `generate` added to the prompt, up to a row's end token."""
    ids = getattr(result, "sequences", result)
    if not torch.is_tensor(ids) or ids.ndim != 2:
        return  # A model's own `generate` may return anything.
    new = ids if prompt is None else ids[:, prompt.shape[1] :]
    ends = torch.tensor([] if config.eos_token_id is None else config.eos_token_id)
    is_end = torch.isin(new.cpu(), ends).long()
    stats.new_tokens = stats.passes = int((is_end.cumsum(1) == is_end).sum())
