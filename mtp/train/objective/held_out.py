"""What a head would gain on text that it doesn't train on, drafting three tokens a pass."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from mtp.head.module import Head
from mtp.train.corpus.shards import Microbatch
from mtp.train.objective.unroll import Chains, take

DRAFTS = 3
QUICK_MICROBATCHES = 4
_VOCABULARY_CHUNK = 16384  # rows of the output matrix that are widened to fp32 at once
_FEWEST_TEXTS = 4  # to judge a gain by
_LEAST_GAIN = 1.02

Verdict = Literal["gain", "unclear", "none"]


@dataclass
class Score:
    # By depth: the chains that got that far, and those whose draft was right.
    tried: list[int] = field(default_factory=lambda: [0] * DRAFTS)
    right: list[int] = field(default_factory=lambda: [0] * DRAFTS)
    tokens: int = 0
    passes: list[int] = field(default_factory=list)  # that decoding would take, for each text

    @property
    def acceptance(self) -> list[float]:
        """How often each draft is right, given that the earlier ones were."""
        return [round(r / max(t, 1), 4) for r, t in zip(self.right, self.tried, strict=True)]

    @property
    def tokens_per_pass(self) -> float:
        return round(self.tokens / max(sum(self.passes), 1), 4)


def expected_length(acceptance: list[float]) -> float:
    """Return the tokens of a pass that starts anywhere. It varies less than a decoding's count."""
    return 1.0 + sum(accumulate(acceptance, mul))


def measure(
    heads: Sequence[Head], batches: list[Microbatch], deadline: float = math.inf
) -> list[Score]:
    """Score each head with its own draft vocabulary, all on the same texts.

    After the first, it leaves out the microbatches for which there is no time.
    """
    scores, started = [Score() for _ in heads], time.monotonic()
    for count, batch in enumerate(batches, 1):
        best = _choices(heads[0].output, batch.hidden, None)
        for head, score in zip(heads, scores, strict=True):
            _add(score, head, batch, best, head.draft_vocab)
        now = time.monotonic()
        if now + (now - started) / count > deadline:
            break
    return scores


def quick_acceptance(head: Head, batches: list[Microbatch], frequent: Tensor) -> list[float]:
    """Estimate acceptance from a few texts, choosing among their tokens and `frequent` ones."""
    batches, score = batches[:QUICK_MICROBATCHES], Score()
    ids = torch.cat([frequent, *(batch.tokens.flatten() for batch in batches)]).unique()
    for batch in batches:
        _add(score, head, batch, _choices(head.output, batch.hidden, ids), ids)
    return score.acceptance


def verdict(before: Score, after: Score) -> Verdict:
    """A gain is clear if it is at least 2%, and twice its standard error over the texts."""
    saved = [old - new for old, new in zip(before.passes, after.passes, strict=True)]
    if sum(saved) <= 0:
        return "none"
    if len(saved) < _FEWEST_TEXTS or after.tokens_per_pass < _LEAST_GAIN * before.tokens_per_pass:
        return "unclear"
    return "gain" if sum(saved) > 2 * statistics.stdev(saved) * len(saved) ** 0.5 else "unclear"


@torch.no_grad()
def _add(score: Score, head: Head, batch: Microbatch, best: Tensor, vocab: Tensor | None) -> None:
    """A chain goes on while its drafts are both the base's `best` choice and the text's token."""
    count, length = batch.tokens.shape
    index = torch.arange(length, device=best.device).expand(count, -1)
    chains = Chains(head, batch.tokens, batch.hidden, index)
    accepted = torch.zeros_like(batch.tokens)
    alive = chains.starts < length - 1 - DRAFTS
    for step in range(DRAFTS):
        alive = alive & take(batch.written, (chains.starts + step + 2).clamp(max=length - 1))
        if not alive.any():
            break
        score.tried[step] += int(alive.sum())
        keep = (2 * alive + (chains.starts < length - 1 - DRAFTS)).topk(int(alive.sum(1).max()))[1]
        drafts = _choices(head.output, chains.step(keep), vocab)
        alive = take(alive, keep) & (drafts == take(best, chains.starts + step + 1))
        score.right[step] += int(alive.sum())
        accepted.scatter_add_(1, chains.starts, alive.long())
        alive = alive & (drafts == take(batch.tokens, chains.starts + step + 2))
    score.tokens += int(batch.written.sum())
    score.passes += map(_count_passes, batch.written.tolist(), accepted.tolist())


def _count_passes(written: list[bool], accepted: list[int]) -> int:
    """Follow decoding. `accepted[i]` counts the right drafts that start with token `i + 2`."""
    place = passes = 0
    while place < len(written):
        passes += written[place]
        # An answer's first token comes from the pass that reads the prompt.
        has_drafts = place >= 2 and written[place] and written[place - 1]
        place += 1 + (accepted[place - 2] if has_drafts else 0)
    return passes


def _choices(output: Tensor, states: Tensor, vocab: Tensor | None) -> Tensor:
    """Return each state's likeliest token. The logits' scale and cap keep their order."""
    ids = torch.arange(len(output), device=output.device) if vocab is None else vocab
    parts = ids.split(_VOCABULARY_CHUNK)
    peaks = [F.linear(states, output[part].float()).max(-1) for part in parts]
    tokens = torch.stack([part[peak.indices] for part, peak in zip(parts, peaks, strict=True)])
    return tokens.gather(0, torch.stack([peak.values for peak in peaks]).argmax(0)[None])[0]
