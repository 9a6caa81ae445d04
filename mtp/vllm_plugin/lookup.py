"""Choosing each draft from the head's best token and from what has followed the text's ending.

Where the head is unsure, the draft is what followed a match of up to 8 tokens.

The texts stay on the device and the host waits for nothing, so this can be part of a CUDA graph.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

LONGEST = 8  # of the endings that are compared
# Lookup wins if its match's length times this is above the head's probability. Values from 0.1 to
# 0.2 came within a point of each other, on SmolLM2's answers to model-written prompts.
WORTH = 0.15
_BLOCK = 1024


@triton.jit  # type: ignore[untyped-decorator]
def choose_drafts_kernel(  # type: ignore[no-untyped-def]
    tokens_ptr,
    probabilities_ptr,
    texts_ptr,
    texts_stride,
    capacity,
    lengths_ptr,
    slots_ptr,
    drafts_ptr,
    drafts_stride,
    step_ptr,
    out_ptr,
    vocab_size,
    WORTH: tl.constexpr,
    LONGEST: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0)
    slot = tl.load(slots_ptr + row).to(tl.int64)
    length = tl.minimum(tl.load(lengths_ptr + slot, slot >= 0, 0), capacity)
    text, step = texts_ptr + slot * texts_stride, tl.load(step_ptr).to(tl.int32)

    back = tl.arange(0, LONGEST)  # The ending, newest first: this pass's drafts, then the text.
    drafted = tl.load(drafts_ptr + row * drafts_stride + step - 1 - back, back < step, 0)
    place = length + step - 1 - back
    written = tl.load(text + place, (back >= step) & (place >= 0), -1)
    ending = tl.where(back < step, drafted.to(tl.int32), written)

    best = tl.zeros((BLOCK,), tl.int64)  # A match's length over its place: longest, then newest.
    for start in range(0, length, BLOCK):
        followers = start + tl.arange(0, BLOCK)
        before = followers[:, None] - 1 - back[None, :]
        earlier = tl.load(text + before, (before >= 0) & (followers[:, None] < length), -2)
        matched = tl.min(tl.where(earlier == ending[None, :], LONGEST, back[None, :]), 1)
        best = tl.maximum(best, (matched.to(tl.int64) << 32) + followers)
    found = tl.max(best)
    longest = found >> 32
    token = tl.load(text + (found - (longest << 32)), longest > 0, -1)

    # A multimodal prompt can hold ids that are no tokens.
    is_token = (token >= 0) & (token < vocab_size)
    wins = is_token & (longest.to(tl.float32) * WORTH > tl.load(probabilities_ptr + row))
    tl.store(out_ptr + row, tl.where(wins, token.to(tl.int64), tl.load(tokens_ptr + row)))


def choose_drafts(
    tokens: Tensor,
    probabilities: Tensor,
    texts: Tensor,
    lengths: Tensor,
    slots: Tensor,
    drafts: Tensor,
    step: Tensor,
    vocab_size: int,
) -> Tensor:
    """Return [n] drafts, given the head's [n] best `tokens` and their `probabilities`.

    Row `i` continues the first `lengths[slots[i]]` int32 tokens of `texts[slots[i]]`, and then the
    first `step` of `drafts[i]`. A slot of -1 is padding.
    """
    out = tokens.new_empty(tokens.shape, dtype=torch.int64)
    choose_drafts_kernel[(len(tokens),)](
        *(tokens.contiguous(), probabilities.contiguous()),
        *(texts, texts.stride(0), texts.shape[1], lengths, slots),
        *(drafts, drafts.stride(0), step, out, vocab_size),
        WORTH=WORTH,
        LONGEST=LONGEST,
        BLOCK=_BLOCK,
        num_warps=8,
    )
    return out
