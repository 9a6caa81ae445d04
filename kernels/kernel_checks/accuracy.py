"""Judge a result against the same mathematics, written out plainly and apart from the product.

The plain version is run twice: in fp64 for the exact answer, and in the example's own dtype for
the error that unfused torch makes. A result may have at most 1.25 times that error.

The CPU kernels round a quantised product's input to int8, so their baseline does that too.
"""

import itertools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from kernel_checks.examples import STAGES, Example
from mtp_kernels.backend import Backend, resolve_backend
from mtp_kernels.compact import stored
from mtp_kernels.formats import CHUNK
from mtp_kernels.quantized import QuantizedTensor

ALLOWED_RATIO = 1.25
# In fp32 both errors are a few roundings, and their ratio is luck.
_FP32_NOISE = 1e-6
_LEFT_OUT = dict.fromkeys(
    (
        "bias", "key_weight", "value_weight", "up_weight", "key_bias", "value_bias", "up_bias",
        "query_gain", "key_gain", "slots", "window", "verified", "mask", "int8_inputs",
        "is_gated", "scale",
    )
)  # fmt: skip


def _norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    if gain is None:
        return x
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    normed = wide / (wide.square().mean(-1, keepdim=True) + eps).sqrt()
    return (normed.to(gain.dtype) * gain).to(x.dtype)


def _in_int8(x: Tensor, weight: Tensor) -> Tensor:
    """Return the values of `x` that the CPU kernels multiply by this weight."""
    if not isinstance(weight, QuantizedTensor):
        return x
    size = weight.format.block if weight.format.group else CHUNK
    blocks: Tensor = x.double().unflatten(-1, (-1, size))
    scale: Tensor = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / scale.where(scale > 0, 1)).round() * scale).flatten(-2).to(x.dtype)


def _linear(x: Tensor, a: SimpleNamespace) -> Tensor:
    """Multiply by the weight, or by the stack of all the separate ones."""
    weights, biases = [], []
    for part in ("", "key_", "value_", "up_"):
        weight, bias = getattr(a, f"{part}weight"), getattr(a, f"{part}bias")
        if weight is not None:
            weights.append(weight)
            biases.append(x.new_zeros(len(weight)) if bias is None else bias)
    if a.int8_inputs:
        return torch.cat([_in_int8(x, w) @ w.T for w in weights], -1) + torch.cat(biases)
    weight = weights[0] if len(weights) == 1 else torch.cat(weights)
    if a.weight_scale is not None:
        weight = (weight.double() * a.weight_scale[:, None]).to(x.dtype)
    out: Tensor = x @ weight.T + torch.cat(biases)
    return out


def _norm_concat_linear(a: SimpleNamespace) -> list[Tensor]:
    embeds = a.embeds if a.positions is None else a.embeds * (a.positions != 0)[..., None]
    halves = _norm(embeds, a.embed_gain, a.eps), _norm(a.hidden, a.hidden_gain, a.eps)
    return [_linear(torch.cat(halves, -1), a)]


def _slots(a: SimpleNamespace) -> Tensor:
    slots: Tensor = a.positions if a.slots is None else a.slots
    return slots


def _written(a: SimpleNamespace) -> Tensor:
    kept: Tensor = (_slots(a) >= 0) & (_slots(a) < a.key_cache.shape[2])
    return kept


