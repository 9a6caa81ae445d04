"""Example calls of every operation, on seeded random tensors of a model's shape."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import mtp_kernels
from kernel_checks.random_weights import random_matrix
from kernel_checks.trees import random_trees
from mtp_kernels.backend import Backend
from mtp_kernels.formats import Format
from mtp_kernels.quantized import QuantizedTensor


@dataclass(frozen=True)
class Shape:
    """The sizes of a head or a base, and what its layers have beyond a head's."""

    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocabulary: int
    separate: bool = False  # q, k, v, gate and up are matrices of their own
    qkv_bias: bool = False
    head_norms: bool = False
    window: int | None = None
    rotary_dim: int | None = None  # if RoPE turns only a part of each head
    wide_gains: bool = False  # in fp32, whatever the activations' dtype
    # As a base runs them, "qkv" and "attention" carry gates beside the queries, and "gate" has one
    # row for a shared expert. Only `launch` takes those.
    is_gated: bool = False
    experts: tuple[int, int, int] | None = None  # their number, a row's, and each one's width
    delta: tuple[int, int, int, int] | None = None  # the first fields of `DeltaRule`


SHAPES = {
    "smollm2-135m": Shape(576, 9, 3, 64, 1536, 49152),
    "ernie-21b": Shape(2560, 20, 4, 128, 12288, 103424, experts=(64, 6, 1536)),
    "ernie-300b": Shape(8192, 64, 8, 128, 28672, 103424),
}
BASE_SHAPES = {
    "mistral-7b": Shape(4096, 32, 8, 128, 14336, 32000, separate=True, window=4096),
    "mimo-7b": Shape(4096, 32, 8, 128, 11008, 151680, separate=True, qkv_bias=True),
    "qwen2-7b": Shape(3584, 28, 4, 128, 18944, 152064, separate=True, qkv_bias=True),
    "qwen3-8b": Shape(4096, 32, 8, 128, 12288, 151936, separate=True, head_norms=True),
}
# The head of Qwen3.5-0.8B, which also runs the "gate" stage.
GATED_SHAPES = {
    "qwen3.5-0.8b": Shape(
        *(1024, 8, 2, 256, 3584, 248320),
        separate=True,
        head_norms=True,
        rotary_dim=64,
        wide_gains=True,
    ),
}
_HYBRID: dict[str, Any] = {"separate": True, "head_norms": True, "rotary_dim": 64}
_HYBRID |= {"wide_gains": True, "is_gated": True, "delta": (16, 2, 128, 128)}
HYBRID_SHAPES = {
    "qwen3.5-4b": Shape(2560, 16, 4, 256, 9216, 248320, **_HYBRID),
    "qwen3-next": Shape(2048, 16, 2, 256, 512, 151936, **_HYBRID, experts=(512, 10, 512)),
}

# stage -> its operation, and that one's module in triton_ops
STAGES = {
    "concat": ("norm_concat_linear", "concat"),
    "qkv": ("norm_qkv_rope", "qkv"),
    "attention": ("cache_attention", "attention"),
    "gate": ("norm_gate", "gate"),
    "output": ("linear_residual", "residual"),
    "swiglu": ("norm_swiglu", "swiglu"),
    "down": ("linear_residual", "residual"),
    "argmax": ("norm_argmax", "topk"),
    "topk": ("norm_topk", "topk"),
    "logits": ("norm_linear", "linear"),
}
DRAFT_STAGES = ("concat", "qkv", "attention", "output", "swiglu", "down", "topk")
BASE_STAGES = ("qkv", "attention", "output", "swiglu", "down", "logits")

# The prefixes of a stage's separate matrices and biases, after the first one's, which has none.
PARTS = {"qkv": ("key_", "value_"), "swiglu": ("up_",)}


