"""The attention's inputs: RMSNorm, the q/k/v projection, RoPE and the cache write."""

import torch
from torch import Tensor

from mtp_kernels.backend import Backend, needs_grad, resolve_backend
from mtp_kernels.torch_linear import linear
from mtp_kernels.validation import check_activations, check_caches, check_tensor, check_weight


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
    backend: Backend = "auto",
) -> Tensor:
    """Write each token's key and value to the caches, and return its queries [B, S, heads, D].

    `x` is [B, S, H]. `weight` [(heads + 2 * kv_heads) * D, H] stacks the q, k and v rows, and
    the caches are [B, kv_heads, capacity, D]. `positions` [B, S] gives each token's RoPE position
    and cache slot, distinct within a sequence. A token whose position is negative, or not below
    the capacity, writes nothing. `cos_sin` is fp32 [capacity or more, D]: D/2 cosines, then D/2
    sines. `interleaved` rotates the pairs (2i, 2i + 1), as ERNIE does, and not (i, i + D/2).
    """
    check_activations("x", x, ("batch", "tokens", "hidden"))
    check_tensor("gain", gain, x.shape[-1:], x)
    outputs = check_weight(weight, weight_scale, x.shape[-1], x)
    check_tensor("bias", bias, (outputs,), x)
    check_tensor("positions", positions, x.shape[:2], x, (torch.int64,))
    kv_heads, capacity, head_dim = check_caches(key_cache, value_cache, x)
    if outputs % (kv_heads * head_dim) or outputs < 3 * kv_heads * head_dim:
        raise ValueError(
            f"weight must have (heads + 2 * {kv_heads}) * {head_dim} rows to match the caches, "
            f"with heads a multiple of {kv_heads}, got {outputs}"
        )
    if cos_sin.ndim != 2 or cos_sin.shape[0] < capacity:
        raise ValueError(
            f"cos_sin must have shape [{capacity} or more, {head_dim}], got {list(cos_sin.shape)}"
        )
    check_tensor("cos_sin", cos_sin, (cos_sin.shape[0], head_dim), x, (torch.float32,))
    for name, cache in (("key_cache", key_cache), ("value_cache", value_cache)):
        if any(step == 0 and n > 1 for step, n in zip(cache.stride(), cache.shape, strict=True)):
            raise ValueError(f"{name} is written in place, so it must not be an expanded view")

    tensors = (x, gain, weight, weight_scale, bias, positions, cos_sin, key_cache, value_cache)
    if resolve_backend(backend, *tensors) == "torch":
        return _reference(*tensors, eps, interleaved)
    from mtp_kernels.triton_ops.qkv import operation

    out: Tensor = operation(*tensors, eps, interleaved)
    return out


def _reference(
    x: Tensor,
    gain: Tensor,
    weight: Tensor,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    positions: Tensor,
    cos_sin: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    eps: float,
    interleaved: bool,
) -> Tensor:
    _, kv_heads, capacity, head_dim = key_cache.shape
    qkv = linear(torch.rms_norm(x, gain.shape, gain, eps), weight, weight_scale, bias)
    qkv = qkv.unflatten(-1, (-1, head_dim))
    slots = positions.clamp(0, capacity - 1)
    rotated = _rotate(qkv[:, :, :-kv_heads], cos_sin[slots].unsqueeze(2), interleaved)
    kept = slots == positions
    _write(key_cache, rotated[:, :, -kv_heads:], slots, kept)
    _write(value_cache, qkv[:, :, -kv_heads:], slots, kept)
    return rotated[:, :, :-kv_heads]


def _rotate(x: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    cos, sin = cos_sin.chunk(2, -1)
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    pair = (first * cos - second * sin, second * cos + first * sin)
    return torch.stack(pair, -1 if interleaved else -2).flatten(-2).to(x.dtype)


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
