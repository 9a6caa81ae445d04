"""The grammar of tool calls in a family's format."""

import json
from collections.abc import Mapping
from typing import Any

from mtp.grammar.lark import TEXT, Rules, json_value
from mtp.grammar.schema import checked, moved
from mtp.server.formats import CallFormat
from mtp.server.reader import is_free_text

# The schema of a function's arguments, or None for any arguments.
Arguments = dict[str, Any] | None

_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}


def arguments_schema(name: str, parameters: object, form: CallFormat) -> dict[str, Any]:
    try:
        schema = checked(parameters or {})
    except ValueError as error:
        raise ValueError(f"in the function {name}, {error}") from error
    if not isinstance(schema, dict) or schema.get("type", "object") != "object":
        raise ValueError(f"the parameters of {name} are not an object; give them the type object")
    required, properties = schema.get("required", []), schema.get("properties", {})
    is_listed = isinstance(required, list) and all(str(key) in properties for key in required)
    if is_listed and schema.keys() <= _PLAIN_OBJECT:
        # A function takes the arguments that it lists, unless it says that there are others.
        return {"type": "object", "additionalProperties": False} | schema
    if form.argument:
        raise ValueError(
            "this model writes each argument between tags, where only properties and required can "
            f"be enforced; list every parameter of {name} in properties"
        )
    return {"type": "object"} | schema


def calls_rule(
    rules: Rules,
    form: CallFormat,
    functions: Mapping[str, Arguments],
    is_parallel: bool,
    after_text: bool,
) -> str:
    """Return the expression for calls. With `after_text`, text may come first, or alone."""
    assert form.call is not None
    head, _, rest = form.call.partition("$name")
    middle, _, tail = rest.partition("$arguments")
    opening = form.before + head
    is_bare = opening.startswith("{")
    if is_bare and not after_text:
        return " | ".join(_bare_call(form.call, *function) for function in functions.items())
    call = rules.rule(
        " | ".join(
            f"{rules.literal(name + middle)} {_arguments(rules, form, schema)}"
            for name, schema in functions.items()
        )
    )
    call += f" {rules.literal(tail)}"
    if is_parallel and form.between is not None:
        call += f" ({rules.literal(form.between)} {rules.literal(head)} {call})*"
    rest = f"{call} {rules.literal(form.after)}"
    if not after_text:
        return f"{rules.literal(opening)} {rest}"
    if is_bare:  # Nothing marks such a call, so only an answer's start can be one.
        prose = rules.terminal(f"{TEXT} & ~({rules.literal(opening)} {TEXT}?)")
        return f"{prose} | {rules.literal(opening)} {rest}"
    openings = [rules.until(before + head) for before in (form.before, *form.also_before)]
    return f"{TEXT} | ({' | '.join(openings)}) {rest}"


def _bare_call(call: str, name: str, schema: Arguments) -> str:
    """As a schema, since llguidance can't choose between fixed text and JSON that start alike."""
    name_key, key = json.loads(call.replace("$arguments", "null"))
    arguments = moved(schema or {"type": "object"}, f"#/properties/{key}")
    properties = {name_key: {"const": name}, key: arguments}
    whole = {"properties": properties, "required": [*properties], "additionalProperties": False}
    return json_value({"type": "object"} | whole)


def _arguments(rules: Rules, form: CallFormat, schema: Arguments) -> str:
    if form.argument is None:
        return json_value(schema or {"type": "object"})
    head, _, rest = form.argument.partition("$key")
    middle, _, tail = rest.partition("$value")
    if schema is None:
        return f"({rules.literal(head)} {rules.until(middle)} {rules.until(tail)})*"
    whole: Any = moved(schema, "#/$defs/whole")  # Each value's references may lead anywhere in it.
    arguments = []
    for key, value in whole.get("properties", {}).items():
        if is_free_text(value):
            written = rules.until(tail)
        else:
            definitions = {"$defs": {"whole": whole}} if '"$ref"' in json.dumps(value) else {}
            written = f"{json_value({'allOf': [value], **definitions})} {rules.literal(tail)}"
        is_optional = key not in schema.get("required", [])
        arguments.append(f"({rules.literal(head + key + middle)} {written}){'?' * is_optional}")
    return " ".join(arguments)
