"""Tokenizers and end tokens from a GGUF's metadata."""

import pytest
import torch
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer, TokenizersBackend

from mtp.model.gguf import find_gguf, gguf_tokenizer, load_gguf
from tests import tiny
from tests.gguf_files import tiny_model, tokenizer_metadata, write_gguf

TEXTS = [
    "It's 12345 o'clock, and I'LL say:\n\n  camelCase(x)\t= 3.14;\r\n",
    "   2024   7 ",
    "naïve cafe\u0301 日本語 नमस्ते 🦙",
    "",
]
NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)


@pytest.fixture
def read(tmp_path):
    def read(**keys):
        metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        write_gguf(tmp_path / "a.gguf", metadata=metadata)
        return gguf_tokenizer(find_gguf(tmp_path))

    return read


def assert_same_ids(folder, original, rule):
    write_gguf(folder / "a.gguf", metadata=tokenizer_metadata(original, len(original) + 5, rule))
    tokenizer = gguf_tokenizer(find_gguf(folder))
    assert len(tokenizer) == len(original)
    for text in [*TEXTS, f"a {original.eos_token} b<think>c"]:
        ids = original.encode(text)
        assert tokenizer.encode(text) == ids
        for skip in (False, True):
            assert tokenizer.decode(ids, skip) == original.decode(ids, skip)


@pytest.mark.parametrize(("rule", "own"), [("qwen2", Qwen2Tokenizer), ("qwen35", Qwen3_5Tokenizer)])
def test_qwens_rules(tmp_path, rule, own):
    original = own().train_new_from_iterator(TEXTS * 3, 400, show_progress=False)
    original.add_tokens(["<think>"])
    assert_same_ids(tmp_path, original, rule)


@pytest.mark.hub
def test_smollms_rule(tmp_path):
    # AutoTokenizer would replace the file's own rule with GPT-2's, which keeps digits together.
    core = Tokenizer.from_file(hf_hub_download(tiny.REAL_MODEL, "tokenizer.json"))
    original = TokenizersBackend(tokenizer_object=core, eos_token="<|im_end|>")
    assert_same_ids(tmp_path, original, "smollm")


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("gpt-2", "I|'|M| aB|Ġ| 1234|.|Ċ"),
        ("smollm", "I|'|M| aB|ĠĠ|1|2|3|4|.|Ċ"),
        ("llama-bpe", "I|'M| aB|Ġ|Ġ|123|4|.Ċ"),
        ("glm4", "I|'M| aB|Ġ|Ġ|123|4|.Ċ"),
        ("qwen2", "I|'M| aB|Ġ|Ġ|1|2|3|4|.Ċ"),
        ("tekken", "I|'M| a|B|Ġ|Ġ|1|2|3|4|.Ċ"),
        ("gpt-4o", "I'M| a|B|Ġ|Ġ|123|4|.Ċ"),
    ],
)
def test_rules_cut_words(read, rule, words):
    found = read(pre=rule).backend_tokenizer.pre_tokenizer.pre_tokenize_str("I'M aB  1234.\n")
    assert "|".join(word for word, _ in found) == words.replace(" ", "Ġ")


@pytest.mark.parametrize(
    ("keys", "before", "after"),
    [
        ({}, [], []),
        ({"add_bos_token": True}, [1], []),
        ({"add_eos_token": True}, [], [2]),
        ({"pre": "llama-bpe"}, [1], []),
        ({"pre": "llama-bpe", "add_bos_token": False}, [], []),
    ],
)
def test_added_ends_survive_saving(read, tmp_path, keys, before, after):
    tokenizer, expected = read(**keys), before + tiny.byte_tokenizer().encode("Hi") + after
    assert tokenizer.encode("Hi") == expected
    tokenizer.save_pretrained(tmp_path / "saved")
    assert AutoTokenizer.from_pretrained(tmp_path / "saved").encode("Hi") == expected


def test_sentencepiece(read):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -3.0, "bc": -2.0, "▁a": -4.0}
    keys = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *pieces, "<x>"],
        "token_type": [UNKNOWN, CONTROL, CONTROL, *[BYTE] * 256, *[NORMAL] * 7, USER_DEFINED],
        "scores": [0.0] * 259 + [*pieces.values(), 0.0],
    }
    tokenizer = read(**keys)
    ids = tokenizer.encode("abc abé")
    expected = ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert tokenizer.convert_ids_to_tokens(ids) == expected
    assert tokenizer.decode(ids, skip_special_tokens=True) == "abc abé"
    assert tokenizer.tokenize("<x>a</s>") == ["<x>", "▁a", "</s>"]
    assert read(**keys, add_space_prefix=False).tokenize("a a") == ["a", "▁a"]


def test_chat_templates(tmp_path):
    path, chat = tmp_path / "a.gguf", [{"role": "user", "content": "Hi"}]
    write_gguf(path, metadata={"tokenizer.ggml.add_bos_token": True})
    expected = tiny.byte_tokenizer().apply_chat_template(chat)["input_ids"]
    assert gguf_tokenizer(find_gguf(path)).apply_chat_template(chat)["input_ids"] == expected
    named = {"tokenizer.chat_templates": ["rag"], "tokenizer.chat_template.rag": "{{ eos_token }}"}
    write_gguf(path, metadata=named)
    tokenizer = gguf_tokenizer(find_gguf(path))
    assert tokenizer.apply_chat_template(chat)["input_ids"] == expected
    assert tokenizer.apply_chat_template(chat, chat_template="rag")["input_ids"] == [2]
    write_gguf(path, tokenizer=tiny.byte_tokenizer(chat=False))
    assert gguf_tokenizer(find_gguf(path)).chat_template is None


def test_end_tokens(tmp_path):
    original = tiny.byte_tokenizer()
    original.add_tokens(["<|im_end|>", "<eos>", "<other>"])
    keys = tokenizer_metadata(original, 270)
    keys["tokenizer.ggml.token_type"][260:262] = NORMAL, NORMAL
    keys["tokenizer.ggml.tokens"][262], keys["tokenizer.ggml.merges"] = "ab", ["a b"]
    keys |= {"tokenizer.ggml.eom_token_id": 3, "tokenizer.ggml.padding_token_id": 0}
    write_gguf(tmp_path / "a.gguf", tiny_model(vocab_size=270), metadata=keys)
    model, tokenizer = load_gguf(find_gguf(tmp_path), torch.float32, "cpu")
    settings = model.generation_config
    assert settings.eos_token_id == [2, 3, 260]
    assert (settings.bos_token_id, settings.pad_token_id) == (1, 0)
    assert tokenizer.encode("<|im_end|>") == [260]


def test_a_large_vocabulary_sends_no_name_to_the_hub(read, monkeypatch):
    """Past 100,000 tokens, transformers looks up any name that it is given, to mend Mistral's."""
    names = []

    def note(tokenizer, name, **_):
        names.append(name)
        return tokenizer

    monkeypatch.setattr(TokenizersBackend, "_patch_mistral_regex", staticmethod(note))
    tokens = ["a", "b", "ab", *map(str, range(100_000))]
    tokenizer = read(tokens=tokens, token_type=[NORMAL] * len(tokens), merges=["a b"])
    assert tokenizer.encode("ab", add_special_tokens=False) == [2]
    assert tokenizer.name_or_path
    assert names == [None]
