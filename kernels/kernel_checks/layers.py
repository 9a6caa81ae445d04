"""Example calls of the operations that only a block runs, and their check against the torch path.

That path is held against transformers' own layers by the fused target's tests.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernel_checks.accuracy import ALLOWED_RATIO, assert_near
from kernel_checks.examples import Shape
from kernel_checks.random_weights import random_matrix
from kernel_checks.trees import random_trees
from mtp_kernels.backend import ResolvedBackend
from mtp_kernels.delta import DeltaCache, DeltaRule, places_for
from mtp_kernels.experts import Choice, Experts, Router
from mtp_kernels.formats import Format
from mtp_kernels.ops import EagerOps
from mtp_kernels.quantize import quantize_rows
from mtp_kernels.settings import AttentionMetadata, Norm
from mtp_kernels.weight import Weight

LAYER_STAGES = ("route", "experts", "project", "delta")
_TEXT, _TAPS = 70, 4  # the tokens before a pass of "delta", and its convolution's


class Call(NamedTuple):
    """The stage names a method of `Ops`."""

    stage: str
    arguments: tuple[Any, ...]
    metadata: AttentionMetadata | None = None

    def launch(self, backend: ResolvedBackend = "triton") -> Any:
        ops = EagerOps(backend, self.arguments[0].dtype, self.metadata)
        return getattr(ops, self.stage)(*self.arguments)

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Call":
        """Return a copy, whose floating-point tensors have gone through `convert`."""

        def visit(part: Any) -> Any:
            if isinstance(part, tuple):
                return getattr(part, "_make", tuple)(map(visit, part))
            return convert(part) if torch.is_tensor(part) and part.is_floating_point() else part

        return self._replace(arguments=visit(self.arguments))


def make_call(
    stage: str,
    shape: Shape,
    batch: int = 1,
    tokens: int = 1,
    *,
    dtype: torch.dtype = torch.bfloat16,
    device: str = "cpu",
    int8: bool = False,
    format: Format | Sequence[Format | None] | None = None,
    options: bool = False,
    tree: bool = False,
    seed: int = 0,
) -> Call:
    """As `make_example` does.

    `options` gives a router an fp32 weight, sigmoids, a correction and groups. It also stacks the
    experts' gate and up rows, adds biases, and lays the rule's heads out in another way.
    """
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    formats = enumerate(itertools.cycle(format if isinstance(format, Sequence) else [format]))
    sizes = shape.delta if stage in ("project", "delta") else shape.experts
    if stage not in LAYER_STAGES or sizes is None:
        raise ValueError(f"this shape has no stage {stage!r}; choose another")

    def normal(*size: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.randn(size, generator=generator, dtype=dtype, device=device)

    def norm(size: int) -> Norm:
        gain = normal(size, dtype=torch.float32 if shape.wide_gains else dtype)
        return Norm(gain.mul_(0.25).add_(1), 1e-5)

    def weight(outputs: int, inputs: int = shape.hidden, dtype: torch.dtype = dtype) -> Weight:
        number, own = next(formats)
        if own is not None:
            return Weight(random_matrix(own, outputs, inputs, dtype, device, 3 * seed + number))
        values = normal(outputs, inputs, dtype=dtype).mul_(inputs**-0.5)
        if int8 and device == "meta":
            return Weight(values.to(torch.int8), normal(outputs).float())
        return Weight(*quantize_rows(values)) if int8 else Weight(values)

    normed = normal(batch, tokens, shape.hidden), norm(shape.hidden)
    if stage == "route":
        count, top_k, _ = sizes
        router = Router(weight(count, dtype=torch.float32 if options else dtype), top_k)
        if options:
            correction = normal(count, dtype=torch.float32) / 8
            groups = next(n for n in (8, 3, 2, 1) if count % n == 0 and count >= max(2, top_k) * n)
            router = Router(
                router.weight, top_k, True, correction, groups, -(-groups // 2), 1e-9, 2.5
            )
        return Call(stage, (*normed, router))
    if stage == "experts":
        count, top_k, width = sizes
        gate_up = [2 * count * width] if options else [count * width] * 2
        experts = Experts.of(
            count, tuple(map(weight, gate_up)), weight(count * shape.hidden, width)
        )
        best = normal(batch, tokens, count, dtype=torch.float32).softmax(-1).topk(top_k)
        choice = Choice(best.indices, best.values)
        return Call(stage, (normal(batch, tokens, shape.hidden) / 8, *normed, experts, choice))

    key_heads, group, key_dim, value_dim = sizes
    heads = key_heads * group
    channels = 2 * key_heads * key_dim + heads * value_dim
    if stage == "project":
        weights = map(weight, (channels, heads * value_dim, heads, heads))
        biased = (w._replace(bias=normal(w.outputs) if options else None) for w in weights)
        return Call(stage, (*normed, tuple(biased)))
    places = places_for(*sizes, (4, 2) if options else (1,) * 6)
    constants = normal(channels, _TAPS), normal(heads) - 2, normal(heads), norm(value_dim)
    rule = DeltaRule(*sizes, places, *constants, options)
    states = normal(batch, heads, key_dim, value_dim, dtype=torch.float32)
    capacity = 1 << (7 + _TAPS + tokens * tree).bit_length()
    cache = DeltaCache(states, normal(batch, capacity, rule.features))
    features = normal(batch, tokens, rule.features)
    return Call(stage, (features, rule, cache), _metadata(batch, tokens, tree, seed, device))


def _metadata(batch: int, tokens: int, tree: bool, seed: int, device: str) -> AttentionMetadata:
    """The states lag five tokens behind the texts, and are left two behind what is verified."""
    layout = random_trees(batch, tokens, _TEXT + tokens, None, seed, device)
    slots, first = layout["slots"], layout["verified"]
    spans = torch.stack([first - 5, first - 2 + (0 if tree else tokens)], 1).clamp_min(0)
    return AttentionMetadata(
        slots, slots, slots, *((first, layout["mask"]) if tree else ())
    )._replace(spans=spans)


def check_call(call: Call, backend: ResolvedBackend = "triton") -> None:
    """Run the call. In 16 bits, its error against fp32 may be 1.25 times the torch path's."""
    is_stateful = call.stage == "delta"
    unfused = call.converted(Tensor.clone if is_stateful else lambda tensor: tensor)
    exact = call.converted(lambda tensor: tensor.float().clone())
    results = call.launch(backend), unfused.launch("torch"), exact.launch("torch")
    if call.stage == "route":
        # Rounding the normed input may swap two experts, so a row may agree with either.
        ours, *others = (choice.experts for choice in results)
        agrees = [(ours == other).all(-1) for other in others]
        assert (agrees[0] | agrees[1]).all(), "an expert is out of place"
        results = tuple(choice.weights[agrees[0] & agrees[1]] for choice in results)
    assert_near(*results[:2], results[2].double(), ALLOWED_RATIO)
    if is_stateful:
        (states, log), expected = call.arguments[2], unfused.arguments[2]
        torch.testing.assert_close(states, expected.states, rtol=1e-5, atol=1e-5, equal_nan=True)
        torch.testing.assert_close(log, expected.log, rtol=0, atol=0, equal_nan=True)
