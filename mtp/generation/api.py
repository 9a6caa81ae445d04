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

from mtp.engine.engine import Engine, engine_for
from mtp.engine.request import Drafting, Request
from mtp.engine.sequences import Sequences
from mtp.engine.stats import Stats, timing
from mtp.generation.prepared import CACHE_NAMES, read_prompt
from mtp.generation.support import check_arguments, check_base, check_request
from mtp.generation.withheld import withheld_arguments
from mtp.head.module import Head

MAX_TREE_SIZE = 255

Count = int | Literal["auto"]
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
    head: Head | None,
    input_ids: Tensor | None = None,
    num_draft_tokens: Count = "auto",
    lookup: bool = True,
    *,
    tree_size: Count = "auto",
    **generate_kwargs: Any,
) -> Output:
    """Return what `base.generate(input_ids, **generate_kwargs)` does, in fewer passes.

    Each pass verifies as large a tree of drafts as pays, or one of up to `tree_size`, or a chain of
    `num_draft_tokens`. `lookup` also drafts from n-grams of the text so far, and needs no `head`.
    For one row, a `streamer` is given each pass's tokens together: the accepted drafts, and then
    the base's own next token.
    """
    with _ending(generate_kwargs.get("streamer")):
        drafting = _drafting(head, num_draft_tokens, lookup, tree_size)
        return generate_on(None, base, drafting, input_ids, **generate_kwargs)


def generate_on(
    engine: Engine | None,
    base: PreTrainedModel,
    drafting: Drafting,
    input_ids: Tensor | None,
    **generate_kwargs: Any,
) -> Output:
    """Do the work of `generate`, on the base's own engine or on the one given."""
    stats = Stats()
    with timing(stats, "other"):
        _check_input(input_ids, generate_kwargs.get("inputs_embeds"))
        # transformers acts on these before the loop, also when a generation config stores them.
        early = ("stop_strings", "token_healing")
        arguments = generate_kwargs | {n: _setting(n, base, generate_kwargs) for n in early}
        check_arguments(arguments)
        if arguments["stop_strings"] is not None:
            # Given a custom loop, transformers would look for a tokenizer that it has discarded.
            generate_kwargs["stop_strings"] = None

        def loop(model: PreTrainedModel, input_ids: Tensor, **prepared: Any) -> Result:
            return _decode(engine, model, input_ids, drafting, arguments, stats, **prepared)

        generative: Any = base
        result = generative.generate(input_ids, custom_generate=loop, **generate_kwargs)
    if torch.is_tensor(result):
        return Output(result, stats)
    cache = next((result[name] for name in CACHE_NAMES if name in result), None)
    return Output(result.sequences, stats, result.scores, result.logits, cache)


def decoder(
    head: Head | None,
    num_draft_tokens: Count = "auto",
    lookup: bool = True,
    *,
    tree_size: Count = "auto",
) -> Callable[..., Any]:
    """Return a loop for `base.generate(..., custom_generate=...)`. Threads may share it.

    The call returns what it would without the loop. The arguments are those of `mtp.generate`.
    """
    drafting = _drafting(head, num_draft_tokens, lookup, tree_size)

    # Naming `stop_strings` makes transformers hand them over, where it would fail on them.
    def loop(
        model: PreTrainedModel, input_ids: Tensor, stop_strings: Any = None, **prepared: Any
    ) -> Result:
        arguments = withheld_arguments() | {"stop_strings": stop_strings}
        with _ending(arguments["streamer"]):
            check_arguments(arguments)
            return _decode(None, model, input_ids, drafting, arguments, Stats(), **prepared)

    return loop


def _drafting(head: Head | None, chain: Count, lookup: bool, tree: Count) -> Drafting:
    if not (chain == "auto" or (type(chain) is int and chain >= 0)):
        raise ValueError(f"num_draft_tokens must be 'auto', or 0 or more, got {chain!r}")
    if not (tree == "auto" or (type(tree) is int and 0 <= tree <= MAX_TREE_SIZE)):
        raise ValueError(f"tree_size must be 'auto', or from 0 to {MAX_TREE_SIZE}, got {tree!r}")
    if "auto" not in (chain, tree):
        raise ValueError(
            "num_draft_tokens asks for a chain and tree_size for a tree; give only one"
        )
    if not isinstance(head, Head | None):
        raise TypeError(f"head must come from mtp.load_head, or be None, got {type(head).__name__}")
    size = next((count for count in (chain, tree) if count != "auto"), None)
    return Drafting(head, size, branches=chain == "auto", lookup=lookup and size != 0)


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
    engine: Engine | None,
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
    pad = getattr(generation_config, "_pad_token_tensor", None)
    text = Sequences(input_ids, logits_processor, criteria, generation_config, pad)
    check_request(base, prompt, text.room, generation_config, prepared)
    returns_dict = bool(generation_config.return_dict_in_generate)
    fills_cache = returns_dict or getattr(prompt.cache, "_is_user_defined", False)
    streamer = arguments.get("streamer")
    request = Request(drafting, prompt, text, fills_cache, stats)
    for gained in (engine or engine_for(base)).decode(base, request):
        if streamer is not None:
            tokens = torch.tensor(gained)
            for piece in [tokens.T] if len(input_ids) == 1 else tokens:
                streamer.put(piece)
    ids = text.ids.to(input_ids.device)
    if not returns_dict:
        return ids
    fields: dict[str, Any] = {"sequences": ids, "scores": text.scores, "logits": text.logits}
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
