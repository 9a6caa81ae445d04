"""The names of the methods that can be compared. Imports no torch, since `--help` needs it."""

import re
from dataclasses import dataclass

from mtp.limits import MAX_DRAFT_TOKENS, MAX_TREE_SIZE

OURS = ("ours", "head", "tree")
FLOAT32 = "float32"  # The variant of one of our methods that runs on plain decoding's model.
_COUNT = "[1-9][0-9]*"
_NAME = re.compile(
    rf"plain|compiled|assistant|use_mtp|(ours|head)(:(0|{_COUNT}))?|tree:{_COUNT}"
    rf"|lookup:{_COUNT}(:{_COUNT})?"
)
FORMS = (
    "plain, ours, ours:N, head, head:N, tree:N, compiled, lookup:N, lookup:N:NGRAM, assistant, "
    "use_mtp"
)


@dataclass(frozen=True)
class MethodName:
    family: str
    numbers: tuple[int, ...] = ()
    variant: str | None = None  # Such as a head's convention, or a precision.
    group: str | None = None  # Ours is compared with the best of each group; by default, a family.
    head: int | None = None  # Its place among several --head options, from 1.

    @classmethod
    def parse(cls, text: str) -> "MethodName":
        if not _NAME.fullmatch(text):
            raise ValueError(f"unknown method {text!r}; choose from {FORMS}")
        family, *numbers = text.split(":")
        limit = MAX_TREE_SIZE if family == "tree" else MAX_DRAFT_TOKENS
        if any(float(number) > limit for number in numbers):
            raise ValueError(f"the method {family} takes numbers up to {limit}; lower them")
        return cls(family, tuple(map(int, numbers)))

    def __str__(self) -> str:
        name = ":".join(map(str, (self.family, *self.numbers)))
        name += f"@{self.head}" if self.head else ""
        return f"{name}/{self.variant}" if self.variant else name
