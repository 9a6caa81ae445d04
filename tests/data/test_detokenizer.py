import random

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from mtp.data.detokenizer import Detokenizer
from tests import tiny


def llama_like():
    """It marks a word's start, drops a text's first space, and spells rare characters in bytes."""
    pieces = ["<s>", "▁", "▁a", "b", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


def in_bytes(text):
    return [4 + byte for byte in text.encode()]


def pieces(tokenizer, tokens, skip=True):
    stream = Detokenizer(tokenizer, skip)
    return [*map(stream.add, tokens), stream.finish()]


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("kind", ["bytes", "pieces", "python"])
def test_the_pieces_make_the_whole_text(kind, skip):
    draw = random.Random(0)
    if kind == "pieces":
        tokenizer, parts = llama_like(), [[0], [1], [2], [3], *map(in_bytes, "é語😀\ufffd")]
    else:
        tokenizer = tiny.byte_tokenizer() if kind == "bytes" else ByT5Tokenizer()
        parts = [tokenizer.encode(text, add_special_tokens=False) for text in "é語a 😀"]
        parts += [[1], parts[0][1:], parts[0][1:] * 40, parts[1][:2]] if kind == "bytes" else [[1]]
    for _ in range(40):
        tokens = [token for part in draw.choices(parts, k=draw.randrange(30)) for token in part]
        whole = tokenizer.decode(tokens, skip_special_tokens=skip)
        assert "".join(pieces(tokenizer, tokens, skip)) == whole


def test_text_comes_as_soon_as_it_is_whole():
    assert pieces(llama_like(), [2, 0, 2, *in_bytes("é")]) == ["a", "", " a", "", "é", ""]


def test_a_long_run_of_replacement_characters_loses_nothing():
    text = "\ufffd" * 12 + "港の"
    assert "".join(pieces(llama_like(), in_bytes(text))) == text


@pytest.mark.parametrize(("after", "text"), [([], ""), ([3, 2], "b a")])
def test_a_stray_byte_spares_what_came_before(after, text):
    assert "".join(pieces(llama_like(), [*in_bytes("港"), 4 + 0x80, *after])) == f"港\ufffd{text}"
