"""Answering a prompt in the terminal, and saying what drafting gained."""

import argparse
import json
import secrets
import sys
import time
import warnings
from dataclasses import asdict
from typing import Any

import torch
from rich.console import Console
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase

from mtp.checkpoint.base import end_tokens
from mtp.checkpoint.gguf_names import names_a_gguf
from mtp.cli.options import drafting_options, generate_options
from mtp.cli.streamer import ColourStreamer, decode
from mtp.data import chat
from mtp.draft.head import AnyHead, draft_model, kind_of
from mtp.engine.stats import Stats
from mtp.evaluate.text import describe_target, printable
from mtp.generation.api import Output, generate
from mtp.generation.models import Models
from mtp.grammar.grammar import Grammar
from mtp.grammar.schema import Schema
from mtp.target.runner import context_length, input_device

_FORMAT_VERSION = 1


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase, prompt: str, system: str | None = None, raw: bool = False
) -> Tensor:
    """Return [1, seq] token ids: a user's turn for a chat model, and otherwise plain text."""
    return torch.tensor(
        [chat.encode_prompt(tokenizer, _turns(tokenizer, prompt, system, raw), raw=raw)]
    )


def _turns(
    tokenizer: PreTrainedTokenizerBase, prompt: str, system: str | None, raw: bool
) -> list[dict[str, str]]:
    if system is not None and (raw or tokenizer.chat_template is None):
        cause = "--raw uses" if raw else "this model has"
        raise ValueError(f"{cause} no chat template to hold --system; put its text in the prompt")
    turns = {"user": prompt} if system is None else {"system": system, "user": prompt}
    return [{"role": role, "content": content} for role, content in turns.items()]


def fitting_prompt(
    base: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    messages: list[dict[str, str]],
    arguments: argparse.Namespace,
    remedy: str,
) -> tuple[list[int], int]:
    """Return the prompt's tokens, and how many new ones the context and the arguments allow."""
    try:
        "".join(message["content"] for message in messages).encode()
    except UnicodeEncodeError as error:
        raise ValueError("the prompt is not valid UTF-8; convert it, with iconv say") from error
    context, wanted = context_length(base), arguments.max_new_tokens
    longest, raw = context - 1, getattr(arguments, "raw", False)
    ids = chat.encode_prompt(tokenizer, messages, raw=raw, limit=longest)
    if ids is None:
        raise ValueError(f"the prompt has over {longest} tokens, the most that fit; {remedy}")
    if not ids:
        raise ValueError("the prompt has no tokens; give some text")
    room = min(wanted, context - len(ids))
    if room < wanted:
        warnings.warn(f"The model's context leaves room for only {room} new tokens.", stacklevel=1)
    return ids, room


def notes_console(quiet: bool = False) -> Console:
    return Console(stderr=True, highlight=False, markup=False, soft_wrap=True, quiet=quiet)


def describe_gain(stats: Stats, seconds: float) -> str:
    """Passes are what drafts save. Only a run of both tells the gain in time."""
    speed = _speed(stats.new_tokens, seconds)
    if stats.passes >= stats.new_tokens:
        return f"{speed}. No draft was accepted, so each took a pass of the model."
    return (
        f"{speed}. The model ran {stats.passes} times in place of {stats.new_tokens}, for the "
        "same text."
    )


def describe_drafting(
    stats: Stats, head: AnyHead | None, arguments: argparse.Namespace, seed: int
) -> str:
    sizes = arguments.num_draft_tokens, arguments.tree_size
    if 0 in sizes or (head is None and arguments.no_lookup):
        drafting = "no drafts"
    elif head is None:
        drafting = "drafted with lookup alone"
    else:
        drafting = f"drafter: {kind_of(head)}, on {draft_model(head).describe()}"
    seeded = f"; seed {seed}" if generate_options(arguments)["do_sample"] else ""
    target = printable(describe_target(stats.target, stats.target_reason))
    rate = f"Tokens came at {stats.tokens_per_pass:.2f} per pass"
    return f"{rate}; {drafting}{seeded}. The model ran on {target}."