@dataclass(frozen=True)
class Example:
    """One stage's call. `arguments` are those of the public operation."""

    stage: str
    arguments: dict[str, Any]

    def run(self, backend: Backend) -> Any:
        """Call the public operation."""
        return getattr(mtp_kernels, STAGES[self.stage][0])(**self.arguments, backend=backend)

    def launch(self, tiles: object = None) -> Any:
        """Call the Triton launcher, with the given tiles or else the table's."""
        module = import_module(f"mtp_kernels.triton_ops.{STAGES[self.stage][1]}")
        result = module.launch(**self.backend_arguments(), tiles=tiles)
        return (result[0], *(t[..., 0] for t in result[1:])) if self.stage == "argmax" else result

    def backend_arguments(self) -> dict[str, Any]:
        """Return the arguments as a back end takes them: separate, and with none left out."""
        given = dict(self.arguments)
        if self.stage == "argmax":
            return {"k": 1, "noise": None, "temperature": 1.0} | given
        if self.stage == "attention":
            return {"verified": None, "mask": None, "window": None} | given
        if self.stage == "qkv":
            kv_rows = given["key_cache"].shape[1] * given["key_cache"].shape[3]
            outputs = sum(len(weight) for weight in self.streamed())
            _separate(given, {"query": outputs - 2 * kv_rows, "key": kv_rows, "value": kv_rows})
            return {"query_gain": None, "key_gain": None, "slots": given["positions"]} | given
        if self.stage == "swiglu":
            width = sum(len(weight) for weight in self.streamed()) // 2
            _separate(given, {"gate": width, "up": width})
        return given

    def streamed(self) -> list[Tensor]:
        """Return the tensors whose reading bounds the call's time: the weights, or the caches."""
        names = [f"{part}weight" for part in ("", *PARTS.get(self.stage, ()))]
        names = ["key_cache", "value_cache"] if self.stage == "attention" else names
        return [self.arguments[name] for name in names if name in self.arguments]

    def with_arguments(self, **changes: Any) -> "Example":
        return Example(self.stage, self.arguments | changes)

    def with_parameters_in(self, dtype: torch.dtype) -> "Example":
        """Convert the floating-point weights, gains and biases. Wider gains stay as they are."""
        converted = {
            name: value.to(dtype)
            for name, value in self.arguments.items()
            if name.endswith(("weight", "gain", "bias"))
            and value is not None
            and value.is_floating_point()
            and not isinstance(value, QuantizedTensor)
            and not (name.endswith("gain") and value.itemsize > self.activations().itemsize)
        }
        return self.with_arguments(**converted)

    def activations(self) -> Tensor:
        x: Tensor = next(self.arguments[n] for n in ("x", "q", "embeds") if n in self.arguments)
        return x


def _separate(arguments: dict[str, Any], rows: dict[str, int]) -> None:
    """Replace `weight`, `bias` and `weight_scale` by one entry for each matrix in `rows`."""
    first, second, *_ = rows
    stacked = f"{second}_weight" not in arguments
    for name, kind in (("weight", "weight"), ("bias", "bias"), ("weight_scale", "scale")):
        tensor = arguments.pop(name, None)
        if tensor is not None and (stacked or kind == "scale"):
            parts = tensor.split(list(rows.values()))
            arguments.update(zip((f"{part}_{kind}" for part in rows), parts, strict=True))
        else:
            arguments[f"{first}_{kind}"] = tensor
            for part in rows:
                arguments.setdefault(f"{part}_{kind}", None)


