"""The names of the methods that can be compared. Imports no torch, since `--help` needs it."""

import re
from dataclasses import dataclass

OURS = ("ours", "head")
_COUNT = "[1-9][0-9]*"
_NAME = re.compile(
    rf"plain|assistant|use_mtp|(ours|head)(:(0|{_COUNT}))?|lookup:{_COUNT}(:{_COUNT})?"
)
FORMS = "plain, ours, ours:N, head, head:N, lookup:N, lookup:N:NGRAM, assistant, use_mtp"


@dataclass(frozen=True)
class MethodName:
    family: str
    numbers: tuple[int, ...] = ()
    convention: str | None = None

    @classmethod
    def parse(cls, text: str) -> "MethodName":
        if not _NAME.fullmatch(text):
            raise ValueError(f"unknown method {text!r}; choose from {FORMS}")
        family, *numbers = text.split(":")
        return cls(family, tuple(map(int, numbers)))

    def __str__(self) -> str:
        name = ":".join(map(str, (self.family, *self.numbers)))
        return f"{name}/{self.convention}" if self.convention else name
