"""A GGUF's tokens, and the roles that it gives them."""

from mtp.checkpoint.gguf.file import GgufFile

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)

# A file has keys for only a few of the tokens that end a text. llama.cpp knows the rest by their
# spelling, among them those that part files and repositories in a code model's training data.
_END_TOKENS = frozenset(
    {
        *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>"),
        *("<|eot|>", "</s>", "<eos>", "<EOT>", "<end_of_turn>", "<end_of_utterance>"),
        "<\uff5cend▁of▁sentence\uff5c>",
        *("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>"),
    }
)
_END_ROLES = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_NO_ID = 2**32 - 1


class Vocabulary:
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self.model = file.get("tokenizer.ggml.model", str)
        self.tokens = file.array("tokenizer.ggml.tokens", str)
        types = [NORMAL] * len(self.tokens)
        if file.has("tokenizer.ggml.token_type"):
            types = file.array("tokenizer.ggml.token_type", int, len(self.tokens))
        # Some files call <|im_end|> an ordinary token. Qwen's </s> really is one.
        self.types = [
            CONTROL if token in _END_TOKENS and (kind != NORMAL or token[1] == "|") else kind
            for token, kind in zip(self.tokens, types, strict=True)
        ]

    def id_of(self, role: str) -> int | None:
        default = _SENTENCEPIECE_IDS.get(role, _NO_ID) if self.model == "llama" else _NO_ID
        number = self._file.get(f"tokenizer.ggml.{role}_token_id", int, default)
        if number in (_NO_ID, -1):
            return None
        if not 0 <= number < len(self.tokens):
            raise self._file.invalid(f"its {role} token is {number}, of {len(self.tokens)} tokens")
        return number

    def token_of(self, role: str) -> str | None:
        return None if (number := self.id_of(role)) is None else self.tokens[number]

    def end_ids(self) -> list[int]:
        """The tokens that end generation, with eos first."""
        named = [number for role in _END_ROLES if (number := self.id_of(role)) is not None]
        spelt = [
            n for n, t in enumerate(self.tokens) if t in _END_TOKENS and self.types[n] == CONTROL
        ]
        return list(dict.fromkeys(named + spelt))
