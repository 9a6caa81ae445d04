"""Which tokens may follow an answer so far."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# What llguidance says of the Lark grammar, which users never see, and of its own options.
_NOISE = re.compile(
    r"at \d+\(\d+\): |failed to compile JSON schema: |\n *\d+ \| .*|\n *\^+|<non-verbose/>|"
    r"\. Enable .*|; (try|consider) .*"
)


class Matcher:
    """One sequence's place in a grammar. It moves to whichever `tokens` it is asked about.

    After an end token, or a token that the grammar forbids, only end tokens may follow.
    """

    def __init__(self, parser: "LLMatcher", vocabulary: "LLTokenizer") -> None:
        self._parser, self._size = parser, vocabulary.vocab_size
        self._ends = vocabulary.eos_tokens
        self._only_ends = sum(1 << end for end in self._ends).to_bytes(
            self._size // 8 + 1, "little"
        )
        self._consumed: list[int] = []
        self._bits: bytes | None = None

    def mask(self, tokens: Sequence[int], scores: Tensor) -> Tensor:
        """Return a copy of scores [V] with -inf at the tokens that can't come next."""
        packed = np.frombuffer(self._next(tokens), np.uint8)
        # `count` cuts or pads with zeros, which forbids the rows of a model that have no token.
        bits = np.unpackbits(packed, count=len(scores), bitorder="little")
        return scores.where(torch.from_numpy(bits.view(np.bool_)).to(scores.device), -math.inf)

    def allowed(self, tokens: Sequence[int], candidates: Sequence[int]) -> list[bool]:
        # Not `validate_tokens`, which takes any spelling of a forced text, and the mask only one.
        bits = self._next(tokens)
        return [c < self._size and bool(bits[c >> 3] >> (c & 7) & 1) for c in candidates]

    def forced(self, tokens: Sequence[int]) -> int | None:
        """Return the next token if there is no choice."""
        bits = int.from_bytes(self._next(tokens), "little")
        return bits.bit_length() - 1 if bits.bit_count() == 1 else None

    def is_complete(self, tokens: Sequence[int]) -> bool:
        """Say whether `tokens`, with or without an end token, are a whole text of the grammar."""
        text = [token for token in tokens if token not in self._ends]
        return self.follow(text) and self._parser.is_accepting()

    def follow(self, tokens: Sequence[int]) -> bool:
        """Move to `tokens`, and say whether they are an answer that has yet to end."""
        tokens, consumed = list(tokens), self._consumed
        if tokens == consumed:
            return True
        shared, step = min(len(tokens), len(consumed)), 1
        while tokens[:shared] != consumed[:shared]:  # Branches part near their ends.
            shared, step = max(shared - step, 0), 2 * step
        self._parser.rollback(len(consumed) - shared)
        del consumed[shared:]
        self._bits = None
        for token in tokens[shared:]:
            is_text = token < self._size and token not in self._ends
            if not (is_text and self._parser.try_consume_tokens([token])):
                break
            consumed.append(token)
        self._check()
        return len(consumed) == len(tokens)

    def _next(self, tokens: Sequence[int]) -> bytes:
        """Return a bit for each token."""
        if not self.follow(tokens):
            return self._only_ends
        if self._bits is None:
            bits = self._parser.compute_bitmask()
            self._check()
            self._bits = bits
        return self._bits

    def _check(self) -> None:
        # llguidance doesn't raise: it would end the text here, as if it were complete.
        if self._parser.is_error():
            cause = cause_in(self._parser.get_error())
            raise ValueError(f"the grammar can't be followed ({cause}); simplify it")


def cause_in(error: str) -> str:
    """Return the part of llguidance's message that a user can act on."""
    cause = " ".join(_NOISE.sub("", error).split())[:300]
    return cause.replace("NoExtensionBias", "no text matches it")
