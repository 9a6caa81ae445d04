"""Each operation as model code writes it. `norm` is Llama's RMSNorm, or a fused one."""

import warnings
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from kernel_checks.examples import STAGES


def eager_norm(x, gain, eps):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def fused_norm(x, gain, eps):
    """One kernel on a GPU."""
    return F.rms_norm(x, gain.shape, gain, eps)


def norm_concat_linear(a, norm):
    halves = norm(a.embeds, a.embed_gain, a.eps), norm(a.hidden, a.hidden_gain, a.eps)
    return F.linear(torch.cat(halves, -1), a.weight)


def norm_qkv_rope(a, norm):
    batch, kv_heads, _, size = a.key_cache.shape
    qkv = F.linear(norm(a.x, a.gain, a.eps), a.weight).unflatten(-1, (-1, size))
    cos, sin = a.cos_sin[a.positions, None].to(qkv.dtype).chunk(2, -1)
    even, odd = qkv[:, :, :-kv_heads, 0::2], qkv[:, :, :-kv_heads, 1::2]
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)
    texts = torch.arange(batch, device=qkv.device)[:, None]
    a.key_cache[texts, :, a.positions] = turned[:, :, -kv_heads:]
    a.value_cache[texts, :, a.positions] = qkv[:, :, -kv_heads:]
    return turned[:, :, :-kv_heads]


def cache_attention(a, _norm):
    """The cases fill the cache, so the peers need no mask and get their fastest kernels."""
    q = a.q.transpose(1, 2)
    seen = F.scaled_dot_product_attention(q, a.key_cache, a.value_cache, enable_gqa=True)
    return seen.transpose(1, 2).flatten(2)


def norm_gate(a, norm):
    return a.values * F.linear(norm(a.x, a.gain, a.eps), a.weight).sigmoid()


def linear_residual(a, _norm):
    return a.residual + F.linear(a.x, a.weight)


def norm_swiglu(a, norm):
    gate, up = F.linear(norm(a.x, a.gain, a.eps), a.weight).chunk(2, -1)
    return F.silu(gate) * up


def norm_argmax(a, norm):
    normed = norm(a.x, a.gain, a.eps)
    probability, token = F.linear(normed, a.weight).float().softmax(-1).max(-1)
    return normed, token, probability


def norm_topk(a, norm):
    normed = norm(a.x, a.gain, a.eps)
    scores = F.linear(normed, a.weight).float()
    if a.temperature != 1:
        scores = scores / a.temperature
    if a.noise is not None:
        scores = scores + a.noise
    probabilities, tokens = scores.softmax(-1).topk(a.k)
    return normed, tokens, probabilities


def norm_linear(a, norm):
    normed = norm(a.x, a.gain, a.eps)
    return normed, F.linear(normed, a.weight)


def compiled(function):
    torch.compiler.reset()  # Otherwise the many shapes would exhaust the recompilation limit.
    return torch.compile(function, fullgraph=True, dynamic=False)


def operation_peer(method, example):
    """Return a function that runs the example by `method`, or `None` if it has no such form."""
    plain, arguments = globals()[STAGES[example.stage][0]], SimpleNamespace(**example.arguments)
    if method == "eager":
        return partial(plain, arguments, eager_norm)
    if method == "compile":
        return partial(compiled(plain), arguments, eager_norm)
    if example.stage == "concat" and arguments.weight.is_cuda:
        return _one_norm_kernel_then_cublas(example, arguments)
    has_norm = "eps" in example.arguments
    return partial(plain, arguments, fused_norm) if has_norm else None


def _one_norm_kernel_then_cublas(example, a):
    """Use vLLM's kernel for both norms and the concatenation, or without vLLM, our like of it."""
    try:
        from vllm.models.deepseek_v32.common.kernels import fused_eh_norm
    except ImportError as error:
        if error.name != "vllm":
            warnings.warn(
                f"vLLM's kernel is unusable ({error}); timing ours of its kind", stacklevel=1
            )
        from mtp_kernels.triton_ops.tiles import choose_tiles

        return partial(example.launch, choose_tiles(1 << 20, a.weight, a.weight.dtype))
    embeds, hidden = a.embeds.flatten(0, 1), a.hidden.flatten(0, 1)
    positions = torch.ones(len(embeds), dtype=torch.long, device=embeds.device)

    def run():
        joined = fused_eh_norm(positions, embeds, hidden, a.embed_gain, a.hidden_gain, a.eps)
        return F.linear(joined, a.weight).view_as(a.embeds)

    return run
