"""A conversation's turns. The prefix cache spares the model from reading them again."""

import argparse
import math
import secrets
import time

import torch
from rich.console import Console

from mtp.cli.answer import describe_drafting, describe_gain, fitting_prompt, notes_console
from mtp.cli.head import drafting_head
from mtp.cli.models import prepare
from mtp.cli.options import drafting_options, generate_options
from mtp.cli.streamer import ColourStreamer, decode
from mtp.engine.prefix_cache import PrefixCache
from mtp.generation.api import Output, checked_drafting, generate_on
from mtp.generation.models import Models
from mtp.target.runner import input_device


class Conversation:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments, models = arguments, Models(prepare(arguments))
        self._base, self._tokenizer = models.ours, models.tokenizer
        if self._tokenizer.chat_template is None:
            raise ValueError(
                f"{arguments.model} has no chat template; give a chat model, or continue a text "
                "with `mtp generate`"
            )
        head = drafting_head(self._base, arguments)
        models.warm_up()
        self._head, self._notes, self._is_described = head, notes_console(), False
        self._seed = secrets.randbits(32) if arguments.seed is None else arguments.seed
        torch.manual_seed(self._seed)
        self._drafting = checked_drafting(head, **drafting_options(arguments))
        self.clear()

    def clear(self) -> None:
        system = self._arguments.system
        self._messages = [] if system is None else [{"role": "system", "content": system}]
        self._prefix_cache = PrefixCache(math.inf)  # Its turns share what they have in common.

    def answer(self, text: str, is_interruptible: bool) -> None:
        """Print the answer to a turn. One that is refused leaves the conversation as it was."""
        messages = [*self._messages, {"role": "user", "content": text}]
        remedy = "send a shorter turn, or start afresh with /clear"
        ids, room = fitting_prompt(self._base, self._tokenizer, messages, self._arguments, remedy)
        streamer, start = ColourStreamer(self._tokenizer, Console()), time.perf_counter()
        options = generate_options(self._arguments) | {"max_new_tokens": room}
        prompt = torch.tensor([ids], device=input_device(self._base))
        options |= {"attention_mask": torch.ones_like(prompt), "tokenizer": self._tokenizer}
        try:
            out = generate_on(
                None,
                self._base,
                self._drafting,
                prompt,
                self._prefix_cache,
                streamer=streamer,
                **options,
            )
        except KeyboardInterrupt:
            if not is_interruptible:
                raise
            self._notes.print("Stopped.", style="dim")
        else:
            self._report(out, time.perf_counter() - start, room)
        answer = decode(self._tokenizer, streamer.tokens)
        self._messages = [*messages, {"role": "assistant", "content": answer}]

    def _report(self, out: Output, seconds: float, room: int) -> None:
        cut = " It reached the limit on new tokens." * (out.stats.new_tokens == room)
        self._notes.print(describe_gain(out.stats, seconds) + cut, style="dim")
        if not self._is_described:
            how = describe_drafting(out.stats, self._head, self._arguments, self._seed)
            self._notes.print(how, style="dim")
            self._is_described = True
