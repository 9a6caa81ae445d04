"""Comparing a target with the base itself, on a few tokens and along the path that decoding takes.

This is what protects users of a card, a model or a transformers release that we never ran on.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedModel

from mtp.target.interface import Target, Tree
from mtp.target.prompts import PromptBatch

# On a GPU, a prompt of over 32 tokens takes other kernels than a pass does.
_CPU_PROMPT_TOKENS, _GPU_PROMPT_TOKENS = 4, 36
_PASSES = 2  # The second replays a graph on new inputs.
# The relative error in logits that rounding explains, through some tens of layers.
_TOLERANCES = {torch.bfloat16: 0.12, torch.float16: 0.03}
_FP32_TOLERANCE = 1e-3


class NoReferenceError(Exception):
    """The base's own logits can't be had, so nothing is known of the target."""


@torch.no_grad()
def disagreement(base: PreTrainedModel, start: Callable[[PromptBatch], Target]) -> str | None:
    """Say how the target that `start` makes fails, or return None if it is right."""
    length = _CPU_PROMPT_TOKENS if base.device.type == "cpu" else _GPU_PROMPT_TOKENS
    size = base.config.get_text_config().vocab_size
    tokens = [(17 + 101 * index) % size for index in range(length + 2 * _PASSES)]
    ids = torch.tensor([tokens], device="cpu" if base.device.type == "meta" else base.device)
    expected = _reference(base, ids)[length - 1 :]
    try:
        error = float(
            (_decode(start, ids, length) - expected).norm() / expected.norm().clamp_min(1e-30)
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Compilers, drivers and models each raise their own.
        cause = str(failure).strip().partition("\n")[0]
        return f"it failed to run ({type(failure).__name__}: {cause})"
    uses_tf32 = base.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    tolerance = _TOLERANCES.get(
        torch.float16 if uses_tf32 and base.dtype.itemsize > 2 else base.dtype, _FP32_TOLERANCE
    )
    return (
        None
        if error <= tolerance
        else f"its logits differ from the base's by {error:.2g} of their size"
    )


def _reference(base: PreTrainedModel, ids: Tensor) -> Tensor:
    try:
        logits: Tensor = base(input_ids=ids, use_cache=False, return_dict=True).logits[0].float()
    except Exception as failure:  # The real call may still work, or will say why not.
        raise NoReferenceError(
            f"the base's own forward raised {type(failure).__name__}"
        ) from failure
    if not logits.isfinite().all():
        raise NoReferenceError("the base's own logits are not finite")
    return logits


def _decode(start: Callable[[PromptBatch], Target], ids: Tensor, length: int) -> Tensor:
    """Return the target's logits for `ids` [1, seq], from the last of a prompt of that length."""
    mask, tokens = torch.ones(1, length, dtype=torch.bool), ids[0].tolist()
    target = start(PromptBatch(ids[:, :length], torch.arange(length)[None], mask))
    logits = [target.read_prompt()[0].logits]
    for first in range(length, len(tokens), 2):
        # The text goes on past a wrong sibling.
        tree = Tree([tokens[first], tokens[0], tokens[first + 1]], [-1, 0, 0])
        logits.append(target.verify([tree])[0].logits[[0, 2]])
        target.keep([[0, 2]], [0])
    return torch.cat(logits).float()
