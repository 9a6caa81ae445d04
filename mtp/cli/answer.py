"""Streaming an answer to the terminal, and reporting its speed."""

import argparse
import json
import secrets
import time
import warnings
from dataclasses import asdict
from typing import Any

import torch
from rich.console import Console
from rich.style import Style
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from mtp.cli.models import Models
from mtp.cli.options import generate_options
from mtp.draft.step import describe_step
from mtp.evaluate.prompts import context_length, encode
from mtp.evaluate.text import describe_target, printable
from mtp.generation.api import Output, generate
from mtp.head.module import Head

_DRAFT_STYLE = Style(color="green")
_FORMAT_VERSION = 1


class ColourStreamer:
    """Prints tokens as they come. All but the last of a pass's tokens were drafts."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, console: Console) -> None:
        self._tokenizer, self._console = tokenizer, console
        self._tokens: list[int] | None = None
        self._printed = 0

    def put(self, ids: Tensor) -> None:
        if self._tokens is None:  # The first call holds the prompt.
            self._tokens = []
            return
        new = ids.flatten().tolist()
        for count, token in enumerate(new, start=1):
            self._tokens.append(token)
            # A character may be spread over several tokens.
            self._print(self._text().rstrip("\N{REPLACEMENT CHARACTER}"), count < len(new))

    def end(self) -> None:
        self._print(self._text() + "\n", is_draft=False)

    def _text(self) -> str:
        return _decode(self._tokenizer, self._tokens or [])

    def _print(self, text: str, is_draft: bool) -> None:
        piece, self._printed = text[self._printed :], max(self._printed, len(text))
        # Settings such as TTY_COMPATIBLE=0 turn rich's styles off on what is still a terminal.
        if self._console.is_terminal or self._console.file.isatty():
            piece = printable(piece)
        if is_draft and self._console.is_terminal and not self._console.no_color:
            piece = _DRAFT_STYLE.render(piece)
        print(piece, end="", file=self._console.file, flush=True)


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase, prompt: str, system: str | None = None, raw: bool = False
) -> Tensor:
    """Return [1, seq] token ids: a user's turn for a chat model, and otherwise plain text."""
    turns = {"user": prompt} if system is None else {"system": system, "user": prompt}
    try:
        "".join(turns.values()).encode()
    except UnicodeEncodeError as error:
        raise ValueError("the prompt is not valid UTF-8; convert it, with iconv say") from error
    if system is not None and (raw or tokenizer.chat_template is None):
        cause = "--raw uses" if raw else "this model has"
        raise ValueError(f"{cause} no chat template to hold --system; put its text in the prompt")
    messages = [{"role": role, "content": content} for role, content in turns.items()]
    return torch.tensor([encode(tokenizer, messages, raw)], dtype=torch.long)


