"""A transformers tokenizer from a GGUF's metadata: byte-level BPE, or SentencePiece's BPE."""

from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from mtp.checkpoint.gguf.file import GgufFile
from mtp.model.gguf.splitting import RULES
from mtp.model.gguf.vocabulary import CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, Vocabulary

_SPACE = "▁"
_TEMPLATE = "tokenizer.chat_template"


def read_tokenizer(file: GgufFile, name: str) -> PreTrainedTokenizerBase:
    vocabulary = Vocabulary(file)
    build = {"gpt2": _byte_level, "llama": _sentencepiece}.get(vocabulary.model)
    if build is None:
        raise file.unsupported(
            f"its tokenizer is {vocabulary.model!r}, and only gpt2 and llama can be read"
        )
    core, adds_bos = build(file, vocabulary)
    core.add_tokens(
        [
            AddedToken(token, special=kind != USER_DEFINED, normalized=False)
            for token, kind in zip(vocabulary.tokens, vocabulary.types, strict=True)
            if kind in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )
    tokenizer = TokenizersBackend(
        tokenizer_object=core,
        bos_token=vocabulary.token_of("bos"),
        eos_token=vocabulary.token_of("eos"),
        unk_token=vocabulary.token_of("unknown"),
        pad_token=vocabulary.token_of("padding"),
        add_bos_token=file.get("tokenizer.ggml.add_bos_token", bool, adds_bos),
        add_eos_token=file.get("tokenizer.ggml.add_eos_token", bool, False),
        chat_template=_chat_template(file),
        model_max_length=file.get(".context_length", int),
    )
    # Given that name at once, transformers would ask the hub about it if there are many tokens.
    tokenizer.name_or_path = name
    return tokenizer


def _byte_level(file: GgufFile, vocabulary: Vocabulary) -> tuple[Tokenizer, bool]:
    name = file.get("tokenizer.ggml.pre", str, "default")
    if name == "default":
        raise file.invalid(
            "it names no rule for splitting text (tokenizer.ggml.pre), as old files don't"
        )
    if (rule := RULES.get(name)) is None:
        raise file.unsupported(
            f"its rule for splitting text (tokenizer.ggml.pre) is {name!r}, which is unknown here, "
            "and another would give wrong tokens"
        )
    ids, merges, key = _ids(vocabulary), [], "tokenizer.ggml.merges"
    # A vocabulary of single bytes has no merges, and an empty array can't be written.
    is_bytes = vocabulary.types.count(NORMAL) <= 256
    for merge in [] if is_bytes and not file.has(key) else file.array(key, str):
        left, _, right = merge.partition(" ")
        if not (left in ids and right in ids and left + right in ids):
            raise file.invalid(f"its merge {merge!r} is not of its tokens")
        merges.append((left, right))
    core = Tokenizer(BPE(ids, merges, ignore_merges=rule.ignores_merges))
    if rule.composes:
        core.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    core.decoder = decoders.ByteLevel()
    return core, rule.adds_bos


def _sentencepiece(file: GgufFile, vocabulary: Vocabulary) -> tuple[Tokenizer, bool]:
    ids, unknown = _ids(vocabulary), vocabulary.token_of("unknown")
    scores = file.array("tokenizer.ggml.scores", float, len(vocabulary.tokens))
    # SentencePiece joins the neighbours that make the token with the best score.
    ranked = sorted(ids, key=lambda token: -scores[ids[token]])
    merges = [
        (token[:cut], token[cut:])
        for token in ranked
        if vocabulary.types[ids[token]] == NORMAL
        for cut in range(len(token) - 1, 0, -1)
        if token[:cut] in ids and token[cut:] in ids
    ]
    core = Tokenizer(BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    encoding: list[normalizers.Normalizer] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if file.get("tokenizer.ggml.add_space_prefix", bool, True):
        encoding.append(normalizers.Prepend(_SPACE))  # Also after a special token, as in llama.cpp.
        decoding.append(decoders.Strip(" ", left=1))
    core.normalizer, core.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return core, True


def _ids(vocabulary: Vocabulary) -> dict[str, int]:
    """Leave out the tokens with which the converter pads a vocabulary to the embeddings' size."""
    count = len(vocabulary.tokens)
    while count and vocabulary.types[count - 1] == UNUSED:
        count -= 1
    return {token: number for number, token in enumerate(vocabulary.tokens[:count])}


def _chat_template(file: GgufFile) -> str | dict[str, str] | None:
    templates = {
        key.removeprefix(_TEMPLATE)[1:] or "default": file.get(key, str)
        for key in file.metadata
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}.")
    }
    return templates if templates.keys() - {"default"} else templates.get("default")
