"""A conversation's turns, and the cache that spares the model from reading them again."""

import argparse
import copy
import secrets
import time
from contextlib import suppress
from typing import Any

import torch
from rich.console import Console
from transformers import Cache

from mtp.cli.answer import describe_drafting, describe_gain, fitting_prompt, notes_console
from mtp.cli.head import head_if_any, suggest_training
from mtp.cli.models import Models, prepare
from mtp.cli.options import drafting_options, generate_options
from mtp.cli.streamer import ColourStreamer, decode
from mtp.data.chat import render
from mtp.generation.api import Output, generate
from mtp.target.runner import cache_name, input_device


class Conversation:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, models = arguments, Models(prepare(arguments))
        self._base, self._tokenizer = models.ours, models.tokenizer
        if self._tokenizer.chat_template is None:
            raise ValueError(
                f"{arguments.model} has no chat template; give a chat model, or continue a text "
                "with `mtp generate`"
            )
        if (head := head_if_any(self._base, arguments.head, arguments.backend)) is None:
            suggest_training(arguments)
        models.warm_up()
        self._head, self._notes, self._is_described = head, notes_console(), False
        self._seed = secrets.randbits(32) if arguments.seed is None else arguments.seed
        torch.manual_seed(self._seed)
        self._can_rewind = True
        self.clear()

    def clear(self) -> None:
        system = self._arguments.system
        self._messages = [] if system is None else [{"role": "system", "content": system}]
        self._keep(None, [])

    def answer(self, text: str, is_interruptible: bool) -> None:
        """Print the answer to a turn. One that is refused leaves the conversation as it was."""
        messages = [*self._messages, {"role": "user", "content": text}]
        remedy = "send a shorter turn, or start afresh with /clear"
        ids, room = fitting_prompt(self._base, self._tokenizer, messages, self._arguments, remedy)
        streamer, start = ColourStreamer(self._tokenizer, Console()), time.perf_counter()
        options = generate_options(self._arguments) | {"max_new_tokens": room}
        try:
            self._rewind(ids)
            if self._can_rewind:
                out = self._generate(ids, self._take(), streamer=streamer, **options)
                self._keep(out.cache, out.sequences[0, :-1].tolist())
            else:
                self._read_settled(ids, messages)
                out = self._generate(ids, copy.deepcopy(self._cache), streamer=streamer, **options)
        except KeyboardInterrupt:
            if not is_interruptible:
                raise
            self._notes.print("Stopped.", style="dim")
        else:
            self._report(out, time.perf_counter() - start, room)
        answer = decode(self._tokenizer, streamer.tokens)
        self._messages = [*messages, {"role": "assistant", "content": answer}]

    def _rewind(self, ids: list[int]) -> None:
        """Cut the cache back to where the prompt departs from it.

        A template may rewrite earlier turns, as by dropping their reasoning, and a text need not
        split into the tokens that wrote it.
        """
        shared = _shared_length(self._cached, ids[:-1])
        if self._cache is None or shared == len(self._cached):
            return
        cache, surplus = self._cache, len(self._cached) - shared
        self._take()
        try:
            cache.crop(-surplus)
        except (NotImplementedError, RuntimeError, ValueError):  # A full window, or a recurrence.
            self._can_rewind = False
        else:
            self._keep(cache, ids[:shared])

    def _read_settled(self, ids: list[int], messages: list[dict[str, str]]) -> None:
        """A cache that can't go back gets only what later turns will repeat. Answers use a copy."""
        text = render(self._tokenizer, messages, awaits_answer=False)
        settled = ids[
            : _shared_length(self._tokenizer.encode(text, add_special_tokens=False), ids[:-1])
        ]
        if len(settled) > len(self._cached):
            out = self._generate(settled, self._take(), max_new_tokens=1, do_sample=False)
            self._keep(out.cache, settled)

    def _take(self) -> Cache | None:
        """Give up the cache while it changes, so that a failure leaves no half-written one."""
        cache = self._cache
        self._keep(None, [])
        return cache

    def _keep(self, cache: Cache | None, ids: list[int]) -> None:
        self._cache: Cache | None = None
        self._cached: list[int] = []
        with suppress(ValueError):  # A cache of recurrent states alone has no length.
            if cache is not None and cache.get_seq_length() == len(ids):
                self._cache, self._cached = cache, ids

    def _generate(self, ids: list[int], cache: Cache | None, **options: Any) -> Output:
        prompt = torch.tensor([ids], device=input_device(self._base))
        if cache is not None:
            options[cache_name(self._base)] = cache
        return generate(
            self._base,
            self._head,
            prompt,
            attention_mask=torch.ones_like(prompt),
            tokenizer=self._tokenizer,
            return_dict_in_generate=True,
            **drafting_options(self._arguments),
            **options,
        )

    def _report(self, out: Output, seconds: float, room: int) -> None:
        cut = " It reached the limit on new tokens." * (out.stats.new_tokens == room)
        self._notes.print(describe_gain(out.stats, seconds) + cut, style="dim")
        if not self._is_described:
            how = describe_drafting(out.stats, self._head, self._arguments, self._seed)
            self._notes.print(how, style="dim")
            self._is_described = True


def _shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
