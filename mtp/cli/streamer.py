"""Printing an answer as it comes, with the accepted drafts in colour."""

from rich.console import Console
from rich.style import Style
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from mtp.evaluate.text import printable

_DRAFT_STYLE = Style(color="green")
_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
# No character takes this many tokens, so such a run holds bytes that will never make one.
_LONGEST_WAIT, _LAST_CHARACTER = 32, 8


class ColourStreamer:
    """All but the last of a pass's tokens were drafts.

    A token's text depends on the few before it, so only those are decoded again.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, console: Console) -> None:
        self._tokenizer, self._console = tokenizer, console
        self._special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._has_prompt = False
        self.tokens: list[int] = []
        self._window: list[int] = []
        # Of the window, the tokens that are there as context, and the characters that are printed.
        self._context = self._printed = 0

    def put(self, ids: Tensor) -> None:
        if not self._has_prompt:
            self._has_prompt = True
            return
        new = ids.flatten().tolist()
        self.tokens += new
        for count, token in enumerate(new, start=1):
            if token not in self._special:
                self._add(token, is_draft=count < len(new))

    def end(self) -> None:
        self._print(decode(self._tokenizer, self._window) + "\n", is_draft=False)

    def _add(self, token: int, is_draft: bool) -> None:
        self._window.append(token)
        text = decode(self._tokenizer, self._window)
        if not text.endswith(_UNFINISHED):
            self._print(text, is_draft)
            self._slide(self._context, held=0)
            self._context = len(self._window)
        elif len(self._window) > _LONGEST_WAIT:
            self._print(text[:-1], is_draft)
            self._slide(-_LAST_CHARACTER, held=1)
            self._context = 0
        else:
            self._print(text.rstrip(_UNFINISHED), is_draft)

    def _slide(self, start: int, held: int) -> None:
        self._window = self._window[start:]
        self._printed = len(decode(self._tokenizer, self._window)) - held

    def _print(self, text: str, is_draft: bool) -> None:
        piece, self._printed = text[self._printed :], max(self._printed, len(text))
        # Settings such as TTY_COMPATIBLE=0 turn rich's styles off on what is still a terminal.
        if self._console.is_terminal or self._console.file.isatty():
            piece = printable(piece)
        if is_draft and self._console.is_terminal and not self._console.no_color:
            piece = _DRAFT_STYLE.render(piece)
        print(piece, end="", file=self._console.file, flush=True)


def decode(tokenizer: PreTrainedTokenizerBase, tokens: list[int]) -> str:
    return str(
        tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    )
