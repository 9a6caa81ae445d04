"""The router: one launch for its fp32 logits, and one in which each row picks its experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mtp_kernels.experts import Choice, Router
from mtp_kernels.settings import Norm
from mtp_kernels.triton_ops.layout import as_rows, unit_stride
from mtp_kernels.triton_ops.norm import rms_norm
from mtp_kernels.triton_ops.projection import library_linear
from mtp_kernels.triton_ops.runtime import COMPILER_OPTIONS, launching_on
from mtp_kernels.triton_ops.stack import mixed_product
from mtp_kernels.triton_ops.tiles import choose_router_tiles

_LOWEST = tl.constexpr(-1e30)  # for NaN, which still has to choose some experts


@triton.jit
def _drop_groups(ranked, TOP_GROUPS: tl.constexpr):
    """Put all but the best groups of `ranked` [groups, members] below every score."""
    groups, members = tl.arange(0, ranked.shape[0]), tl.arange(0, ranked.shape[1])[None, :]
    best = tl.max(ranked, 1)
    leaders = tl.min(tl.where(ranked == best[:, None], members, ranked.shape[1]), 1)
    merits = best + tl.max(tl.where(members == leaders[:, None], float("-inf"), ranked), 1)
    ties = (merits[None, :] == merits[:, None]) & (groups[None, :] < groups[:, None])
    ahead = tl.sum(((merits[None, :] > merits[:, None]) | ties).to(tl.int32), 1)
    return tl.where((ahead < TOP_GROUPS)[:, None], ranked, float("-inf"))


@triton.jit
def choose_kernel(
    logits_ptr,
    correction_ptr,
    experts_ptr,
    weights_ptr,
    least_sum,
    scale,
    IS_SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    MEMBERS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK_TOP: tl.constexpr,
):
    COUNT: tl.constexpr = GROUPS * MEMBERS
    row = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, BLOCK_GROUPS)[:, None], tl.arange(0, BLOCK_MEMBERS)[None, :]
    numbers, inside = groups * MEMBERS + members, (groups < GROUPS) & (members < MEMBERS)
    logits = tl.load(logits_ptr + row * COUNT + numbers, inside, float("-inf"))
    if IS_SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    ranked = scores
    if correction_ptr is not None:
        ranked += tl.load(correction_ptr + numbers, inside, 0.0).to(tl.float32)
    ranked = tl.where(inside, tl.where(ranked > _LOWEST, ranked, _LOWEST), float("-inf"))
    if TOP_GROUPS < GROUPS:
        ranked = _drop_groups(ranked, TOP_GROUPS)

    ranks = tl.arange(0, BLOCK_TOP)
    experts, weights = tl.zeros((BLOCK_TOP,), tl.int32), tl.zeros((BLOCK_TOP,), tl.float32)
    for rank in range(TOP_K):
        expert = tl.min(tl.where(ranked == tl.max(ranked), numbers, COUNT - 1))
        is_chosen = inside & (numbers == expert)
        experts = tl.where(ranks == rank, expert, experts)
        weights = tl.where(ranks == rank, tl.sum(tl.where(is_chosen, scores, 0.0)), weights)
        ranked = tl.where(is_chosen, float("-inf"), ranked)
    if least_sum is not None:
        weights /= tl.maximum(tl.sum(weights), least_sum)
    tl.store(experts_ptr + row * TOP_K + ranks, experts, ranks < TOP_K)
    tl.store(weights_ptr + row * TOP_K + ranks, weights * scale, ranks < TOP_K)


def launch(x: Tensor, norm: Norm, router: Router) -> Choice:
    shape, members = (*x.shape[:-1], router.top_k), router.weight.outputs // router.groups
    choice = Choice(*(x.new_empty(shape, dtype=dtype) for dtype in (torch.int64, torch.float32)))
    if x.numel() == 0:
        return choice
    with launching_on(x):
        logits = _logits(as_rows(x), norm, router)
        choose_kernel[(len(logits),)](
            logits, unit_stride(router.correction), *choice, router.least_sum, router.scale,
            router.is_sigmoid, router.groups, members, router.top_groups, router.top_k,
            *map(triton.next_power_of_2, (router.groups, members, router.top_k)),
            num_warps=1, **COMPILER_OPTIONS,
        )  # fmt: skip
    return choice


def _logits(x: Tensor, norm: Norm, router: Router) -> Tensor:
    tiles, gain = choose_router_tiles(len(x), router.weight.data, x.dtype), unit_stride(norm.gain)
    if tiles.library:
        return library_linear(rms_norm(x, gain, norm.eps).float(), *router.weight.tensors)
    return mixed_product(x, gain, [router.weight], norm.eps, tiles, torch.float32)
