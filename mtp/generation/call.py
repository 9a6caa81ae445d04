"""One call of `generate`: drafts wherever they are exact, and plain passes elsewhere."""

import sys
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, StoppingCriteriaList, StopStringCriteria
from transformers.generation.utils import GenerateDecoderOnlyOutput

from mtp.block.host import on_host
from mtp.draft.head import check_head
from mtp.draft.model import DraftModel
from mtp.draft.tree import Drafting
from mtp.engine.engine import Engine
from mtp.engine.prefix_cache import PrefixCache
from mtp.engine.runtime import Runtime
from mtp.engine.stats import Stats, timing
from mtp.generation.inputs import Inputs, cache_in
from mtp.generation.lockstep import LockStep
from mtp.generation.obstacles import obstacle, obstacle_before_loop, steady_rope
from mtp.generation.stock import count_plainly, run_stock_loop
from mtp.generation.texts import Texts
from mtp.target.interface import UndraftableError

# What `generate` hands to its own loops, and keeps from any other.
LOOP_ARGUMENTS = ("streamer", "tokenizer", "assistant_model", "assistant_tokenizer", "synced_gpus")

Gain = list[list[int]]  # the tokens [count, batch] that one pass adds


@dataclass
class Call:
    drafting: Drafting
    arguments: Mapping[str, Any]  # the caller's: `LOOP_ARGUMENTS` and `stop_strings`
    streams_passes: bool = False  # for one row, in place of single tokens
    runtime: Runtime | None = None  # by default, the base's own
    prefix_cache: PrefixCache | None = None
    stats: Stats = field(default_factory=Stats)

    def run(self, generate: Callable[..., Any], config: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a base's `generate` with those arguments, and with our loop if it can take one."""
        with timing(self.stats, "other"):
            if (reason := obstacle_before_loop(config, kwargs)) is None:
                # With a custom loop, transformers would look for a tokenizer that it has discarded.
                kwargs |= {} if config.stop_strings is None else {"stop_strings": None}
                kwargs["custom_generate"] = self.loop
            result = generate(*args, **kwargs)
        if not self.stats.target:
            self._note_plain(reason or "the model's `generate` takes no custom loop")
            prompt = self.arguments.get("input_ids", self.arguments.get("inputs"))
            count_plainly(self.stats, result, prompt, config)
        return result

    def loop(
        self, model: PreTrainedModel, input_ids: Tensor, inputs_tensor: Any = None, **prepared: Any
    ) -> Any:
        """Serve as `custom_generate`. `prepared` is what transformers has made of the arguments."""
        criteria = _with_stop_strings(prepared["stopping_criteria"], self.arguments)
        prepared["stopping_criteria"], config = criteria, prepared["generation_config"]
        given = {name: self.arguments.get(name) for name in LOOP_ARGUMENTS}
        arguments = model._extract_generation_mode_kwargs(  # type: ignore[operator]
            None, given, given["synced_gpus"], given["assistant_model"], given["streamer"]
        )
        reason = obstacle(model, config, arguments, cache_in(prepared))
        try:
            if reason is None:
                return self._decode(model, input_ids, **prepared)
        except UndraftableError as error:
            if self.stats.passes:
                raise
            reason = str(error)
        self._note_plain(reason)
        result = run_stock_loop(
            model, input_ids, arguments | {"inputs_tensor": inputs_tensor}, prepared
        )
        count_plainly(self.stats, result, input_ids, config)
        return result

    def _note_plain(self, reason: str, extent: str = "This call") -> None:
        if not self.stats.plain_reason:
            message = f"{extent} is decoded without drafts, as {reason}. The result is the same."
            warnings.warn(message, stacklevel=1)
            self.stats.plain_reason = reason
        if not self.stats.target:
            self.stats.target, self.stats.target_reason = "general", reason

    def _decode(
        self,
        base: PreTrainedModel,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: StoppingCriteriaList,
        generation_config: Any,
        **prepared: Any,
    ) -> Any:
        if self.drafting.head is not None:
            check_head(self.drafting.head, base)
        config, streamer = generation_config, self.arguments.get("streamer")
        pad, returns_dict = config._pad_token_tensor, bool(config.return_dict_in_generate)
        text = Texts(input_ids, logits_processor, stopping_criteria, config, pad)
        inputs = Inputs(base, config, prepared)
        is_seen = returns_dict or getattr(inputs.cache, "_is_user_defined", False)
        is_whole = self.streams_passes and len(input_ids) == 1
        with on_host():
            for gained in self._passes(base, inputs, text, is_seen):
                if streamer is not None:
                    tokens = torch.tensor(gained)
                    for piece in [tokens.T] if is_whole else tokens:
                        streamer.put(piece)
        if streamer is not None:
            streamer.end()
        ids = text.ids.to(input_ids.device)
        if not returns_dict:
            return ids
        fields: dict[str, Any] = {"sequences": ids, "scores": text.scores, "logits": text.logits}
        fields["cache" if "cache" in inputs.cache_field else "past_key_values"] = inputs.cache
        return GenerateDecoderOnlyOutput(**fields)

    def _passes(
        self, base: PreTrainedModel, inputs: Inputs, text: Texts, is_cache_seen: bool
    ) -> Iterator[Gain]:
        states, reason = None, ""
        if further := inputs.further:
            reason = f"every pass of the model needs `{further[0]}`"
            if inputs.cache is None:
                raise UndraftableError(reason)
            states = yield from self._read_plainly(inputs, text)
            reason = "" if states is not None else reason
        elif inputs.has_masked_row:  # Drafting can start once every row has a token.
            self.stats.target = "general"
            with timing(self.stats, "prompt"):
                logits = inputs.step(text.ids.to(text.device))
            yield self._choose(text, logits)
        while not all(text.has_ended):
            passes = self.stats.passes
            try:
                why = reason or (yield from self._draft(base, inputs, text, is_cache_seen, states))
            except UndraftableError as error:
                if not passes or self.stats.passes > passes:
                    raise
                why = reason = str(error)
            states = None
            if why:
                self._note_plain(why, "Part of this call" if passes else "This call")
                with timing(self.stats, "verify"):
                    logits = inputs.step(text.ids.to(text.device))
                yield self._choose(text, logits)

    def _draft(
        self,
        base: PreTrainedModel,
        inputs: Inputs,
        text: Texts,
        is_cache_seen: bool,
        states: Tensor | None,
    ) -> Generator[Gain, None, str]:
        """Go on for as long as drafts are exact. If not even the next is, say why."""
        prompt, start = inputs.prompt(text.ids.to(text.device)), text.ids.shape[1]
        room, why = steady_rope(base, prompt)
        if not room:
            return why
        text.pause_at = min(start + room, sys.maxsize)
        fills_cache = inputs.cache is not None and (is_cache_seen or text.may_pause)
        if isinstance(self.drafting.head, DraftModel) and self.drafting.head.taps:
            states = None  # They are only the final ones.
        request = LockStep(prompt, text, self.stats, fills_cache, states)
        engine = Engine(base, self.drafting, self.prefix_cache, runtime=self.runtime)
        engine.add(request)
        while engine.has_work:
            engine.step()
            if request.news:
                yield request.news
                request.news = []
        if request.error is not None:
            raise request.error
        if not all(text.has_ended):
            inputs.skip(text.ids.shape[1] - start)
        return ""

    def _read_plainly(self, inputs: Inputs, text: Texts) -> Generator[Gain, None, Tensor | None]:
        """Have the base read its further inputs. Return its states if it needs those no longer."""
        self.stats.target = "general"
        with timing(self.stats, "prompt"):
            logits, states = inputs.step_with_states(text.ids.to(text.device))
        yield self._choose(text, logits)
        if all(text.has_ended):
            return None
        with timing(self.stats, "verify"):
            ids = text.ids.to(text.device)
            alone = inputs.logits_of_text_alone(ids)
            logits, state = inputs.step_with_states(ids)
        yield self._choose(text, logits)
        return torch.cat([states, state], 1) if inputs.agree(alone, logits) else None

    def _choose(self, text: Texts, logits: Tensor) -> Gain:
        count = text.has_ended.count(False)
        self.stats.passes += count
        self.stats.new_tokens += count
        return [text.append(text.choose(list(logits)))]


def settings(base: Any, arguments: Mapping[str, Any]) -> Any:
    """Return the call's `GenerationConfig`, with what the model's own adds to it."""
    rest = {name: value for name, value in arguments.items() if name != "generation_config"}
    return base._prepare_generation_config(arguments.get("generation_config"), **rest)[0]


@contextmanager
def ending_on_failure(streamer: Any) -> Iterator[None]:
    """End the stream after a failure too, so that its reader doesn't wait for ever."""
    try:
        yield
    except BaseException:
        if streamer is not None:
            streamer.end()
        raise


def _with_stop_strings(
    criteria: StoppingCriteriaList, arguments: Mapping[str, Any]
) -> StoppingCriteriaList:
    strings, tokenizer = arguments["stop_strings"], arguments.get("tokenizer")
    # As in transformers, the caller's own criterion of a kind replaces the configured one.
    if strings is None or any(type(rule) is StopStringCriteria for rule in criteria):
        return criteria
    if tokenizer is None:
        raise ValueError("`stop_strings` need the model's tokenizer; pass it as `tokenizer`")
    return StoppingCriteriaList([*criteria, StopStringCriteria(tokenizer, strings)])