class Answer:
    """The text or the JSON goes to standard output, and everything else to standard error."""

    def __init__(self, models: Models, prompt: str, arguments: argparse.Namespace) -> None:
        base, tokenizer = models.ours, models.tokenizer
        self._models, self._tokenizer, self._arguments = models, tokenizer, arguments
        ids = encode_prompt(tokenizer, prompt, arguments.system, arguments.raw)
        self._ids, length, limit = ids.to(base.device), ids.shape[1], arguments.max_new_tokens
        context = context_length(base) or length + limit
        if not 0 < length < context:
            raise ValueError(f"the prompt has {length} tokens; give one of 1 to {context - 1}")
        if limit > context - length:
            room = f"The model's context leaves room for only {context - length} new tokens."
            warnings.warn(room, stacklevel=1)
        self._options = generate_options(arguments) | {
            "attention_mask": torch.ones_like(self._ids),
            "max_new_tokens": min(limit, context - length),
            "tokenizer": tokenizer,  # For stop strings, which a generation config may hold too.
        }
        if arguments.stop:
            self._options["stop_strings"] = arguments.stop
        self._seed = secrets.randbits(32) if arguments.seed is None else arguments.seed
        self._notes = Console(
            stderr=True, highlight=False, markup=False, soft_wrap=True, quiet=arguments.json
        )

    def show(self, head: Head | None) -> None:
        plain = self._plain(head) if self._arguments.compare else None
        ours = self._ours(head)
        is_equal = plain is None or ours["token_ids"] == plain["token_ids"]
        if self._arguments.json:
            run: dict[str, Any] = {"format_version": _FORMAT_VERSION}
            run |= {"prompt_tokens": self._ids.shape[1], **self._models.precision()}
            run |= {"seed": self._seed} if self._options["do_sample"] else {}
            print(json.dumps(run | ours | ({"plain": plain, "equal": is_equal} if plain else {})))
        if not is_equal:
            advice = "rounding can decide a near tie"
            if self._models.precision()["dtype"] != "float32":
                advice += " in half precision, so compare with --dtype float32"
            raise ValueError(f"the two texts differ; {advice}")
        if plain:
            rate, plain_rate = ours["tokens_per_second"], plain["tokens_per_second"]
            self._notes.print(
                f"\nThe texts are equal. {rate:.1f} against {plain_rate:.1f} tokens per second: "
                f"{rate / plain_rate:.2f} times as fast.",
                style="bold",
            )

    def _plain(self, head: Head | None) -> dict[str, Any]:
        base: Any = self._models.plain
        # Neither side should be timed while weights page in or kernels compile.
        warm_up = self._options | {"max_new_tokens": min(16, self._options["max_new_tokens"])}
        self._generate(head, warm_up)
        base.generate(self._ids, **warm_up)

        self._notes.print("Plain decoding", style="bold")
        options, start = self._start()
        answer = self._answer(base.generate(self._ids, **options), start)
        self._notes.print(f"{_speed(answer)}\n", style="dim")
        title = "With the MTP head" if head else "With fused-mtp and no head"
        self._notes.print(f"{title} (accepted drafts in green)", style="bold")
        return answer

    def _ours(self, head: Head | None) -> dict[str, Any]:
        options, start = self._start()
        out = self._generate(head, options)
        answer = self._answer(out.sequences, start)
        seed = f"; seed {self._seed}" if self._options["do_sample"] else ""
        target = printable(describe_target(out.stats.target, out.stats.target_reason))
        self._notes.print(
            f"{_speed(answer)}, {out.stats.tokens_per_pass:.2f} per pass; "
            f"{self._drafting(head)}{seed}\nThe base ran on {target}.",
            style="dim",
        )
        return answer | {
            "stats": asdict(out.stats) | {"tokens_per_pass": out.stats.tokens_per_pass}
        }

    def _drafting(self, head: Head | None) -> str:
        sizes = self._arguments.num_draft_tokens, self._arguments.tree_size
        if 0 in sizes or (head is None and self._arguments.no_lookup):
            return "no drafts"
        return f"drafted with {describe_step(head) if head else 'lookup alone'}"

    def _generate(self, head: Head | None, options: dict[str, Any]) -> Output:
        depth, lookup = self._arguments.num_draft_tokens, not self._arguments.no_lookup
        options = options | {"tree_size": self._arguments.tree_size}
        return generate(self._models.ours, head, self._ids, depth, lookup, **options)

    def _start(self) -> tuple[dict[str, Any], float]:
        """Seed a timed run, and return its arguments and the time."""
        torch.manual_seed(self._seed)
        streamer = None if self._arguments.json else ColourStreamer(self._tokenizer, Console())
        return self._options | {"streamer": streamer}, time.perf_counter()

    def _answer(self, sequences: Tensor, start: float) -> dict[str, Any]:
        tokens = sequences[0, self._ids.shape[1] :].tolist()
        seconds = time.perf_counter() - start
        return {
            "text": _decode(self._tokenizer, tokens),
            "token_ids": tokens,
            "seconds": seconds,
            "tokens_per_second": len(tokens) / seconds,
        }


def _speed(answer: dict[str, Any]) -> str:
    return f"{len(answer['token_ids'])} tokens, {answer['tokens_per_second']:.1f} per second"


def _decode(tokenizer: PreTrainedTokenizerBase, tokens: list[int]) -> str:
    return str(
        tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    )
