"""`mtp.generate`: draft, check in one pass of the base, keep what the base would have written."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, cast
from weakref import WeakKeyDictionary, proxy

import torch
from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)

from mtp.decode.acceptance import AcceptanceRecord
from mtp.decode.base_model import BaseRunner
from mtp.decode.chain import prepared_step
from mtp.decode.depth import DepthControl
from mtp.decode.drafter import Drafter
from mtp.decode.lookup import Lookup
from mtp.decode.proposer import Proposer
from mtp.decode.support import check_adapter, check_arguments, check_request
from mtp.decode.text import Text
from mtp.head.module import Head
from mtp_kernels.cpu_linear import LinearTuner

_RESERVED_NEW_TOKENS = 256
_SOURCES = ("head", "lookup", "both")
_PHASES = ("prompt", "draft", "verify", "other")


@dataclass
class Stats:
    new_tokens: int = 0
    passes: int = 0  # of the base, the prompt's included
    # By draft position: the drafts that were judged, because all before them were accepted.
    drafted: list[int] = field(default_factory=list)
    accepted: list[int] = field(default_factory=list)
    drafted_by_source: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_SOURCES, 0))
    accepted_by_source: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_SOURCES, 0))
    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_PHASES, 0.0))

    @property
    def tokens_per_pass(self) -> float:
        return self.new_tokens / self.passes

    def _count_pass(self, drafts: list[int], tokens: list[int]) -> None:
        self.new_tokens += len(tokens)
        self.passes += 1
        for position, (draft, token) in enumerate(zip(drafts, tokens, strict=False)):
            if position == len(self.drafted):
                self.drafted.append(0)
                self.accepted.append(0)
            self.drafted[position] += 1
            self.accepted[position] += draft == token


@dataclass(frozen=True)
class Output:
    sequences: Tensor
    stats: Stats


@dataclass
class _Experience:
    """What earlier calls measured for one head with one base."""

    tuner: LinearTuner = field(default_factory=LinearTuner)
    control: DepthControl = field(default_factory=DepthControl)
    greedy: AcceptanceRecord = field(default_factory=AcceptanceRecord)
    sampled: AcceptanceRecord = field(default_factory=AcceptanceRecord)


def generate(
    base: PreTrainedModel,
    head: Head,
    input_ids: Tensor,
    num_draft_tokens: int | Literal["auto"] = "auto",
    lookup: bool = True,
    **generate_kwargs: Any,
) -> Output:
    """Return what `base.generate(input_ids, **generate_kwargs)` does, in fewer passes.

    `num_draft_tokens` fixes the drafts per pass; "auto" follows their measured cost and gain.
    `lookup` also drafts from n-grams of the text so far. A `streamer` is given each pass's
    tokens together: the accepted drafts, and then the base's own next token.
    """
    depth = None if num_draft_tokens == "auto" else num_draft_tokens
    if not (depth is None or (type(depth) is int and depth >= 0)):
        raise ValueError(f"num_draft_tokens must be 'auto', or 0 or more, got {depth!r}")
    if not isinstance(head, Head):
        raise TypeError(f"head must come from mtp.load_head, got {type(head).__name__}")
    if not torch.is_tensor(input_ids) or input_ids.ndim != 2 or input_ids.numel() == 0:
        raise ValueError(
            "input_ids must be a tensor [1, seq] with at least one token, such as "
            "tokenizer(text, return_tensors='pt').input_ids"
        )
    check_arguments(base, input_ids, generate_kwargs)
    check_adapter(base)
    streamer = generate_kwargs.get("streamer")
    experience = head.memo.setdefault("bases", WeakKeyDictionary()).setdefault(base, _Experience())
    stats = Stats()

    # transformers prepares the request, and then calls this in place of its own loop.
    def loop(
        model: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: LogitsProcessorList,
        stopping_criteria: StoppingCriteriaList,
        generation_config: GenerationConfig,
        **model_kwargs: Any,
    ) -> Tensor:
        check_request(model, input_ids, generation_config, model_kwargs)
        _check_vocabulary(model, head)
        text = Text(input_ids, logits_processor, stopping_criteria, generation_config)
        record = experience.sampled if generation_config.do_sample else experience.greedy
        with _borrowed_drafter(head) as drafter:
            index = Lookup() if lookup else None
            proposer = Proposer(drafter, index, depth, experience.control, record)
            for drafts, tokens in _passes(model, head, text, proposer, experience):
                stats._count_pass(drafts, tokens)
                if streamer is not None:
                    streamer.put(torch.tensor([tokens]))
        if streamer is not None:
            streamer.end()
        return text.ids

    generative: Any = base
    return Output(generative.generate(input_ids, custom_generate=loop, **generate_kwargs), stats)


def _passes(
    base: PreTrainedModel, head: Head, text: Text, proposer: Proposer, experience: _Experience
) -> Iterator[tuple[list[int], list[int]]]:
    """Complete `text`, and yield each pass's drafts and the tokens that it gave."""
    capacity = len(text) + min(text.room, _RESERVED_NEW_TOKENS)
    runner = BaseRunner(base, capacity, experience.tuner)
    proposer.observe(text.ids[0].tolist())
    fed, is_prompt = text.ids, True
    drafts: list[int] = []
    while True:
        start = time.perf_counter()
        logits, hidden = runner.forward(fed, keep=len(drafts) + 1)
        tokens = text.extend(logits[0], drafts)
        if not is_prompt:
            experience.control.record_pass(len(drafts), time.perf_counter() - start, len(tokens))
        is_prompt = False
        proposer.observe(tokens)
        yield drafts, tokens
        if text.is_finished:
            return
        rejected = len(drafts) + 1 - len(tokens)
        runner.drop(rejected)
        verified = hidden[:, : hidden.shape[1] - rejected].to(head.output.device)
        next_token_ids = text.ids[:, -verified.shape[1] :].to(head.output.device)
        # Past its context a base may fail, where plain decoding would have ended first.
        room = max(0, min(text.room - 1, runner.context_length - len(text)))
        drafts = proposer.propose(next_token_ids, verified, room)
        fed = torch.tensor([[tokens[-1], *drafts]])


def _check_vocabulary(base: PreTrainedModel, head: Head) -> None:
    shape = base.get_output_embeddings().weight.shape
    if shape != head.output.shape:
        raise ValueError(
            f"the head is for a base with output matrix {list(head.output.shape)}, and this one's "
            f"is {list(shape)}; load a head for it with mtp.load_head(base)"
        )


@contextmanager
def _borrowed_drafter(head: Head) -> Iterator[Drafter]:
    """Reuse the last call's drafter, and with it its CUDA graphs."""
    drafter = head.memo.pop("idle_drafter", None)
    if drafter is None or drafter.step is not prepared_step(head):
        drafter = Drafter(cast(Head, proxy(head)))  # The head will own it: avoid a cycle.
    yield drafter
    drafter.reset()
    head.memo["idle_drafter"] = drafter