def _norm_qkv_rope(a: SimpleNamespace) -> list[Tensor]:
    """Return the queries, then the keys and values of the tokens that are written."""
    _, kv_heads, capacity, size = a.key_cache.shape
    qkv = _linear(_norm(a.x, a.gain, a.eps), a).unflatten(-1, (-1, size))
    q, k, v = qkv.split([qkv.shape[2] - 2 * kv_heads, kv_heads, kv_heads], 2)
    gates = q[:, :, 1::2].clone()
    q, k = _norm(q, a.query_gain, a.eps), _norm(k, a.key_gain, a.eps)
    last = capacity - 1 if a.slots is None else len(a.cos_sin) - 1
    cos, sin = a.cos_sin[a.positions.clamp(0, last), None].to(q.dtype).chunk(2, -1)
    turned = a.cos_sin.shape[1]
    left = slice(0, turned, 2) if a.interleaved else slice(0, turned // 2)
    right = slice(1, turned, 2) if a.interleaved else slice(turned // 2, turned)
    for x in (q, k):
        x[..., left], x[..., right] = (
            x[..., left] * cos - x[..., right] * sin,
            x[..., left] * sin + x[..., right] * cos,
        )
    if a.is_gated:
        q[:, :, 1::2] = gates
    return [q, k[_written(a)], v[_written(a)]]


def _seen_slots(a: SimpleNamespace, sequence: int, token: int) -> list[int]:
    """List the slots that one query of `cache_attention` sees."""
    position, capacity = int(a.positions[sequence, token]), a.key_cache.shape[2]
    if position < 0:
        return []
    oldest = 0 if a.window is None else max(position - a.window + 1, 0)
    slots = list(range(oldest, min(position + 1, capacity)))
    if a.mask is None:
        return slots
    verified = int(a.verified[sequence])
    nodes = [verified + node for node, seen in enumerate(a.mask[sequence, token].tolist()) if seen]
    return [j for j in slots if j < verified] + [j for j in nodes if 0 <= j < capacity]


def _cache_attention(a: SimpleNamespace) -> list[Tensor]:
    queries = a.q[:, :, ::2] if a.is_gated else a.q
    out = torch.zeros_like(queries)
    for sequence, token in itertools.product(*map(range, a.positions.shape)):
        if slots := _seen_slots(a, sequence, token):
            keys, values = a.key_cache[sequence][:, slots], a.value_cache[sequence][:, slots]
            q = queries[sequence, token].unflatten(0, (len(keys), -1))
            weights = (q @ keys.mT * (a.scale or q.shape[-1] ** -0.5)).softmax(-1)
            out[sequence, token] = (weights @ values).flatten(0, 1)
    return [(out * a.q[:, :, 1::2].sigmoid() if a.is_gated else out).flatten(2)]


def _norm_gate(a: SimpleNamespace) -> list[Tensor]:
    return [a.values * _linear(_norm(a.x, a.gain, a.eps), a).sigmoid()]


def _linear_residual(a: SimpleNamespace) -> list[Tensor]:
    return [_linear(a.x, a) + a.residual]


def _norm_swiglu(a: SimpleNamespace) -> list[Tensor]:
    gate, up = _linear(_norm(a.x, a.gain, a.eps), a).chunk(2, -1)
    return [gate * gate.sigmoid() * up]


def _norm_argmax(a: SimpleNamespace) -> list[Tensor]:
    """Return the normed input and all the logits."""
    normed = _norm(a.x, a.gain, a.eps)
    logits = _linear(normed, a) * a.logit_scale
    return [normed, logits if a.logit_cap is None else (logits / a.logit_cap).tanh() * a.logit_cap]


def _norm_topk(a: SimpleNamespace) -> list[Tensor]:
    """Return the normed input and all the scores."""
    normed, logits = _norm_argmax(a)
    return [normed, logits / a.temperature + (0 if a.noise is None else a.noise)]


def _norm_linear(a: SimpleNamespace) -> list[Tensor]:
    normed = _norm(a.x, a.gain, a.eps)
    return [normed, _linear(normed, a)]


_PLAIN: dict[str, Callable[[SimpleNamespace], list[Tensor]]] = {
    "norm_concat_linear": _norm_concat_linear,
    "norm_qkv_rope": _norm_qkv_rope,
    "cache_attention": _cache_attention,
    "norm_gate": _norm_gate,
    "linear_residual": _linear_residual,
    "norm_swiglu": _norm_swiglu,
    "norm_argmax": _norm_argmax,
    "norm_topk": _norm_topk,
    "norm_linear": _norm_linear,
}


def assert_near(result: Tensor, unfused: Tensor, exact: Tensor, ratio: float) -> None:
    assert (result.shape, result.dtype) == (unfused.shape, unfused.dtype)
    error, baseline = ((x.double() - exact).norm().item() for x in (result, unfused))
    # Over a handful of values, unfused torch may round well by chance.
    slack = _FP32_NOISE + (torch.finfo(result.dtype).eps if result.numel() < 32 else 0)
    allowed = ratio * baseline + slack * exact.norm().item()
    assert allowed < float("inf"), "unfused torch overflows, so there is nothing to compare with"
    assert error <= allowed, f"the error is {error:.3g}, and unfused torch's {baseline:.3g}"


def _assert_best(
    tokens: Tensor,
    probabilities: Tensor,
    ids: Tensor | None,
    unfused: Tensor,
    exact: Tensor,
    k: int,
) -> None:
    """Allow another order only where rounding could change that of the scores."""
    assert (tokens.shape, tokens.dtype) == ((*exact.shape[:-1], k), torch.int64)
    assert (probabilities.shape, probabilities.dtype) == (tokens.shape, torch.float32)
    assert (tokens.sort().values.diff() > 0).all(), "a token comes twice"
    ids = torch.arange(exact.shape[-1], device=exact.device) if ids is None else ids
    rounding = (unfused.double() - exact).abs().amax(-1, keepdim=True)
    margin = 2 * ALLOWED_RATIO * rounding + 10 * _FP32_NOISE
    chosen = exact[..., None, :].masked_fill(ids != tokens[..., None], float("-inf")).amax(-1)
    assert ((chosen - exact.topk(k).values).abs() <= margin).all(), "a token is out of place"
    error = probabilities.double().log() - exact.log_softmax(-1).topk(k).values
    assert (error.abs() <= margin).all(), "a probability is wrong"


def _is_cpu(backend: Backend | None, *tensors: Tensor) -> bool:
    return backend == "cpu" or (backend == "auto" and resolve_backend(backend, *tensors) == "cpu")


def _worse(first: Tensor, second: Tensor, exact: Tensor) -> Tensor:
    return max(first, second.to(first.dtype), key=lambda x: (x.double() - exact).norm().item())


def assert_accurate(
    example: Example, result: Any, ratio: float = ALLOWED_RATIO, backend: Backend | None = None
) -> None:
    """Raise an AssertionError unless `result`, and any cache write, is right for the example.

    Name the `backend` that gave the result if it may have been the CPU kernels.
    """
    arguments = _LEFT_OUT | example.with_parameters_in(example.activations().dtype).arguments
    plain, given = _PLAIN[STAGES[example.stage][0]], SimpleNamespace(**arguments)
    wide = {
        name: value.double()
        for name, value in arguments.items()
        if isinstance(value, Tensor) and value.is_floating_point()
    }
    unfused, exact = plain(given), plain(SimpleNamespace(**arguments | wide))
    quantized = [t for t in example.streamed() if isinstance(t, QuantizedTensor)]
    if quantized and _is_cpu(backend, example.activations(), *quantized):
        # An input may reach int8 by way of 16 bits or not, and the two errors are unrelated.
        narrow, direct = (
            plain(SimpleNamespace(**arguments | changes | {"int8_inputs": True}))
            for changes in ({}, wide)
        )
        unfused = list(map(_worse, narrow, direct, exact))
    results = list(result) if example.stage == "logits" else [result]
    if example.stage in ("argmax", "topk"):
        tokens, probabilities = (
            t[..., None] if example.stage == "argmax" else t for t in result[1:]
        )
        k = arguments.get("k", 1)
        _assert_best(tokens, probabilities, given.token_ids, unfused.pop(), exact.pop(), k)
        results = [result[0]]
    elif example.stage == "qkv":
        sequence, token = _written(given).nonzero(as_tuple=True)
        slots = (sequence, slice(None), _slots(given)[sequence, token])
        results = [result, given.key_cache[slots], given.value_cache[slots]]
    for tensors in zip(results, unfused, exact, strict=True):
        assert_near(*tensors, ratio)


def check(example: Example, backend: Backend) -> None:
    """Run the example. Check the result, and that nothing changed but the slots to be written."""
    tensors = {name: stored(t) for name, t in example.arguments.items() if isinstance(t, Tensor)}
    expected = {name: t.clone() for name, t in tensors.items()}
    assert_accurate(example, example.run(backend), backend=backend)
    if example.stage == "qkv":
        for name in ("key_cache", "value_cache"):
            for sequence, slots in enumerate(tensors.get("slots", tensors["positions"]).tolist()):
                kept = [slot for slot in slots if 0 <= slot < tensors[name].shape[2]]
                expected[name][sequence, :, kept] = tensors[name][sequence, :, kept]
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0, equal_nan=True)
