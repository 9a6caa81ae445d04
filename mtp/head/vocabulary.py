"""Choosing the frequent tokens that a head drafts from."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mtp.block.host import on_host

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_HOLD_OUT = 8
# A tokenizer numbers its tokens by how common they are, which tells of subjects that a short text
# misses. On SmolLM2-135M, this much of Zipf's law raised held-out coverage from 85.3% to 86.3%.
_ZIPF_WEIGHT, _ZIPF_OFFSET = 0.1, 300
# Special tokens are among the first ids or the last: Qwen3's in the last 293, of 151,936.
_SPECIAL_SHARE = 1 / 256


@dataclass(frozen=True)
class DraftVocab:
    token_ids: Tensor  # ascending
    coverage: float  # the share of the counted tokens that it holds


def is_draft_vocab(ids: Tensor, vocab_size: int) -> bool:
    """Say whether `ids` is a non-empty list of token ids."""
    is_list = ids.ndim == 1 and len(ids) > 0 and ids.dtype in (torch.int32, torch.int64)
    return is_list and bool(ids.min() >= 0 and ids.max() < vocab_size)


def by_rank(size: int, vocab_size: int, always: Iterable[int] = ()) -> list[int] | None:
    """Pick the first `size` ids and the special tokens, with no text. None stands for all."""
    last = range(vocab_size - int(vocab_size * _SPECIAL_SHARE), vocab_size)
    ids = {*range(min(size, vocab_size)), *last, *(n for n in always if 0 <= n < vocab_size)}
    return sorted(ids) if len(ids) < vocab_size else None


def most_frequent(counts: Tensor, size: int, always: Iterable[int] = ()) -> DraftVocab:
    """Pick `size` tokens by their `counts`, starting with those in `always`."""
    priority = counts.clone()
    priority[list(always)] = counts.max() + 1
    # Ties go to lower ids, which a BPE tokenizer gives to the more common tokens.
    chosen = priority.argsort(descending=True, stable=True)[:size].sort().values
    return DraftVocab(chosen, float(counts[chosen].sum() / counts.sum()))


def likeliest(
    logits_by_text: Iterable[Iterable[Tensor]], size: int, always: Iterable[int] = ()
) -> DraftVocab:
    """Pick `size` tokens by the sum of their probabilities under logits [positions, vocabulary].

    Unlike counting, that also ranks the tokens that a short text never came to. Every eighth text
    is held out, to give the coverage.
    """
    sums: dict[bool, Tensor] = {}
    for number, pieces in enumerate(logits_by_text):
        for logits in pieces:
            is_held_out, mass = number % _HOLD_OUT == 1, logits.float().softmax(-1).sum(0).cpu()
            sums[is_held_out] = mass + sums.get(is_held_out, 0)
    if len(sums) < 2:
        raise ValueError("the model wrote too little to choose tokens from; raise --tokens")
    zipf = 1 / (torch.arange(len(sums[False])) + _ZIPF_OFFSET)
    shares = sums[False] / sums[False].sum() + _ZIPF_WEIGHT * zipf / zipf.sum()
    chosen = most_frequent(shares, size, always).token_ids
    return DraftVocab(chosen, float(sums[True][chosen].sum() / sums[True].sum()))


@on_host()
def count_draft_vocab(
    tokenizer: "PreTrainedTokenizerBase", texts: Iterable[str], size: int
) -> DraftVocab:
    """Count the `size` most frequent tokens of `texts`, for `Head.set_draft_vocab`.

    The end token is always included.
    """
    if size < 1:
        raise ValueError(f"size must be 1 or more, got {size}")
    counts = torch.zeros(len(tokenizer), dtype=torch.long)
    for text in [texts] if isinstance(texts, str) else texts:
        ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False), dtype=torch.long)
        counts.index_add_(0, ids, torch.ones_like(ids))
    if not counts.any():
        raise ValueError("the texts hold no tokens; give a sample of what the model will write")
    end = tokenizer.eos_token_id
    return most_frequent(counts, size, [end] if isinstance(end, int) else [])
