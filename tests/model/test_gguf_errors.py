"""A GGUF that can't be loaded gets one error, with its cause."""

import random
import struct
import warnings

import numpy as np
import pytest
import torch

from mtp import CheckpointError
from mtp.checkpoint.gguf.header import read_header
from mtp.model.gguf import find_gguf, load_gguf
from tests.gguf_files import tiny_model, write_gguf

ONES = np.ones(64, "f")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def load(path):
    return load_gguf(find_gguf(path), torch.float32, "cpu")


def assert_refused(path, cause):
    with pytest.raises(CheckpointError, match=cause) as caught:
        load(path)
    assert str(path.parent) in str(caught.value)
    assert "; " in str(caught.value)  # before the remedy
    assert "\n" not in str(caught.value)


def overwrite(path, at, data):
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"ggjt", "not a GGUF"),
        (b"GGUF\0\0\0\3", "big-endian"),
        (b"GGUF\1\0\0\0", "version 1"),
        (b"GGUF" + struct.pack("<IQ", 3, 2**60), "more than it can hold"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1, 2**64 - 1), "more than it can hold"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 1, 1, 2**64 - 1), "past its end"),
    ],
)
def test_a_wrong_start(path, start, cause):
    write_gguf(path)
    overwrite(path, 0, start)
    assert_refused(path, cause)


def test_a_cut_anywhere(path):
    write_gguf(path)
    whole = path.read_bytes()
    for size in (0, 3, 24, *range(30, 8000, 97), len(whole) // 2, len(whole) - 33):
        path.write_bytes(whole[:size])
        assert_refused(path, "cut or damaged")


def test_any_damage_to_the_header_loads_or_is_explained(path):
    write_gguf(path, tiny_model(num_hidden_layers=1))
    whole, rng = path.read_bytes(), random.Random(0)
    end = read_header(path)[1][0].offset
    settings, ids = whole.index(b"<pad>"), whole.index(b"tokenizer.ggml.bos")
    for at in rng.sample([*range(settings), *range(ids, end)], 300):
        overwrite(path, at, bytes([rng.choice([0, 1, 0x7F, 0xFF, whole[at] ^ 2])]))
        try:
            with warnings.catch_warnings(action="ignore"):
                load(path)
        except CheckpointError:
            pass
        overwrite(path, at, whole[at : at + 1])


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({"general.architecture": "gemma3"}, "'gemma3', and only llama, qwen2"),
        ({"general.type": "adapter"}, "'adapter'"),
        ({"general.architecture": "qwen2", "qwen2.expert_count": 8}, "8 experts"),
        ({"llama.block_count": None}, "llama.block_count is missing"),
        ({"llama.block_count": 10**8}, "counts 100000000 layers"),
        ({"llama.block_count": 3}, "blk.2.attn_q.weight is missing"),
        ({"llama.block_count": 1}, "no place for its tensor blk.1"),
        ({"llama.feed_forward_length": [96, 96]}, "not of type int"),
        ({"llama.feed_forward_length": 128}, r"is \[96, 64\], .* \[128, 64\]"),
        ({"llama.attention.head_count": 0}, "head_count is 0"),
        ({"llama.attention.head_count_kv": 3}, "3 key heads"),
        ({"llama.attention.causal": False}, "causal"),
        ({"llama.rope.dimension_count": 8}, "8 of a head's 16"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope'"),
        ({"llama.rope.scaling.attn_factor": 1.2}, "attn_factor"),
        ({"tokenizer.ggml.model": "bert"}, "'bert'"),
        ({"tokenizer.ggml.pre": "new-rule"}, "'new-rule'.*wrong tokens"),
        ({"tokenizer.ggml.pre": None}, "no rule for splitting"),
        ({"tokenizer.ggml.merges": ["a b"]}, "merge 'a b'"),
        ({"tokenizer.ggml.eos_token_id": 999}, "eos token is 999"),
        ({"tokenizer.ggml.token_type": [1, 1]}, "2 items, not 260"),
        ({"split.count": 2}, "keep all parts"),
    ],
)
def test_wrong_metadata(path, metadata, cause):
    write_gguf(path, metadata=metadata)
    assert_refused(path, cause)


@pytest.mark.parametrize(
    ("tensors", "cause"),
    [
        ({"token_embd.weight": None}, "token_embd.weight is missing"),
        ({"blk.1.ffn_up.weight": None}, "blk.1.ffn_up.weight is missing"),
        ({"blk.1.attn_q.bias": ONES}, "no place for its tensor blk.1.attn_q.bias"),
        ({"output_norm.weight": ONES[:32]}, r"output_norm.weight is \[32\]"),
        ({"output_norm.weight": ONES * np.nan}, "output_norm.weight holds infinite or NaN"),
        ({"rope_freqs.weight": ONES}, r"not \[8\]"),
        ({"rope_freqs.weight": np.float32([1, 3, 2, 4, 4, 5, 8, 8])}, "not Llama 3's scaling"),
    ],
)
def test_wrong_tensors(path, tensors, cause):
    write_gguf(path, tensors=tensors)
    assert_refused(path, cause)


def test_a_damaged_scale(path):
    write_gguf(path)
    overwrite(path, read_header(path)[1][0].offset, b"\xff\xff")
    assert_refused(path, "token_embd.weight holds infinite or NaN")


@pytest.mark.parametrize(("number", "cause"), [(24, "I8, .* can't decode"), (200, "type 200")])
def test_a_type_that_nothing_decodes(path, number, cause):
    write_gguf(path)
    name = b"token_embd.weight"
    overwrite(path, path.read_bytes().index(name) + len(name) + 4 + 16, bytes([number]))
    assert_refused(path, cause)


def test_a_missing_or_misplaced_part(path):
    write_gguf(path, parts=3)
    first, second, third = sorted(path.parent.iterdir())
    second.unlink()
    assert_refused(third, "model-00002-of-00003.gguf is missing")
    second.write_bytes(third.read_bytes())
    assert_refused(first, "keep all parts")
