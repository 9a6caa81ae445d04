"""The attention's inputs: RMSNorm, the q/k/v projection, RoPE and the cache write."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mtp_kernels.backend import Backend, ResolvedBackend, needs_grad, resolve_backend
from mtp_kernels.rope import rotate
from mtp_kernels.settings import AttentionMetadata, Caches, Norm, Rotation
from mtp_kernels.torch_norm import rms_norm
from mtp_kernels.validation import (
    check_activations,
    check_caches,
    check_gain,
    check_matrix,
    check_pair,
    check_parameter,
    check_scale,
    check_tensor,
)
from mtp_kernels.weight import Weight, by_kind, weights_of


def norm_qkv_rope(
    x: Tensor,
    gain: Tensor,
    weight: Tensor,
    eps: float,
    positions: Tensor,
    cos_sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    *,
    interleaved: bool,
    bias: Tensor | None = None,
    weight_scale: Tensor | None = None,
    key_weight: Tensor | None = None,
    value_weight: Tensor | None = None,
    key_bias: Tensor | None = None,
    value_bias: Tensor | None = None,
    query_gain: Tensor | None = None,
    key_gain: Tensor | None = None,
    slots: Tensor | None = None,
    backend: Backend = "auto",
) -> Tensor:
    """Write each token's key and value to the caches, and return its queries [B, S, heads, D].

    `x` is [B, S, H] and the caches [B, kv_heads, capacity, D]. `weight`
    [(heads + 2 * kv_heads) * D, H] and `bias` stack the q, k and v rows. With `key_weight` and
    `value_weight` they are the queries' alone, and any bias may be left out. `weight_scale` always
    covers q, k and v. `query_gain` and `key_gain` [D] add an RMSNorm of each head before RoPE.

    `positions` [B, S] picks each token's row of `cos_sin`, clamped to the table. That is fp32
    [length, R]: R/2 cosines, then R/2 sines. RoPE turns the first R dimensions of a head, at most
    D. `interleaved` rotates the pairs (2i, 2i + 1), as ERNIE does, and not (i, i + R/2).

    `slots` [B, S] says where each token is written, and is distinct within a sequence. A slot that
    is negative, or not below the capacity, writes nothing. Without `slots` the positions serve,
    and the table must be as long as the capacity.
    """
    check_activations("x", x, ("batch", "tokens", "hidden"))
    check_gain("gain", gain, x.shape[-1], x)
    kv_heads, capacity, head_dim = check_caches(key_cache, value_cache, x)
    _check_writable("key_cache", key_cache)
    _check_writable("value_cache", value_cache)
    rows = _check_projections(
        x, weight, key_weight, value_weight, bias, key_bias, value_bias, kv_heads, head_dim
    )
    check_scale(weight_scale, weight, sum(rows))
    check_pair("query_gain", query_gain, "key_gain", key_gain)
    check_gain("query_gain", query_gain, head_dim, x)
    check_gain("key_gain", key_gain, head_dim, x)
    check_tensor("positions", positions, x.shape[:2], x, (torch.int64,))
    check_tensor("slots", slots, x.shape[:2], x, (torch.int64,))
    shortest = capacity if slots is None else 1
    length, turned = cos_sin.shape if cos_sin.ndim == 2 else (0, 0)
    if length < shortest or turned % 2 or not 0 < turned <= head_dim:
        raise ValueError(
            f"cos_sin must have shape [{shortest} or more, an even number up to {head_dim}], "
            f"got {list(cos_sin.shape)}"
        )
    check_tensor("cos_sin", cos_sin, (length, turned), x, (torch.float32,))

    if slots is None:
        slots, cos_sin = positions, cos_sin[:capacity]

    matrices, biases = (weight, key_weight, value_weight), (bias, key_bias, value_bias)
    rotation, caches = (
        Rotation(cos_sin, interleaved, query_gain, key_gain),
        (key_cache, value_cache),
    )
    others = weight_scale, query_gain, key_gain, positions, slots, cos_sin
    backend = resolve_backend(backend, x, gain, *matrices, *biases, *others, *caches)
    weights = weights_of(matrices, biases, weight_scale, rows)
    metadata = AttentionMetadata(slots, positions, positions)
    return run(backend, x, Norm(gain, eps), weights, rotation, caches, metadata)


def run(
    backend: ResolvedBackend,
    x: Tensor,
    norm: Norm,
    weights: Sequence[Weight],
    rotation: Rotation,
    caches: Caches,
    metadata: AttentionMetadata,
) -> Tensor:
    """`weights` are those of q, k and v."""
    if backend == "torch":
        return _reference(x, norm, weights, rotation, caches, metadata)
    if backend == "cpu":
        from mtp_kernels.cpu_ops import calls

        return calls.qkv(x, norm, weights, rotation, caches, metadata)
    from mtp_kernels.triton_ops.qkv import operation

    out: Tensor = operation(
        x, norm.gain, *by_kind(weights), rotation.query_gain, rotation.key_gain,
        metadata.positions, metadata.slots, rotation.cos_sin, *caches,
        norm.eps, rotation.interleaved, rotation.is_gated,
    )  # fmt: skip
    return out


def _check_writable(name: str, cache: Tensor) -> None:
    strides = cache.stride()
    if 0 in strides and any(s == 0 and n > 1 for s, n in zip(strides, cache.shape, strict=True)):
        raise ValueError(f"{name} is written in place, so it must not be an expanded view")


def _check_projections(
    x: Tensor,
    weight: Tensor,
    key_weight: Tensor | None,
    value_weight: Tensor | None,
    bias: Tensor | None,
    key_bias: Tensor | None,
    value_bias: Tensor | None,
    kv_heads: int,
    head_dim: int,
) -> tuple[int, int, int]:
    """Check the matrices and biases in either form; return the rows of q, k and v."""
    inputs, kv_rows = x.shape[-1], kv_heads * head_dim
    outputs = check_matrix(weight, inputs, x)
    check_pair("key_weight", key_weight, "value_weight", value_weight)
    stacked = key_weight is None
    query_rows = outputs - 2 * kv_rows if stacked else outputs
    if query_rows % kv_rows or query_rows <= 0:
        heads = f"(heads + 2 * {kv_heads})" if stacked else "heads"
        raise ValueError(
            f"weight must have {heads} * {head_dim} rows to match the caches, "
            f"with heads a multiple of {kv_heads}, got {outputs}"
        )
    check_parameter("bias", bias, (outputs,), x)
    if not stacked:
        check_tensor("key_weight", key_weight, (kv_rows, inputs), weight)
        check_tensor("value_weight", value_weight, (kv_rows, inputs), weight)
        check_parameter("key_bias", key_bias, (kv_rows,), x)
        check_parameter("value_bias", value_bias, (kv_rows,), x)
    elif key_bias is not None or value_bias is not None:
        raise ValueError(
            "key_bias and value_bias must come with key_weight and value_weight, got a stacked "
            "weight: stack the biases"
        )
    return query_rows, kv_rows, kv_rows


def _reference(
    x: Tensor,
    norm: Norm,
    weights: Sequence[Weight],
    rotation: Rotation,
    caches: Caches,
    metadata: AttentionMetadata,
) -> Tensor:
    capacity, head_dim = caches[0].shape[2:]
    cos_sin, interleaved, query_gain, key_gain, is_gated = rotation
    normed = rms_norm(x, *norm)
    q, k, v = (weight.multiply(normed).unflatten(-1, (-1, head_dim)) for weight in weights)
    angles = cos_sin[metadata.positions.clamp(0, len(cos_sin) - 1)]
    inside = metadata.slots.clamp(0, capacity - 1)
    kept = inside == metadata.slots
    _write(caches[0], rotate(rms_norm(k, key_gain, norm.eps), angles, interleaved), inside, kept)
    _write(caches[1], v, inside, kept)
    queries = q[..., :: 1 + is_gated, :]
    queries = rotate(rms_norm(queries, query_gain, norm.eps), angles, interleaved)
    return torch.stack([queries, q[..., 1::2, :]], -2).flatten(-3, -2) if is_gated else queries


def _write(cache: Tensor, new: Tensor, slots: Tensor, kept: Tensor) -> None:
    """Store the `kept` [B, S] entries of `new` [B, S, kv_heads, D] in their slots."""
    if new.numel() == 0:
        return
    if needs_grad(cache, new) or (cache.is_cpu and not torch.compiler.is_compiling()):
        sequence, token = kept.nonzero(as_tuple=True)
        cache[sequence, :, slots[sequence, token]] = new[sequence, token]
        return
    # A graph cannot hold nonzero(). So each dropped token repeats the write of a kept token of
    # its sequence or, if there is none, puts back what one slot already holds.
    batch, tokens = kept.shape
    sequence = torch.arange(batch, device=cache.device)[:, None]
    any_kept, stand_in = kept.max(1, keepdim=True)
    token = torch.arange(tokens, device=cache.device).where(kept, stand_in)
    slots = slots[sequence, token]
    old = cache[sequence, :, slots]
    cache[sequence, :, slots] = new[sequence, token].where(any_kept[..., None, None], old)
