"""`mtp.generate` and `mtp.decoder`. transformers prepares the request, and our loop serves it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import (
    Cache,
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
    StopStringCriteria,
)
from transformers.generation.utils import GenerateDecoderOnlyOutput

from mtp.decode.loop import Drafting, Loop
from mtp.decode.prompt import CACHE_NAMES, read_prompt
from mtp.decode.stats import Stats, timing
from mtp.decode.support import check_arguments, check_base, check_request
from mtp.decode.text import Text
from mtp.decode.withheld import withheld_arguments
from mtp.head.module import Head

Result = Tensor | GenerateDecoderOnlyOutput


@dataclass(frozen=True)
class Output:
    sequences: Tensor
    stats: Stats
    # With `return_dict_in_generate`, as in transformers' own output.
    scores: tuple[Tensor, ...] | None = None
    logits: tuple[Tensor, ...] | None = None
    cache: Cache | None = None


def generate(
    base: PreTrainedModel,
    head: Head,
    input_ids: Tensor | None = None,
    num_draft_tokens: int | Literal["auto"] = "auto",
    lookup: bool = True,
    **generate_kwargs: Any,
) -> Output:
    """Return what `base.generate(input_ids, **generate_kwargs)` does, in fewer passes.

    `num_draft_tokens` fixes the drafts per pass; "auto" follows their measured cost and gain.
    `lookup` also drafts from n-grams of the text so far. For one row, a `streamer` is given each
    pass's tokens together: the accepted drafts, and then the base's own next token.
    """
    stats = Stats()
    with _ending(generate_kwargs.get("streamer")), timing(stats, "other"):
        drafting = _drafting(head, num_draft_tokens, lookup)
        _check_input(input_ids, generate_kwargs.get("inputs_embeds"))
        # transformers acts on these before the loop, also when a generation config stores them.
        early = ("stop_strings", "token_healing")
        arguments = generate_kwargs | {n: _setting(n, base, generate_kwargs) for n in early}
        check_arguments(arguments)
        if arguments["stop_strings"] is not None:
            # Given a custom loop, transformers would look for a tokenizer that it has discarded.
            generate_kwargs["stop_strings"] = None

        def loop(model: PreTrainedModel, input_ids: Tensor, **prepared: Any) -> Result:
            return _decode(model, input_ids, drafting, arguments, stats, **prepared)

        generative: Any = base
        result = generative.generate(input_ids, custom_generate=loop, **generate_kwargs)
    if torch.is_tensor(result):
        return Output(result, stats)
    cache = next((result[name] for name in CACHE_NAMES if name in result), None)
    return Output(result.sequences, stats, result.scores, result.logits, cache)


def decoder(
    head: Head, num_draft_tokens: int | Literal["auto"] = "auto", lookup: bool = True
) -> Callable[..., Any]:
    """Return a loop for `base.generate(..., custom_generate=...)`. Threads may share it.

    The call returns what it would without the loop. The arguments are those of `mtp.generate`.
    """
    drafting = _drafting(head, num_draft_tokens, lookup)

    # Naming `stop_strings` makes transformers hand them over, where it would fail on them.
    def loop(
        model: PreTrainedModel, input_ids: Tensor, stop_strings: Any = None, **prepared: Any
    ) -> Result:
        arguments = withheld_arguments() | {"stop_strings": stop_strings}
        with _ending(arguments["streamer"]):
            check_arguments(arguments)
            return _decode(model, input_ids, drafting, arguments, Stats(), **prepared)

    return loop


def _drafting(head: Head, num_draft_tokens: int | Literal["auto"], lookup: bool) -> Drafting:
    depth = num_draft_tokens
    if not (depth == "auto" or (type(depth) is int and depth >= 0)):
        raise ValueError(f"num_draft_tokens must be 'auto', or 0 or more, got {depth!r}")
    if not isinstance(head, Head):
        raise TypeError(f"head must come from mtp.load_head, got {type(head).__name__}")
    return Drafting(head, None if depth == "auto" else depth, lookup and depth != 0)


def _check_input(input_ids: Tensor | None, embeds: Tensor | None) -> None:
    given, ndim = (embeds, 3) if input_ids is None else (input_ids, 2)
    if not torch.is_tensor(given) or given.ndim != ndim or given.numel() == 0:
        raise ValueError(
            "input_ids must be a tensor [batch, seq] with at least one token, such as "
            "tokenizer(text, return_tensors='pt').input_ids; or else pass inputs_embeds "
            "[batch, seq, hidden]"
        )


def _setting(name: str, base: PreTrainedModel, arguments: dict[str, Any]) -> Any:
    configs = (arguments.get("generation_config"), base.generation_config)
    stored = (getattr(config, name, None) for config in configs)
    return arguments.get(name, next((value for value in stored if value is not None), None))


@contextmanager
def _ending(streamer: Any) -> Iterator[None]:
    """End the stream after a failure too, so that its reader doesn't wait for ever."""
    try:
        yield
    finally:
        if streamer is not None:
            streamer.end()


def _decode(
    base: PreTrainedModel,
    input_ids: Tensor,
    drafting: Drafting,
    arguments: dict[str, Any],
    stats: Stats,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    **prepared: Any,
) -> Result:
    """`arguments` are the caller's own, and `prepared` what transformers made for the base."""
    check_base(base, drafting.head)
    prompt = read_prompt(input_ids, generation_config, prepared)
    criteria = _with_stop_strings(stopping_criteria, arguments)
    text = Text(input_ids, logits_processor, criteria, generation_config)
    check_request(base, prompt, text.room, generation_config, prepared)
    returns_dict = bool(generation_config.return_dict_in_generate)
    fills_cache = returns_dict or getattr(prompt.cache, "_is_user_defined", False)
    streamer = arguments.get("streamer")
    for gained in Loop(base, drafting, prompt, text, fills_cache, stats).run():
        if streamer is not None:
            tokens = torch.tensor(gained)
            for piece in [tokens.T] if len(input_ids) == 1 else tokens:
                streamer.put(piece)
    if not returns_dict:
        return text.ids
    fields: dict[str, Any] = {"sequences": text.ids, "scores": text.scores, "logits": text.logits}
    fields |= {name: prompt.cache for name in CACHE_NAMES if prepared.get(name) is not None}
    return GenerateDecoderOnlyOutput(**fields)


def _with_stop_strings(
    criteria: StoppingCriteriaList, arguments: dict[str, Any]
) -> StoppingCriteriaList:
    strings, tokenizer = arguments["stop_strings"], arguments.get("tokenizer")
    # As in transformers, the caller's own criterion of a kind replaces the configured one.
    if strings is None or any(type(rule) is StopStringCriteria for rule in criteria):
        return criteria
    if tokenizer is None:
        raise ValueError("`stop_strings` need the model's tokenizer; pass it as `tokenizer`")
    return StoppingCriteriaList([*criteria, StopStringCriteria(tokenizer, strings)])
