"""Comparing a target with the base itself, on a few tokens and along the path that decoding takes.

This is what protects users of a card, a model or a transformers release that we never ran on.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from mtp.errors import first_line
from mtp.model.linear import is_quantized
from mtp.target.interface import Target, Tree, UndraftableError, prefill
from mtp.target.prompts import PromptBatch
from mtp.target.runner import cache_name, input_device, takes_positions
from mtp.target.view import eager_view

# On a GPU, a prompt of over 32 tokens takes other fused kernels than a pass does.
_SHORT_PROMPT, _LONG_PROMPT = 4, 36
_STEPS = 5
# The relative error in logits that rounding explains, through some tens of layers.
_TOLERANCES = {torch.bfloat16: 0.12, torch.float16: 0.03}
_FP32_TOLERANCE = 1e-3
_QUANTIZED_TOLERANCE = 0.08


class NoReferenceError(UndraftableError):
    """The base's own logits can't be had, so nothing is known of the target."""


def tolerance(base: PreTrainedModel) -> float:
    kind, dtype = input_device(base).type, base.dtype
    if torch.is_autocast_enabled(kind):
        dtype = torch.get_autocast_dtype(kind)
    elif kind == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        dtype = dtype if dtype.itemsize == 2 else torch.float16
    least = _QUANTIZED_TOLERANCE if kind == "cpu" and is_quantized(base) else _FP32_TOLERANCE
    return max(_TOLERANCES.get(dtype, 0), least)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Some bases rule tokens out with logits of minus infinity, or nearly that."""
    actual, expected = (logits.float().where(expected > -1e4, 0) for logits in (actual, expected))
    return float((actual - expected).norm() / expected.norm().clamp_min(1e-30))


@dataclass(frozen=True)
class Trial:
    """Made-up texts, and the base's own logits for them from the end of the prompt."""

    LONGEST = 16

    prompt: PromptBatch
    following: list[list[int]]
    expected: Tensor  # [batch, 1 + _STEPS, vocabulary]
    tolerance: float
    passes: int = 2  # The second replays a graph on new inputs, and further ones have one token.

    @classmethod
    def at_once(cls, base: PreTrainedModel, text: int = 0) -> Self:
        """For a base that is known to run its family's stock code, one pass will do."""
        length = _SHORT_PROMPT if base.device.type == "cpu" else _LONG_PROMPT
        ids, mask, positions = _texts(base, 1, length, text)
        with _reference():
            logits = base(input_ids=ids, use_cache=False, return_dict=True).logits[:, length - 1 :]
        prompt = PromptBatch(ids[:, :length], positions[:, :length], mask[:, :length].cpu())
        return cls(prompt, ids[:, length:].tolist(), _finite(logits), tolerance(base))

    @classmethod
    def stepwise(cls, base: PreTrainedModel, batch: int, planes: Tensor | None) -> Self:
        """Feed any other base as `generate` does, a token at a time."""
        length, name = _SHORT_PROMPT, cache_name(base)
        model: Any = eager_view(base)
        ids, mask, positions = _texts(base, batch, length)
        is_placed = takes_positions(base)
        planes = None if planes is None else planes.new_zeros(len(planes), batch, 1)
        given = positions if planes is None else positions + planes.to(ids.device)
        cache = DynamicCache(config=base.config)
        steps: list[Tensor] = []
        with _reference():
            for end in range(length, length + _STEPS + 1):
                inputs: dict[str, Any] = {"attention_mask": mask[:, :end].long(), name: cache}
                inputs |= {"position_ids": given[..., :end]} if is_placed else {}
                inputs |= {"next_sequence_length": 1} if steps else {"is_first_iteration": True}
                inputs = model.prepare_inputs_for_generation(ids[:, :end], use_cache=True, **inputs)
                steps.append(model(**inputs, return_dict=True).logits[:, -1])
        first = positions[:, :length] if is_placed else None
        prompt = PromptBatch(ids[:, :length], first, mask[:, :length].cpu(), planes=planes)
        expected = _finite(torch.stack(steps, 1))
        # The same kernels run on both sides, so less is explained than for the fused target.
        limit = tolerance(base)
        limit = limit / 5 if limit == _FP32_TOLERANCE else limit
        return cls(prompt, ids[:, length:].tolist(), expected, limit, passes=4)

    @torch.no_grad()
    def disagreement(self, start: Callable[[PromptBatch], Target], trees: bool) -> str | None:
        """Say how the target that `start` makes fails, or return None if it is right."""
        try:
            actual, expected = zip(*self._decode(start(self.prompt), trees), strict=True)
            error = relative_error(torch.cat(actual), torch.cat(expected))
        except (torch.OutOfMemoryError, UndraftableError):
            raise
        except Exception as failure:  # Compilers, drivers and models each raise their own.
            return f"it failed to run ({type(failure).__name__}: {first_line(failure)})"
        if error <= self.tolerance:
            return None
        return f"its logits differ from the base's by {error:.2g} of their size"

    def _decode(self, target: Target, trees: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the target's logits with the base's. Rows accept unlike numbers of drafts."""
        target.add(self.prompt, self.LONGEST)
        for output, expected in zip(prefill(target), self.expected, strict=True):
            yield output.logits.clone(), expected[:1]
        done = [0] * len(self.following)
        for turn in range(self.passes):
            # The text goes on past a wrong sibling, or a wrong draft follows it.
            right, parents = ([0, 2], [-1, 0, 0]) if trees and not turn else ([0, 1], [-1, 0, 1])
            if turn >= 2:
                right, parents = [0], [-1]
            drafts = []
            for tokens, first in zip(self.following, done, strict=True):
                nodes = dict(zip(right, tokens[first:], strict=False))
                drafts.append(
                    Tree([nodes.get(n, tokens[-1]) for n in range(len(parents))], parents)
                )
            for row, output in target.forward(dict(enumerate(drafts)), {}).items():
                yield output.logits[right], self.expected[row, done[row] + 1 :][: len(right)]
            paths = [right[: len(right) - (row + turn) % 2] for row in range(len(done))]
            target.commit(dict(enumerate(paths)), {})
            done = [count + len(path) for count, path in zip(done, paths, strict=True)]


def _texts(
    base: PreTrainedModel, batch: int, length: int, text: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """Return ids, a mask and positions. Every second row is padded."""
    rows, columns = torch.arange(batch)[:, None], torch.arange(length + _STEPS)
    ids = (17 + 101 * columns + 37 * (rows + text)) % base.config.get_text_config().vocab_size
    mask = (columns >= rows % 2).to(input_device(base))
    return ids.to(mask.device), mask, (mask.cumsum(1) - 1).clamp_min(0)


@contextmanager
def _reference() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except Exception as failure:  # The real call may still work, or will say why not.
        raise NoReferenceError(
            f"the base's own forward raised {type(failure).__name__} on made-up tokens"
        ) from failure


def _finite(logits: Tensor) -> Tensor:
    if not logits.amax(-1).isfinite().all():
        raise NoReferenceError("the base's own logits are not finite")
    return logits.float()
