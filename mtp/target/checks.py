"""Comparing a target with the base itself, on a few tokens and along the path that decoding takes.

This is what protects users of a card, a model or a transformers release that we never ran on.
"""

from collections.abc import Callable

import torch
from transformers import PreTrainedModel

from mtp.target.interface import Target, Tree
from mtp.target.prompts import PromptBatch

_PROMPT_TOKENS, _PASSES = 4, 2  # The second pass replays a graph on new inputs.
# The relative error in logits that rounding explains, through some tens of layers.
_TOLERANCES = {torch.bfloat16: 0.12, torch.float16: 0.03}
_FP32_TOLERANCE = 1e-3


def disagreement(base: PreTrainedModel, start: Callable[[PromptBatch], Target]) -> str | None:
    """Say how the target that `start` makes fails, or return None if it is right."""
    try:
        error = _relative_error(base, start)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Compilers, drivers and models each raise their own.
        cause = str(failure).strip().partition("\n")[0]
        return f"it failed to run ({type(failure).__name__}: {cause})"
    uses_tf32 = base.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    tolerance = _TOLERANCES.get(
        torch.float16 if uses_tf32 and base.dtype.itemsize > 2 else base.dtype, _FP32_TOLERANCE
    )
    return None if error <= tolerance else f"its logits differ from the base's by {error:.1%}"


@torch.no_grad()
def _relative_error(base: PreTrainedModel, start: Callable[[PromptBatch], Target]) -> float:
    count, size = _PROMPT_TOKENS + 2 * _PASSES, base.config.get_text_config().vocab_size
    tokens = [(17 + 101 * index) % size for index in range(count + 1)]
    ids = torch.tensor([tokens[:count]], device=base.device)
    expected = base(input_ids=ids, use_cache=False, return_dict=True).logits[0]
    expected = expected[_PROMPT_TOKENS - 1 :].float()

    ids, mask = ids[:, :_PROMPT_TOKENS], torch.ones(1, _PROMPT_TOKENS, dtype=torch.bool)
    target = start(PromptBatch(ids, torch.arange(_PROMPT_TOKENS)[None], mask))
    logits = [target.read_prompt()[0].logits]
    for first in range(_PROMPT_TOKENS, count, 2):
        # The text goes on past a wrong sibling.
        tree = Tree([tokens[first], tokens[count], tokens[first + 1]], [-1, 0, 0])
        logits.append(target.verify([tree])[0].logits[[0, 2]])
        target.keep([[0, 2]], [0])
    return float((torch.cat(logits).float() - expected).norm() / expected.norm().clamp_min(1e-30))
