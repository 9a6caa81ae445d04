"""How a request's tokens are chosen: by its fields, its `generation_config`, then the model's."""

from dataclasses import dataclass, replace
from typing import Any

from transformers import GenerationConfig, RepetitionPenaltyLogitsProcessor

from mtp.checkpoint.base import token_list
from mtp.engine.sampler import SamplingParams
from mtp.grammar.grammar import Grammar
from mtp.limits import TEMPERATURES
from mtp.server.errors import ApiError, unsupported
from mtp.server.fields import Body, GenerationOptions, Sampling
from mtp.server.model import ServedModel
from mtp.server.penalties import LogitBias, Penalties

DEFAULT_MAX_TOKENS = 1024

_SAMPLING = ("temperature", "top_k", "top_p", "min_p")
# The options that can't change the text of a first sequence. With `_TAKEN`, any other that is set
# needs `generate`.
_INERT = {
    *("max_length", "pad_token_id", "bos_token_id", "decoder_start_token_id", "use_cache"),
    *("cache_implementation", "cache_config", "max_cache_len", "compile_config", "disable_compile"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "transformers_version", "_from_model_config", "_commit_hash"),
}
_TAKEN = GenerationOptions.model_fields.keys()
_UNSET = vars(GenerationConfig()) | GenerationConfig._get_default_generation_params()


@dataclass(frozen=True)
class Settings:
    params: SamplingParams  # of the first choice
    stop_strings: list[str]
    silent_ends: frozenset[int]  # The other end tokens are ordinary text, which the answer keeps.
    grammar: Grammar | None
    beyond_engine: list[str]  # the options that are set, and that only `generate` takes
    overrides: dict[str, Any]  # those of that kind that the request gave

    def for_choice(self, index: int) -> SamplingParams:
        seed = None if self.params.seed is None else (self.params.seed + index) % 2**64
        constraint = None if self.grammar is None else self.grammar.constraint()
        return replace(self.params, seed=seed, constraint=constraint)


def resolve(
    model: ServedModel, body: Body, prompt_length: int, grammar: Grammar | None = None
) -> Settings:
    options = _options(model, body)
    stops = [stop for stop in options["stop_strings"] or () if stop]
    stop_tokens = [model.special_tokens[stop] for stop in stops if stop in model.special_tokens]
    is_sampled = options["do_sample"] and options["temperature"] >= TEMPERATURES[0]
    params = SamplingParams(
        max_tokens=min(options["max_new_tokens"], model.context - prompt_length),
        temperature=options["temperature"] if is_sampled else 0.0,
        top_k=max(options["top_k"], 0),
        top_p=options["top_p"],
        min_p=options["min_p"] or 0.0,
        seed=options.get("seed"),
        stop_token_ids=frozenset(token_list(options["eos_token_id"]) + stop_tokens),
        logprobs=body.alternatives,
        processors=_processors(model, body, options["repetition_penalty"], prompt_length),
    )
    if options.get("num_beams") not in (None, *range(1, model.max_sequences + 1)):
        message = f"`generation_config.num_beams` must be from 1 to {model.max_sequences}"
        raise ApiError(f"{message}; lower it, or raise --max-num-seqs", "generation_config")
    rest = _UNSET.keys() - _INERT - _TAKEN
    beyond = sorted(name for name in rest if options.get(name) not in (None, _UNSET[name]))
    given = {name: options[name] for name in rest if options.get(name) != model.defaults.get(name)}
    ends = token_list(model.defaults["eos_token_id"])
    silent = params.stop_token_ids & {*ends, *model.special_tokens.values()}
    return Settings(params, stops, silent, grammar, beyond, given)


def _options(model: ServedModel, body: Body) -> dict[str, Any]:
    config = body.generation_config.model_dump(exclude_none=True)
    if unknown := config.keys() - model.defaults.keys() - _UNSET.keys() - _TAKEN:
        raise unsupported("generation_config", f"`{min(unknown)}` is not an option of generation")
    fields = body.model_dump(include=set(Sampling.model_fields), exclude_none=True)
    if body.max_tokens is not None:
        fields["max_new_tokens"] = body.max_tokens
    if body.stop is not None:
        fields["stop_strings"] = body.stop
    longest = max(model.defaults["max_new_tokens"] or 0, DEFAULT_MAX_TOKENS)
    asks_to_sample = {"do_sample": True} if fields.keys() & _SAMPLING else {}
    options = model.defaults | {"max_new_tokens": longest} | asks_to_sample | config | fields
    if isinstance(stop := options["stop_strings"], str):  # A model's config may have just one.
        options["stop_strings"] = [stop]
    return options


def _processors(model: ServedModel, body: Body, repetition: float, start: int) -> tuple[Any, ...]:
    processors: list[Any] = []
    if body.logit_bias:
        if max(body.logit_bias) >= model.vocabulary:
            message = f"the tokens of `logit_bias` must be below {model.vocabulary}"
            raise ApiError(message, "logit_bias")
        processors.append(LogitBias(body.logit_bias))
    if repetition != 1:
        processors.append(RepetitionPenaltyLogitsProcessor(float(repetition)))
    if body.frequency_penalty or body.presence_penalty:
        processors.append(Penalties(body.frequency_penalty, body.presence_penalty, start))
    return tuple(processors)
