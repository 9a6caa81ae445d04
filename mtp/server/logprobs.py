"""Log-probabilities, in the shapes of chat and of completions."""

import re
from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mtp.engine.sampler import Logprobs

_LEAST = -9999.0  # JSON has no infinity, so OpenAI gives this.
_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}

Scored = Sequence[tuple[int, Logprobs]]


def token_bytes(tokenizer: PreTrainedTokenizerBase, token: int) -> bytes:
    """Decoding one token would lose a part of a character, or SentencePiece's leading space."""
    piece = str(tokenizer.convert_ids_to_tokens(token) or "")  # A padded vocabulary has holes.
    if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(byte[1])
    text = tokenizer.convert_tokens_to_string([piece])
    if "\N{REPLACEMENT CHARACTER}" in text and _BYTES.keys() >= set(piece):
        return bytes(_BYTES[character] for character in piece)
    return (piece.replace("\u2581", " ") if "\u2581" in piece else text).encode()


def chat_logprobs(tokenizer: PreTrainedTokenizerBase, scored: Scored) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = token_bytes(tokenizer, token)
        return {"token": _shown(data), "logprob": max(logprob, _LEAST), "bytes": list(data)}

    content = [
        entry(token, chosen) | {"top_logprobs": [entry(*other) for other in top]}
        for token, (chosen, top) in scored
    ]
    return {"content": content, "refusal": None}


def completion_logprobs(
    tokenizer: PreTrainedTokenizerBase, scored: Scored, offset: int
) -> tuple[dict[str, Any], int]:
    """`offset` counts the characters before these tokens. Return the count after them too."""
    tokens, offsets, tops = [], [], []
    for token, (chosen, top) in scored:
        data = token_bytes(tokenizer, token)
        tokens.append(_shown(data))
        offsets.append(offset)
        offset += sum(byte & 0xC0 != 0x80 for byte in data)  # the bytes that start a character
        pairs = [*top, (token, chosen)]
        tops.append({_shown(token_bytes(tokenizer, t)): max(value, _LEAST) for t, value in pairs})
    values = [max(logprobs.chosen, _LEAST) for _, logprobs in scored]
    fields = {"tokens": tokens, "token_logprobs": values, "top_logprobs": tops}
    return fields | {"text_offset": offsets}, offset


def _shown(data: bytes) -> str:
    return data.decode(errors="backslashreplace")
