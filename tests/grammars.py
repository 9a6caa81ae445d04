"""Small tokenizers for grammars, and texts drawn at random under one."""

import json

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 5},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "tags": {"type": "array", "items": {"enum": ["red", "green", None]}, "maxItems": 2},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}


def merging_tokenizer(special=(), added=()):
    """Its tokens span JSON's punctuation, and it normalises as Qwen's does. The end token is 2."""
    core = Tokenizer(models.BPE())
    core.normalizer = normalizers.NFC()
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["<pad>", "<s>", "</s>", "<turn>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = json.dumps({"name": "green", "age": 12, "tags": ["red", None], "arguments": {"a": "b"}})
    core.train_from_iterator([text], trainer)
    core.add_special_tokens(list(special))
    core.add_tokens(list(added))
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", pad_token="<pad>", padding_side="left"
    )


def drawn(grammar, tokenizer, seed, favoured=(), limit=600):
    """Return the tokens of a random text, less its end. `favoured` texts help it to end."""
    generator, constraint, tokens = torch.Generator().manual_seed(seed), grammar.constraint(), []
    bias = torch.zeros(len(tokenizer))
    bias[[tokenizer.encode(text, add_special_tokens=False)[0] for text in favoured]] = 3
    while tokens[-1:] != [tokenizer.eos_token_id]:
        assert len(tokens) < limit, tokenizer.decode(tokens)
        scores = torch.randn(len(tokenizer), generator=generator) + bias
        tokens.append(int(constraint.mask(tokens, scores).argmax()))
    return tokens[:-1]


def takes(grammar, tokenizer, text):
    return grammar.constraint().is_complete(tokenizer.encode(text, add_special_tokens=False))
