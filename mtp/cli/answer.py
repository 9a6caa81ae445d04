"""Streaming an answer to the terminal, and reporting its speed."""

import time
import warnings
from typing import Any, Literal

import torch
from rich.console import Console
from rich.style import Style
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from mtp.decode.chain import describe_step
from mtp.decode.generation import generate
from mtp.head.module import Head

_DRAFT_STYLE = Style(color="green")
# Model text must not be able to steer the terminal.
_CONTROL_CODES = {
    code: "\N{REPLACEMENT CHARACTER}"
    for code in (*range(32), *range(127, 160))
    if chr(code) not in "\t\n"
}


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
        return str(
            self._tokenizer.decode(
                self._tokens or [], skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
        )

    def _print(self, text: str, is_draft: bool) -> None:
        piece, self._printed = text[self._printed :], max(self._printed, len(text))
        if self._console.is_terminal:
            piece = piece.translate(_CONTROL_CODES)
            if is_draft and not self._console.no_color:
                piece = _DRAFT_STYLE.render(piece)
        print(piece, end="", file=self._console.file, flush=True)


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str) -> Tensor:
    """Return [1, seq] token ids: a user's turn for a chat model, and otherwise plain text."""
    try:
        prompt.encode()
    except UnicodeEncodeError as error:
        raise ValueError("the prompt is not valid UTF-8; convert it, with iconv say") from error
    if tokenizer.chat_template is None:
        return torch.tensor([tokenizer.encode(prompt)], dtype=torch.long)
    turn = [{"role": "user", "content": prompt}]
    text = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    return torch.tensor([tokenizer.encode(str(text), add_special_tokens=False)])


class Answer:
    """The text goes to standard output, and everything else to standard error."""

    def __init__(
        self, base: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str, limit: int
    ) -> None:
        self._base: Any = base
        self._tokenizer = tokenizer
        self._ids = encode_prompt(tokenizer, prompt).to(base.device)
        length = self._ids.shape[1]
        context = getattr(base.config, "max_position_embeddings", length + limit)
        if not 0 < length < context:
            raise ValueError(f"the prompt has {length} tokens; give one of 1 to {context - 1}")
        if limit > context - length:
            room = f"The model's context leaves room for only {context - length} new tokens."
            warnings.warn(room, stacklevel=1)
        self._options = {
            "attention_mask": torch.ones_like(self._ids),
            "do_sample": False,
            "num_beams": 1,
            "use_cache": True,
            "max_new_tokens": min(limit, context - length),
        }
        self._notes = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)

    def show(self, head: Head, depth: int | Literal["auto"], lookup: bool) -> tuple[Tensor, float]:
        """Stream the answer with the head; return its tokens and their rate."""
        start = time.perf_counter()
        out = generate(self._base, head, self._ids, depth, lookup, **self._streaming())
        rate = out.stats.new_tokens / (time.perf_counter() - start)
        self._notes.print(
            f"{out.stats.new_tokens} tokens, {rate:.1f} per second, "
            f"{out.stats.tokens_per_pass:.2f} per pass; drafted with {describe_step(head)}",
            style="dim",
        )
        return out.sequences, rate

    def compare(self, head: Head, depth: int | Literal["auto"], lookup: bool) -> None:
        # Neither side should be timed while weights page in or kernels compile.
        warm_up = self._options | {"max_new_tokens": min(16, self._options["max_new_tokens"])}
        generate(self._base, head, self._ids, depth, lookup, **warm_up)
        self._base.generate(self._ids, **warm_up)

        self._notes.print("Plain decoding", style="bold")
        start = time.perf_counter()
        plain = self._base.generate(self._ids, **self._streaming())
        count = plain.shape[1] - self._ids.shape[1]
        plain_rate = count / (time.perf_counter() - start)
        self._notes.print(f"{count} tokens, {plain_rate:.1f} per second\n", style="dim")

        self._notes.print("With the MTP head (accepted drafts in green)", style="bold")
        ours, rate = self.show(head, depth, lookup)
        if not torch.equal(ours, plain):
            advice = "rounding can decide a near tie"
            if self._base.dtype != torch.float32:
                advice += " in half precision, so compare with --dtype float32"
            raise ValueError(f"the two texts differ; {advice}")
        self._notes.print(
            f"\nThe texts are equal. {rate:.1f} against {plain_rate:.1f} tokens per second: "
            f"{rate / plain_rate:.2f} times as fast.",
            style="bold",
        )

    def _streaming(self) -> dict[str, Any]:
        return self._options | {"streamer": ColourStreamer(self._tokenizer, Console())}