class Answer:
    """The text or the JSON goes to standard output, and everything else to standard error."""

    def __init__(
        self,
        models: Models,
        prompt: str,
        arguments: argparse.Namespace,
        schema: Schema | None = None,
    ) -> None:
        base, tokenizer = models.ours, models.tokenizer
        self._models, self._tokenizer, self._arguments = models, tokenizer, arguments
        messages = _turns(tokenizer, prompt, arguments.system, arguments.raw)
        if tokenizer.chat_template is None and not arguments.raw and names_a_gguf(arguments.model):
            warnings.warn(
                "The file has no chat template, so the prompt is continued as plain text. For a "
                "chat model, write its markup yourself. --raw silences this.",
                stacklevel=1,
            )
        ids, room = fitting_prompt(base, tokenizer, messages, arguments, "give a shorter one")
        self._ids = torch.tensor([ids], device=input_device(base))
        self._options: dict[str, Any] = generate_options(arguments) | {
            "attention_mask": torch.ones_like(self._ids),
            "max_new_tokens": room,
            "tokenizer": tokenizer,  # For stop strings, which a generation config may hold too.
        }
        if arguments.stop:
            self._options["stop_strings"] = arguments.stop
        self._grammar = None
        if schema is not None:
            ends = end_tokens(base)
            self._grammar = Grammar(tokenizer, schema, end_token_ids=ends)
            self._options["logits_processor"] = LogitsProcessorList([self._grammar])
            self._options["eos_token_id"] = ends or tokenizer.eos_token_id
        self._seed = secrets.randbits(32) if arguments.seed is None else arguments.seed
        self._notes = notes_console(quiet=arguments.json)

    def show(self, head: AnyHead | None) -> None:
        self._models.warm_up()
        plain = self._plain(head) if self._arguments.compare else None
        ours = self._ours(head)
        if self._grammar and not self._grammar.constraint().is_complete(ours["token_ids"]):
            warnings.warn(
                "The JSON is cut short. Raise --max-new-tokens, or bound the schema with "
                "maxLength, maxItems and maximum.",
                stacklevel=1,
            )
        is_equal = plain is None or ours["token_ids"] == plain["token_ids"]
        if self._arguments.json:
            run: dict[str, Any] = {"format_version": _FORMAT_VERSION}
            run |= {"prompt_tokens": self._ids.shape[1], **self._models.precision()}
            run |= {"seed": self._seed} if self._options["do_sample"] else {}
            compared = {"plain": plain, "equal": is_equal, "reference": self._models.reference}
            print(json.dumps(run | ours | (compared if plain else {})))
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

    def _plain(self, head: AnyHead | None) -> dict[str, Any]:
        base: Any = self._models.plain
        is_ours = self._models.reference != "plain"

        def reference(options: dict[str, Any]) -> Any:
            if is_ours:
                return generate(base, None, self._ids, num_draft_tokens=0, **options).sequences
            return type(base).generate(base, self._ids, **options)

        # Neither side should be timed while weights page in or kernels compile.
        warm_up = self._options | {"max_new_tokens": min(16, self._options["max_new_tokens"])}
        self._generate(head, warm_up)
        reference(warm_up)

        title = "fused-mtp without drafts, the reference for a quantised model"
        self._notes.print(title if is_ours else "Plain decoding", style="bold")
        options, start = self._start()
        answer = self._answer(reference(options), start)
        self._notes.print(f"{_speed(len(answer['token_ids']), answer['seconds'])}.\n", style="dim")
        title = "With fused-mtp" + " (accepted drafts in green)" * sys.stdout.isatty()
        self._notes.print(title, style="bold")
        return answer

    def _ours(self, head: AnyHead | None) -> dict[str, Any]:
        options, start = self._start()
        out = self._generate(head, options)
        answer = self._answer(out.sequences, start)
        hint = "" if self._arguments.compare else " --compare times plain decoding too."
        self._notes.print(describe_gain(out.stats, answer["seconds"]) + hint, style="dim")
        how = describe_drafting(out.stats, head, self._arguments, self._seed)
        self._notes.print(how, style="dim")
        return answer | {
            "stats": asdict(out.stats) | {"tokens_per_pass": out.stats.tokens_per_pass}
        }

    def _generate(self, head: AnyHead | None, options: dict[str, Any]) -> Output:
        drafting = drafting_options(self._arguments)
        return generate(self._models.ours, head, self._ids, **drafting, **options)

    def _start(self) -> tuple[dict[str, Any], float]:
        """Seed a timed run, and return its arguments and the time."""
        torch.manual_seed(self._seed)
        streamer = None if self._arguments.json else ColourStreamer(self._tokenizer, Console())
        return self._options | {"streamer": streamer}, time.perf_counter()

    def _answer(self, sequences: Tensor, start: float) -> dict[str, Any]:
        tokens = sequences[0, self._ids.shape[1] :].tolist()
        seconds = time.perf_counter() - start
        return {
            "text": decode(self._tokenizer, tokens),
            "token_ids": tokens,
            "seconds": seconds,
            "tokens_per_second": len(tokens) / seconds,
        }


def _speed(tokens: int, seconds: float) -> str:
    return f"{tokens} token{'s' * (tokens != 1)}, {tokens / seconds:.1f} per second"
