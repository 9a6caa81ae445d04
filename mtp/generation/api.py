"""`mtp.generate` and `mtp.decoder`. transformers prepares the request, and our loop serves it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from mtp.draft.head import AnyHead
from mtp.draft.tree import Drafting
from mtp.engine.prefix_cache import PrefixCache
from mtp.engine.runtime import Runtime
from mtp.engine.stats import Stats, timing
from mtp.generation.call import Call, ending_on_failure, settings
from mtp.generation.inputs import cache_in
from mtp.generation.withheld import withheld_arguments
from mtp.limits import MAX_DRAFT_TOKENS, MAX_TREE_SIZE

Count = int | Literal["auto"]


@dataclass(frozen=True)
class Output:
    sequences: Tensor
    stats: Stats
    # With `return_dict_in_generate`, as in transformers' own output.
    scores: tuple[Tensor, ...] | None = None
    logits: tuple[Tensor, ...] | None = None
    cache: Cache | None = None
    attentions: tuple[tuple[Tensor, ...], ...] | None = None
    hidden_states: tuple[tuple[Tensor, ...], ...] | None = None


def generate(
    base: PreTrainedModel,
    head: AnyHead | None,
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
    with ending_on_failure(generate_kwargs.get("streamer")):
        drafting = checked_drafting(head, num_draft_tokens, lookup, tree_size)
        return generate_on(None, base, drafting, input_ids, **generate_kwargs)


def generate_on(
    runtime: Runtime | None,
    base: PreTrainedModel,
    drafting: Drafting,
    input_ids: Tensor | None,
    prefix_cache: PrefixCache | None = None,
    /,
    **generate_kwargs: Any,
) -> Output:
    """Do the work of `generate`, on the base's own runtime or on the one given."""
    _check_input(input_ids, generate_kwargs)
    config = settings(base, generate_kwargs)
    if (config.num_beams or 1) > 1:
        raise ValueError(
            "mtp.generate does not support beam search, which gains nothing from drafts; pass "
            "num_beams=1, or call model.generate"
        )
    given = generate_kwargs | ({} if input_ids is None else {"input_ids": input_ids})
    call = Call(
        drafting, given | {"stop_strings": config.stop_strings}, True, runtime, prefix_cache
    )
    generative: Any = base
    result = call.run(generative.generate, config, **given)
    if torch.is_tensor(result):
        return Output(result, call.stats)
    fields = {
        name: result.get(name) for name in ("scores", "logits", "attentions", "hidden_states")
    }
    return Output(result.sequences, call.stats, cache=cache_in(result), **fields)


class Decoder:
    """A loop for `base.generate(..., custom_generate=...)`. Threads may share it."""

    def __init__(self, drafting: Drafting) -> None:
        self._drafting = drafting
        self.stats: Stats | None = None  # of the call that ended last

    # Naming these two makes transformers hand them over. It would fail on `stop_strings` itself.
    def __call__(
        self,
        model: PreTrainedModel,
        input_ids: Tensor,
        stop_strings: Any = None,
        inputs_tensor: Any = None,
        **prepared: Any,
    ) -> Any:
        call = Call(self._drafting, withheld_arguments() | {"stop_strings": stop_strings})
        with ending_on_failure(call.arguments["streamer"]), timing(call.stats, "other"):
            result = call.loop(model, input_ids, inputs_tensor, **prepared)
        self.stats = call.stats
        return result


def decoder(
    head: AnyHead | None,
    num_draft_tokens: Count = "auto",
    lookup: bool = True,
    *,
    tree_size: Count = "auto",
) -> Decoder:
    """Return a loop for `base.generate(..., custom_generate=...)`, with the last call's `stats`.

    The call returns what it would without the loop. The arguments are those of `mtp.generate`.
    """
    return Decoder(checked_drafting(head, num_draft_tokens, lookup, tree_size))


def checked_drafting(
    head: AnyHead | None,
    num_draft_tokens: Count = "auto",
    lookup: bool = True,
    tree_size: Count = "auto",
) -> Drafting:
    chain, tree = num_draft_tokens, tree_size
    counts = ("num_draft_tokens", chain, MAX_DRAFT_TOKENS), ("tree_size", tree, MAX_TREE_SIZE)
    for name, count, most in counts:
        if not (count == "auto" or (type(count) is int and 0 <= count <= most)):
            raise ValueError(f"{name} must be 'auto', or from 0 to {most}, got {count!r}")
    if "auto" not in (chain, tree):
        raise ValueError(
            "num_draft_tokens asks for a chain and tree_size for a tree; give only one"
        )
    if not isinstance(head, AnyHead | None):
        hint = "; of the pair that mtp.load returns, give it the first" * isinstance(head, tuple)
        raise TypeError(
            f"head must come from mtp.load_head, or be None, got {type(head).__name__}{hint}"
        )
    size = next((count for count in (chain, tree) if count != "auto"), None)
    return Drafting(head, size, branches=chain == "auto", lookup=lookup and size != 0)


def _check_input(input_ids: Tensor | None, others: Mapping[str, Any]) -> None:
    embeds = others.get("inputs_embeds")
    given, ndim = (embeds, 3) if input_ids is None else (input_ids, 2)
    if given is None and any(map(torch.is_tensor, others.values())):
        return  # A base that captions an image starts its own text.
    if not torch.is_tensor(given) or given.ndim != ndim or given.numel() == 0:
        raise ValueError(
            "input_ids must be a tensor [batch, seq] with at least one token, such as "
            "tokenizer(text, return_tensors='pt').input_ids; or else pass inputs_embeds "
            "[batch, seq, hidden]"
        )
