"""What people call the parts of a record."""

from collections.abc import Mapping

# Each group is in order of preference.
CONVERSATION = ("messages", "conversations", "conversation", "turns")
PROMPT = ("prompt", "instruction", "question", "query", "input")
ANSWER = ("completion", "output", "response", "answer")
TEXT = ("text", "content")
CONTENT = ("content", "value", "text")
CATEGORY = ("category", "task")
MAIN_FIELDS = (*CONVERSATION, *PROMPT, *TEXT)
TEXT_FIELDS = tuple(dict.fromkeys((*TEXT, *CONTENT, "turns", *PROMPT, *ANSWER)))
SYSTEM = ("system", "system_prompt")
READ_FIELDS = frozenset((*MAIN_FIELDS, *ANSWER, *CATEGORY, *SYSTEM, "context", "tools"))


def field_name(key: object) -> str:
    return str(key).strip().lower()


def fields_of(row: Mapping[object, object]) -> dict[str, object]:
    return {field_name(key): value for key, value in row.items()}


def first_filled(fields: Mapping[str, object], names: tuple[str, ...]) -> object:
    """Return the first of these fields that is filled."""
    return next(filter(is_filled, map(fields.get, names)), None)


def is_filled(value: object) -> bool:
    """pandas fills empty fields with NaN."""
    is_blank = not value.strip() if isinstance(value, str) else value in (None, [], ())
    return not is_blank and value == value


def has_role(item: object) -> bool:
    return isinstance(item, Mapping) and first_filled(fields_of(item), ("role", "from")) is not None


def whole_characters(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return text.encode(errors="replace").decode()
