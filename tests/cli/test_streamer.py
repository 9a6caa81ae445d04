import io

import torch
from rich.console import Console

from mtp.cli.streamer import ColourStreamer
from tests import tiny


def streamed(tokenizer, passes, **console):
    streamer = ColourStreamer(tokenizer, Console(file=(screen := io.StringIO()), **console))
    for tokens in [[0], *passes]:
        streamer.put(torch.tensor([tokens]))
    streamer.end()
    return screen.getvalue()


def test_colours_drafts_and_never_splits_a_character_or_steers_the_terminal():
    tokenizer = tiny.byte_tokenizer()
    passes = [tokenizer.encode(text) for text in ("a", "bé", "\x1b")]
    shown = streamed(tokenizer, passes, force_terminal=True, no_color=False)
    assert shown == "a\x1b[32mb\x1b[0mé\N{REPLACEMENT CHARACTER}\n"


def test_an_unfinished_character_is_shown_at_the_end():
    tokenizer = tiny.byte_tokenizer()
    assert streamed(tokenizer, [tokenizer.encode("<s>a語")[:-1]]) == "a\N{REPLACEMENT CHARACTER}\n"
