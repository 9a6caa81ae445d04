"""Printing an answer as it comes, with the accepted drafts in colour."""

from rich.console import Console
from rich.style import Style
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from mtp.data.detokenizer import Detokenizer, decode
from mtp.evaluate.text import printable

__all__ = ["ColourStreamer", "decode"]

_DRAFT_STYLE = Style(color="green")


class ColourStreamer:
    """All but the last of a pass's tokens were drafts."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, console: Console) -> None:
        self._text, self._console = Detokenizer(tokenizer), console
        self._has_prompt = False
        self.tokens: list[int] = []

    def put(self, ids: Tensor) -> None:
        if not self._has_prompt:
            self._has_prompt = True
            return
        new = ids.flatten().tolist()
        self.tokens += new
        for count, token in enumerate(new, start=1):
            self._print(self._text.add(token), is_draft=count < len(new))

    def end(self) -> None:
        self._print(self._text.finish() + "\n", is_draft=False)

    def _print(self, piece: str, is_draft: bool) -> None:
        # Settings such as TTY_COMPATIBLE=0 turn rich's styles off on what is still a terminal.
        if self._console.is_terminal or self._console.file.isatty():
            piece = printable(piece)
        if is_draft and self._console.is_terminal and not self._console.no_color:
            piece = _DRAFT_STYLE.render(piece)
        print(piece, end="", file=self._console.file, flush=True)
