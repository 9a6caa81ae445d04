"""The ways of decoding that are compared, each timed in the same way."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from mtp.checkpoint.base import end_tokens
from mtp.checkpoint.loading import base_norm
from mtp.draft.head import AnyHead, kind_of
from mtp.evaluate.names import MethodName
from mtp.generation.api import Count, generate
from mtp.head.config import CONVENTIONS
from mtp.head.folder import BASE_GAIN
from mtp.head.module import Head
from mtp.target.runner import input_device

# What `--conventions` tries beside the head's own. Today's vLLM has mended only the RoPE.
OTHER_CONVENTIONS: Mapping[str, Mapping[str, Any]] = {
    "vllm-legacy": CONVENTIONS["vllm-legacy"],
    "vllm": {**CONVENTIONS["vllm-legacy"], "rope_interleaved": True},
    "paddle": CONVENTIONS["paddle"],
}


@dataclass(frozen=True)
class Trial:
    """One method's answer to one batch."""

    texts: list[list[int]]  # Each row's new tokens, its end token included.
    seconds: float
    first_token_seconds: float
    passes: int  # Of the base, counted once for each row that was still writing.
    stats: dict[str, Any] = field(default_factory=dict)
    # Those that came at `first_token_seconds`, if not one a row: a peer drafts in its first pass.
    first_tokens: int | None = None


@dataclass(frozen=True)
class Method:
    name: MethodName
    # Takes rows of prompt tokens, and arguments for `generate`.
    decode: Callable[[Sequence[list[int]], Mapping[str, Any]], Trial]


def with_transformers(name: MethodName, base: PreTrainedModel, **speculation: Any) -> Method:
    """`base.generate`, with the arguments that switch a peer on."""
    return Method(name, lambda rows, options: timed_generate(base, rows, options, **speculation))


def timed_generate(
    base: PreTrainedModel, rows: Sequence[list[int]], options: Mapping[str, Any], **speculation: Any
) -> Trial:
    stock: Any = type(base)  # `mtp.enable` replaces the instance's own `generate`.
    inputs, clock = _padded(rows, base), _Clock()
    sequences = stock.generate(base, **inputs, **options, **speculation, streamer=clock)
    texts = _new_tokens(sequences, rows, base)
    # transformers speculates on one row only, and streams once for each pass.
    passes = clock.puts if speculation else sum(map(len, texts))
    first_tokens = min(clock.first_tokens, len(texts[0])) if speculation else None
    return Trial(texts, clock.elapsed(), clock.first_token_seconds, passes, {}, first_tokens)


def with_head(name: MethodName, base: PreTrainedModel, head: AnyHead | None) -> Method:
    """`mtp.generate`. A head learns from its calls, so each method needs a `Head` of its own."""
    if head is None:  # Then it is the base's engine that learns, and a copy gets its own.
        base = copy.copy(base)
    elif convention := OTHER_CONVENTIONS.get(name.variant or ""):
        if not isinstance(head, Head):
            raise ValueError(
                f"conventions are those of MTP heads, and one --head is of the kind "
                f"{kind_of(head)!r}; leave out --conventions"
            )
        head = _under(head, convention, base)
    elif not isinstance(head, Head):
        head = copy.copy(head)  # The methods share its weights.
    size: Count = name.numbers[0] if name.numbers else "auto"
    chain: Count = "auto" if name.family == "tree" else size
    tree: Count = size if name.family == "tree" else "auto"

    def decode(rows: Sequence[list[int]], options: Mapping[str, Any]) -> Trial:
        inputs, clock = _padded(rows, base), _Clock()
        out = generate(
            base,
            head,
            num_draft_tokens=chain,
            tree_size=tree,
            lookup=name.family != "head",
            **inputs,
            **options,
            streamer=clock,
        )
        texts = _new_tokens(out.sequences, rows, base)
        seconds, stats = clock.elapsed(), out.stats
        return Trial(texts, seconds, clock.first_token_seconds, stats.passes, asdict(stats))

    return Method(name, decode)


def _under(head: Head, convention: Mapping[str, Any], base: PreTrainedModel) -> Head:
    config = replace(head.config, **convention)
    changed = Head(config, head.embeddings, head.output, backend=head.backend)
    state = head.state_dict()
    if config.hidden_before_norm:
        state[BASE_GAIN] = base_norm("--conventions", base).to(head.output)
    changed.load_state_dict(state, assign=True)
    changed.set_draft_vocab(head.draft_vocab)
    changed.draft_format = head.draft_format
    return changed


class _Clock:
    """A streamer that notes when tokens come. Its first call holds the prompt."""

    def __init__(self) -> None:
        self.puts, self.first_tokens, self.first_token_seconds = -1, 0, 0.0
        self._start = time.perf_counter()

    def put(self, tokens: Tensor) -> None:
        self.puts += 1
        if self.puts == 1:
            self.first_tokens, self.first_token_seconds = tokens.numel(), self.elapsed()

    def end(self) -> None:
        pass

    def elapsed(self) -> float:
        return time.perf_counter() - self._start


def _padded(rows: Sequence[list[int]], base: PreTrainedModel) -> dict[str, Any]:
    width = max(map(len, rows))
    ids = [[0] * (width - len(row)) + row for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return {
        "input_ids": torch.tensor(ids, device=input_device(base)),
        "attention_mask": torch.tensor(mask, device=input_device(base)),
    }


def _new_tokens(
    sequences: Tensor, rows: Sequence[list[int]], base: PreTrainedModel
) -> list[list[int]]:
    """Cut off the prompts, and the padding that follows a row's end."""
    ends, texts = end_tokens(base), sequences[:, max(map(len, rows)) :].tolist()
    stops = (next((i + 1 for i, t in enumerate(text) if t in ends), None) for text in texts)
    return [text[:stop] for text, stop in zip(texts, stops, strict=True)]
