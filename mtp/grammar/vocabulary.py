"""llguidance's view of a tokenizer, built once for each."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from transformers import PreTrainedTokenizerBase

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# Building one takes a second or more. The inner key is the tokenizer's size and the end tokens.
_BUILT: "WeakKeyDictionary[PreTrainedTokenizerBase, dict[tuple[int, ...], LLTokenizer]]"
_BUILT = WeakKeyDictionary()


def vocabulary_of(tokenizer: PreTrainedTokenizerBase, end_tokens: Iterable[int]) -> "LLTokenizer":
    """Without `end_tokens`, a text ends with the tokenizer's own."""
    ends = sorted(set(end_tokens))
    if not ends and tokenizer.eos_token_id is None:
        raise ValueError("a grammar needs a token to end with; set the tokenizer's eos_token")
    ends = ends or [tokenizer.eos_token_id]
    built, key = _BUILT.setdefault(tokenizer, {}), (len(tokenizer), *ends)
    if key not in built:
        built[key] = _build(tokenizer, ends)
    return built[key]


def _build(tokenizer: Any, ends: list[int]) -> "LLTokenizer":
    from llguidance import LLTokenizer, TokenizerWrapper
    from llguidance.hf import from_tokenizer

    try:
        stock = from_tokenizer(tokenizer, eos_token=ends, slices=[])
    except ValueError as error:
        raise ValueError(
            f"a grammar can't use this tokenizer ({error}); it needs a fast one, byte-level or "
            "with byte fallback, that has the end tokens"
        ) from error
    return LLTokenizer(TokenizerWrapper(_ExactTokenizer(stock)), eos_token=ends)


class _ExactTokenizer:
    """Spells a grammar's fixed text byte for byte, in the form that `TokenizerWrapper` takes.

    llguidance forces the tokenizer's own spelling, and then refuses it if that has normalised the
    text or read a special token in it.
    """

    def __init__(self, stock: "LLTokenizer") -> None:
        self._stock, self.eos_token_id, self.bos_token_id = stock, stock.eos_token, None
        self.tokens = [stock.decode_bytes([token]) for token in range(stock.vocab_size)]
        self.special_token_ids = [
            token
            for token, text in enumerate(self.tokens)
            if stock.is_special_token(token) or text == b"<[%d]>" % token  # An id without text.
        ]

    def __call__(self, text: bytes) -> list[int]:
        stock = self._stock
        tokens = stock.tokenize_bytes(text)
        if stock.decode_bytes(tokens) == text and not any(map(stock.is_special_token, tokens)):
            return tokens
        return stock.greedy_tokenize(text.decode())
