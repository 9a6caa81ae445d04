"""How byte-level BPE cuts text into words, by the name in `tokenizer.ggml.pre`.

A file holds only that name. The patterns are those of the models' own tokenizers.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    patterns: tuple[str, ...]  # applied in turn
    composes: bool = False  # Unicode's NFC comes first
    ignores_merges: bool = False  # for a word that is a token
    adds_bos: bool = False  # unless the file says


_ENDINGS = "'s|'t|'re|'ve|'m|'ll|'d"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = _ENDINGS + r"| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    words = f"(?i:{_ENDINGS})|{_LEAD}[{letters}]+"
    return rf"{words}|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _words_by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_NAMES = {
    Rule((_GPT2,)): "gpt-2 phi-2 mellum trillion granite-docling",
    Rule((_DIGIT, _GPT2)): "smollm starcoder refact codeshell minerva-7b",
    Rule((_words(_DIGITS),), ignores_merges=True, adds_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 midm-2.0"
    ),
    Rule((_words(_DIGITS),)): "smaug-bpe dbrx chatglm-bpe",
    Rule((_words(_DIGITS),), ignores_merges=True): "glm4",
    Rule((_words(_DIGIT, r"\p{L}\p{M}"),), composes=True): "qwen35",
    Rule((_words(_DIGIT),), composes=True): "qwen2 deepseek-r1-qwen",
    Rule((_words(_DIGIT),)): "megrez stablelm2",
    Rule((_words_by_case(_DIGIT),), ignores_merges=True, adds_bos=True): "tekken pixtral",
    Rule((_words_by_case(_DIGITS, f"(?i:{_ENDINGS})?"),)): "gpt-4o llama4",
    Rule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)): (
        "deepseek-coder"
    ),
}
RULES = {name: rule for rule, names in _NAMES.items() for name in names.split()}