def make_example(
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
    capacity: int = 1024,
    seed: int = 0,
) -> Example:
    """Build a call for `batch` sequences whose `tokens` new tokens fill the end of the cache.

    `options` adds the biases, the positions that zero an embedding, half-split RoPE, a draft
    vocabulary and a logit cap. `tree` makes the tokens a random draft tree, with slots and a mask.
    `format` quantises the weights, which are then separate. Of several formats, the stage's
    matrices take one each in turn, and `None` leaves one in floats.
    On the "meta" device nothing is allocated.
    """
    generator = None if device == "meta" else torch.Generator(device).manual_seed(seed)
    capacity = max(capacity, tokens)
    hidden, width = shape.hidden, shape.heads * shape.head_dim
    if int8 and format is not None:
        raise ValueError("give int8 or a format, not both")
    gating = {"is_gated": True} if shape.is_gated else {}
    heads = shape.heads * (1 + shape.is_gated)  # with those of gates
    formats = enumerate(itertools.cycle(format if isinstance(format, Sequence) else [format]))

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=dtype, device=device)

    def count(start: int, end: int) -> Tensor:
        return torch.arange(start, end, device=device)

    def gain(size: int = hidden) -> Tensor:
        return normal(size).to(torch.float32 if shape.wide_gains else dtype).mul_(0.25).add_(1)

    def bias(outputs: int) -> Tensor | None:
        return normal(outputs) if options else None

    def weight(outputs: int, inputs: int) -> dict[str, Tensor | None]:
        number, own = next(formats)
        if own is not None:
            matrix = random_matrix(own, outputs, inputs, dtype, device, 3 * seed + number)
            return {"weight": matrix, "weight_scale": None}
        values = normal(outputs, inputs).mul_(inputs**-0.5)
        if not int8:
            return {"weight": values, "weight_scale": None}
        if device == "meta":
            return {"weight": values.to(torch.int8), "weight_scale": normal(outputs).float()}
        return dict(zip(("weight", "weight_scale"), mtp_kernels.quantize_rows(values), strict=True))

    def normed(outputs: int) -> dict[str, Any]:
        x = normal(batch, tokens, hidden)
        return {"x": x, "gain": gain(), "eps": 1e-5, **weight(outputs, hidden)}

    def stack(rows: tuple[int, ...], biased: bool) -> dict[str, Any]:
        arguments: dict[str, Any]
        if format is not None:  # A quantised matrix has no views of its rows.
            arguments = normed(rows[0]) | {"bias": normal(rows[0]) if biased else None}
            for prefix, outputs in zip(PARTS[stage], rows[1:], strict=True):
                arguments[f"{prefix}weight"] = weight(outputs, hidden)["weight"]
                arguments[f"{prefix}bias"] = normal(outputs) if biased else None
            return arguments
        arguments = normed(sum(rows)) | {"bias": normal(sum(rows)) if biased else None}
        for kind in ("weight", "bias"):
            if shape.separate and arguments[kind] is not None:
                parts = zip(("", *PARTS[stage]), arguments[kind].split(rows), strict=True)
                arguments |= {prefix + kind: part.clone() for prefix, part in parts}
        return arguments

    def trees(*names: str) -> dict[str, Tensor]:
        if not tree:
            return {}
        layout = random_trees(batch, tokens, capacity, shape.window, seed, device)
        return {name: layout[name] for name in names}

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
            kv_width = shape.kv_heads * shape.head_dim
            turned = shape.rotary_dim or shape.head_dim
            frequencies = 5e5 ** (count(0, turned // 2) * -2 / turned)
            angles = count(0, capacity)[:, None] * frequencies
            rows = heads * shape.head_dim, kv_width, kv_width
            arguments = stack(rows, options or shape.qkv_bias)
            arguments |= cache() | trees("positions", "slots") | gating
            arguments["cos_sin"] = torch.cat((angles.cos(), angles.sin()), -1)
            arguments["interleaved"] = not (options or shape.separate)
            if shape.head_norms:
                arguments |= {"query_gain": gain(shape.head_dim), "key_gain": gain(shape.head_dim)}
        case "attention":
            arguments = {"q": normal(batch, tokens, heads, shape.head_dim), **cache(), **gating}
            arguments |= {"window": shape.window, **trees("positions", "verified", "mask")}
        case "gate":
            width, outputs = (shape.intermediate, 1) if shape.is_gated else (width, width)
            values = normal(batch, tokens, width)
            arguments = normed(outputs) | {"values": values, "bias": bias(outputs)}
        case "output" | "down":
            inputs = width if stage == "output" else shape.intermediate
            arguments = {
                "x": normal(batch, tokens, inputs),
                "residual": normal(batch, tokens, hidden),
                "bias": bias(hidden),
                **weight(hidden, inputs),
            }
        case "swiglu":
            arguments = stack((shape.intermediate, shape.intermediate), options)
        case "argmax" | "topk":
            arguments = normed(shape.vocabulary) | {
                "token_ids": 3 * count(0, shape.vocabulary).flip(0) if options else None,
                "logit_scale": 1.5 if options else 1.0,
                "logit_cap": 5.0 if options else None,
            }
            if stage == "topk":
                noise = normal(batch, 1, shape.vocabulary).float().expand(-1, tokens, -1)
                arguments |= {"k": min(8, shape.vocabulary), "noise": noise if options else None}
                arguments["temperature"] = 0.6 if options else 1.0
        case "logits":
            arguments = normed(shape.vocabulary) | {"bias": bias(shape.vocabulary)}
        case _:
            raise ValueError(f"unknown stage {stage!r}; choose from {', '.join(STAGES)}")
    return Example(stage, arguments)
