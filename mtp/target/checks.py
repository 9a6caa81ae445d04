"""Comparing a target with the base itself, on a few tokens and along the path that decoding takes.

This is what protects users of a card, a model or a transformers release that we never ran on.

Rounding alone can send a token to another expert, so a base with experts or recurrent layers needs
to match on only one of a few texts.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel

from mtp.block.cache import GRANULE
from mtp.errors import describe_failure
from mtp.model.linear import is_quantized
from mtp.target.interface import Target, Tree, UndraftableError, prefill
from mtp.target.prompts import PromptBatch
from mtp.target.runner import (
    cache_name,
    context_length,
    input_device,
    rope_switches,
    takes_positions,
)
from mtp.target.view import eager_view

_STEPS = 5
# The relative error in logits that rounding explains, through some tens of layers.
_TOLERANCES = {torch.bfloat16: 0.12, torch.float16: 0.03}
_FP32_TOLERANCE = 1e-3
_QUANTIZED_TOLERANCE = 0.08
_MOST_ROUNDING = 4  # tolerances, for the most sensitive base


class Shape(NamedTuple):
    """The sizes of a trial's passes."""

    prompt: int = 4
    width: int = 3  # of its trees
    batch: int = 1
    granule: int = GRANULE  # of its cache


# A CPU runs the same code at any size. A GPU chooses its kernels' tiles by a pass's rows, has a
# graph for each width up to 64, and shares out attention unless the cache is short or the pass
# large. Each shape is judged alone, as one wrong row would be lost among many right ones.
ONE_SHAPE = (Shape(),)
EVERY_SHAPE = (
    *(Shape(), Shape(24, 1), Shape(72, 2), Shape(136, 1, batch=4), Shape(4, 64, batch=3)),
    *(Shape(width=width) for width in (8, 16, 32, 64, 72)),
    *(Shape(granule=128), Shape(72, 1, granule=128), Shape(width=72, granule=128)),
)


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
    width: int = 3
    passes: int = 2  # The second replays a graph on new inputs, and further ones have one token.

    @classmethod
    def at_once(cls, base: PreTrainedModel, text: int = 0, shape: Shape = ONE_SHAPE[0]) -> Self:
        """For a base that is known to run its family's stock code, one pass will do."""
        longest = min([context_length(base), *rope_switches(base).values()]) - _STEPS - 1
        length = max(min(shape.prompt, longest), 1)
        ids, mask, positions = _texts(base, shape.batch, length, text)
        with _reference():
            output = base(
                input_ids=ids, use_cache=False, return_dict=True, logits_to_keep=_STEPS + 1
            )
        prompt = PromptBatch(ids[:, :length], positions[:, :length], mask[:, :length].cpu())
        expected = _finite(output.logits)
        return cls(prompt, ids[:, length:].tolist(), expected, tolerance(base), shape.width)

    def allowing_for(self, base: PreTrainedModel) -> Self:
        """Allow twice what the base's own logits move when its inputs' last bits do.

        In a deep mixture of experts, that sends a few tokens of any text to other experts.
        """
        ids = self.prompt.inputs
        with _reference():
            ids = torch.cat([ids, ids.new_tensor(self.following)], 1)
            x = base.get_input_embeddings()(ids)
            x[..., ::2] *= 1 + max(torch.finfo(x.dtype).eps, self.tolerance / 128)
            logits = base(inputs_embeds=x, use_cache=False, logits_to_keep=_STEPS + 1).logits
        moved = min(2 * relative_error(logits, self.expected), _MOST_ROUNDING * self.tolerance)
        return replace(self, tolerance=max(self.tolerance, moved))

    @classmethod
    def stepwise(cls, base: PreTrainedModel, batch: int, planes: Tensor | None) -> Self:
        """Feed any other base as `generate` does, a token at a time."""
        length, name = Shape().prompt, cache_name(base)
        model: Any = eager_view(base)
        ids, mask, positions = _texts(base, batch, length, pads=True)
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
            return f"it failed to run ({describe_failure(failure)})"
        if error <= self.tolerance:
            return None
        return f"its logits differ from the model's by {error:.2g} of their size"

    def _decode(self, target: Target, trees: bool) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the target's logits with the base's. Rows accept unlike numbers of drafts."""
        target.add(self.prompt, self.LONGEST)
        outputs = prefill(target, self.prompt.mask.numel())
        for output, expected in zip(outputs, self.expected, strict=True):
            yield output.logits.clone(), expected[:1]
        done = [0] * len(self.following)
        for turn in range(self.passes):
            parents, depths = self._layout(turn, trees, target.max_depth(0))
            drafts = []
            for tokens, first in zip(self.following, done, strict=True):
                nodes = {node: tokens[first + depth] for node, depth in depths.items()}
                drafts.append(
                    Tree([nodes.get(n, tokens[-1]) for n in range(len(parents))], parents)
                )
            for row, output in target.forward(dict(enumerate(drafts)), {}).items():
                expected = self.expected[row, done[row] + 1 :]
                yield output.logits[[*depths]], expected[[*depths.values()]]
            path = [*{depth: node for node, depth in depths.items()}.values()][:2]
            paths = [path[: len(path) - (row + turn) % 2] for row in range(len(done))]
            target.commit(dict(enumerate(paths)), {})
            done = [count + len(path) for count, path in zip(done, paths, strict=True)]

    def _layout(self, turn: int, trees: bool, deepest: int) -> tuple[list[int], dict[int, int]]:
        """Return a tree's parents, and the depths of the nodes that hold the right tokens."""
        if turn >= 2 or self.width == 1:
            return [-1], {0: 0}
        if not trees or self.width == 2 or (turn and self.width == 3):
            return [-1, 0, 1][: self.width], {0: 0, 1: 1}  # Any third is a wrong draft.
        # After a wrong sibling the text goes on, in as many copies as fill the width.
        depths = {0: 0} | {n: 1 + n % 2 * (deepest > 1) for n in range(2, self.width)}
        return [-1, *(n - 1 if depths.get(n) == 2 else 0 for n in range(1, self.width))], depths


def _texts(
    base: PreTrainedModel, batch: int, length: int, text: int = 0, pads: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Return ids, a mask and positions. If it `pads`, every second row starts with padding."""
    rows, columns = torch.arange(batch)[:, None], torch.arange(length + _STEPS)
    ids = (17 + 101 * columns + 37 * (rows + text)) % base.config.get_text_config().vocab_size
    mask = (columns >= rows % 2 * pads).to(input_device(base))
    return ids.to(mask.device), mask, (mask.cumsum(1) - 1).clamp_min(0)


@contextmanager
def _reference() -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except Exception as failure:  # The real call may still work, or will say why not.
        raise NoReferenceError(
            f"the model's own forward raised {type(failure).__name__} on made-up tokens"
        ) from failure


def _finite(logits: Tensor) -> Tensor:
    if not logits.amax(-1).isfinite().all():
        raise NoReferenceError("the model's own logits are not finite")
    return logits.float()
