"""Example calls of every operation, on seeded random tensors of a model's shape."""

import inspect
from dataclasses import dataclass
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import mtp_kernels
from mtp_kernels.backend import Backend


@dataclass(frozen=True)
class Shape:
    """The sizes of a head."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocabulary: int


SHAPES = {
    "smollm2-135m": Shape(576, 9, 3, 64, 1536, 49152),
    "ernie-21b": Shape(2560, 20, 4, 128, 12288, 103424),
    "ernie-300b": Shape(8192, 64, 8, 128, 28672, 103424),
}

# The stages of a draft step, in order: stage -> its operation, and that one's module in triton_ops
STAGES = {
    "concat": ("norm_concat_linear", "concat"),
    "qkv": ("norm_qkv_rope", "qkv"),
    "attention": ("cache_attention", "attention"),
    "output": ("linear_residual", "residual"),
    "swiglu": ("norm_swiglu", "swiglu"),
    "down": ("linear_residual", "residual"),
    "argmax": ("norm_argmax", "argmax"),
}


@dataclass(frozen=True)
class Example:
    """One stage's call. `arguments` suits both the public operation and its launcher."""

    stage: str
    arguments: dict[str, Any]

    def run(self, backend: Backend) -> Any:
        """Call the public operation."""
        return getattr(mtp_kernels, STAGES[self.stage][0])(**self.arguments, backend=backend)

    def launch(self, tiles: object = None) -> Any:
        """Call the Triton launcher, with the given tiles or else the table's."""
        module = import_module(f"mtp_kernels.triton_ops.{STAGES[self.stage][1]}")
        return module.launch(**self.arguments, tiles=tiles)

    def backend_arguments(self) -> dict[str, Any]:
        """Return what the public operation hands to a back end, by name."""
        module = import_module(f"mtp_kernels.{STAGES[self.stage][1]}")
        names = inspect.signature(module._reference).parameters
        with mock.patch.object(module, "_reference", lambda *values: values):
            return dict(zip(names, self.run("torch"), strict=True))

    def streamed(self) -> list[Tensor]:
        """Return the tensors whose reading bounds the call's time: the weight, or the caches."""
        names = ("key_cache", "value_cache") if self.stage == "attention" else ("weight",)
        return [self.arguments[name] for name in names]

    def with_arguments(self, **changes: Any) -> "Example":
        return Example(self.stage, self.arguments | changes)


def make_example(
    stage: str,
    shape: Shape,
    batch: int = 1,
    tokens: int = 1,
    *,
    dtype: torch.dtype = torch.bfloat16,
    device: str = "cpu",
    int8: bool = False,
    options: bool = False,
    capacity: int = 1024,
    seed: int = 0,
) -> Example:
    """Build a call for `batch` sequences whose `tokens` new tokens fill the end of the cache.

    `options` adds the biases, the positions that zero an embedding, half-split RoPE, a draft
    vocabulary and a logit cap. On the "meta" device nothing is allocated.
    """
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    capacity = max(capacity, tokens)
    hidden, width = shape.hidden, shape.heads * shape.head_dim

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=dtype, device=device)

    def count(start: int, end: int) -> Tensor:
        return torch.arange(start, end, device=device)

    def gain() -> Tensor:
        return normal(hidden).mul_(0.25).add_(1)

    def bias(outputs: int) -> Tensor | None:
        return normal(outputs) if options else None

    def weight(outputs: int, inputs: int) -> dict[str, Tensor | None]:
        values = normal(outputs, inputs).mul_(inputs**-0.5)
        if not int8:
            return {"weight": values, "weight_scale": None}
        if device == "meta":
            return {"weight": values.to(torch.int8), "weight_scale": normal(outputs).float()}
        return dict(zip(("weight", "weight_scale"), mtp_kernels.quantize_rows(values), strict=True))

    def normed(outputs: int) -> dict[str, Any]:
        x = normal(batch, tokens, hidden)
        return {"x": x, "gain": gain(), "eps": 1e-5, **weight(outputs, hidden)}

    def cache() -> dict[str, Tensor]:
        return {
            "key_cache": normal(batch, shape.kv_heads, capacity, shape.head_dim),
            "value_cache": normal(batch, shape.kv_heads, capacity, shape.head_dim),
            "positions": count(capacity - tokens, capacity).repeat(batch, 1),
        }

    arguments: dict[str, Any]
    match stage:
        case "concat":
            arguments = {
                "embeds": normal(batch, tokens, hidden).mul_(0.05),
                "hidden": normal(batch, tokens, hidden),
                "embed_gain": gain(),
                "hidden_gain": gain(),
                "eps": 1e-5,
                "positions": count(0, batch)[:, None] + count(0, tokens) if options else None,
                **weight(hidden, 2 * hidden),
            }
        case "qkv":
            outputs = width + 2 * shape.kv_heads * shape.head_dim
            frequencies = 5e5 ** (count(0, shape.head_dim // 2) * -2 / shape.head_dim)
            angles = count(0, capacity)[:, None] * frequencies
            arguments = normed(outputs) | cache()
            arguments["cos_sin"] = torch.cat((angles.cos(), angles.sin()), -1)
            arguments |= {"bias": bias(outputs), "interleaved": not options}
        case "attention":
            arguments = {"q": normal(batch, tokens, shape.heads, shape.head_dim), **cache()}
        case "output" | "down":
            inputs = width if stage == "output" else shape.intermediate
            arguments = {
                "x": normal(batch, tokens, inputs),
                "residual": normal(batch, tokens, hidden),
                "bias": bias(hidden),
                **weight(hidden, inputs),
            }
        case "swiglu":
            arguments = normed(2 * shape.intermediate)
        case "argmax":
            arguments = normed(shape.vocabulary) | {
                "token_ids": 3 * count(0, shape.vocabulary).flip(0) if options else None,
                "logit_scale": 1.5 if options else 1.0,
                "logit_cap": 5.0 if options else None,
            }
        case _:
            raise ValueError(f"unknown stage {stage!r}; choose from {', '.join(STAGES)}")
    return Example(stage, arguments)
