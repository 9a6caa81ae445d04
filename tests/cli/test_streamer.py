import io
import random

import pytest
import torch
from rich.console import Console
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from mtp.cli.streamer import ColourStreamer, decode
from tests import tiny


def streamed(tokenizer, passes, **console):
    streamer = ColourStreamer(tokenizer, Console(file=(screen := io.StringIO()), **console))
    for tokens in [[0], *passes]:
        streamer.put(torch.tensor([tokens]))
    streamer.end()
    return screen.getvalue()


def llama_like():
    """It marks a word's start, drops a text's first space, and spells rare characters in bytes."""
    pieces = ["<s>", "▁", "▁a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


def test_colours_drafts_and_never_splits_a_character_or_steers_the_terminal():
    tokenizer = tiny.byte_tokenizer()
    passes = [tokenizer.encode(text) for text in ("a", "bé", "\x1b")]
    shown = streamed(tokenizer, passes, force_terminal=True, no_color=False)
    assert shown == "a\x1b[32mb\x1b[0mé\N{REPLACEMENT CHARACTER}\n"


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_the_pieces_make_the_whole_text(kind):
    draw = random.Random(0)
    if kind == "bytes":
        tokenizer = tiny.byte_tokenizer()
        stray = tokenizer.encode("é")[1:]
        parts = [
            *map(tokenizer.encode, "a é語😀"),
            [1],
            stray,
            stray * 40,
            tokenizer.encode("語")[:2],
        ]
    else:
        tokenizer = llama_like()
        parts = [[0], [1], [2], [3], *([4 + byte for byte in c.encode()] for c in "é語😀")]
    for _ in range(40):
        tokens = [token for part in draw.choices(parts, k=draw.randrange(30)) for token in part]
        assert (
            streamed(tokenizer, [[token] for token in tokens]) == decode(tokenizer, tokens) + "\n"
        )


@pytest.mark.parametrize("text", ["word ", "語", "\ufffd", "<s>"])
def test_a_token_costs_the_same_however_long_the_text(text, monkeypatch):
    tokenizer, lengths = tiny.byte_tokenizer(), [0]
    whole = tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda t, **o: lengths.append(len(t)) or whole(t, **o))
    shown = streamed(tokenizer, [tokenizer.encode(text)] * 200)
    assert shown == text.replace("<s>", "") * 200 + "\n"
    assert max(lengths) < 40
