"""Checking a JSON schema for what llguidance would pass over, fetch or never finish."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from mtp.limits import MAX_GRAMMAR_CHARACTERS, MAX_SCHEMA_DEPTH

Schema = dict[str, Any] | bool

_NAMED_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties"}
_SCHEMAS |= {"anyOf", "oneOf", "allOf"}
_VALUES = {"type", "const", "enum", "required", "pattern", "format", "multipleOf"}
_VALUES |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_VALUES |= {bound + of for bound in ("min", "max") for of in ("Items", "Length", "Properties")}
# These say nothing of which values are valid. Nor do extensions, whose names start with "x-".
_ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description", "default", "examples"}
_ANNOTATIONS |= {"example", "deprecated", "readOnly", "writeOnly", "discriminator"}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_TYPES |= {dict: "object", type(None): "null"}


def checked(schema: object) -> Schema:
    """Return a schema, given as a dict or as JSON, without its annotations."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, ensure_ascii=False)
        check_size(text, "schema")
        root = _copy(json.loads(text), "#", "#")
    except (json.JSONDecodeError, TypeError) as error:
        raise ValueError(f"the schema is not JSON ({error}); give a dict or its JSON") from error
    except RecursionError as error:
        raise ValueError("the schema is nested too deeply; flatten it") from error
    _check_references(root)
    return root


def read_schema(source: str) -> Schema:
    """Return the checked schema in a file, or in `source` itself if it starts with a brace."""
    if source.lstrip().startswith("{"):
        return checked(source)
    try:
        with Path(source).open("rb") as file:
            data = file.read(4 * MAX_GRAMMAR_CHARACTERS + 8)  # Enough to be over the limit.
        decoder = codecs.getincrementaldecoder(json.detect_encoding(data))()
        return checked(decoder.decode(data))
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(
            f"the schema can't be read ({error}); give a JSON file, or a JSON object itself"
        ) from error


def check_size(text: str, what: str) -> None:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        raise ValueError(
            f"the {what} has over {MAX_GRAMMAR_CHARACTERS:,} characters, which is the limit; "
            "shorten it"
        )


def moved(schema: Schema, place: str) -> Schema:
    """Return a checked schema whose references hold once it is put at `place` in another."""
    return _copy(schema, "#", place)


def type_of(value: object) -> str:
    return _TYPES[type(value)]


def named_types(schema: object, root: object) -> set[str]:
    """Return the types that a schema names for its value. It need not have been checked."""
    types, seen, waiting = set(), set(), [schema]
    while waiting:
        if not isinstance(node := waiting.pop(), dict) or id(node) in seen:
            continue
        seen.add(id(node))
        types |= {name for name in _listed(node, "type") if isinstance(name, str)}
        types |= {type_of(value) for value in _listed(node, "enum")}
        types |= {type_of(node["const"])} if "const" in node else set()
        waiting += [part for key in ("anyOf", "oneOf", "allOf") for part in _listed(node, key)]
        waiting += [_target(root, str(reference)) for reference in _listed(node, "$ref")]
    return types


def _copy(schema: object, path: str, base: str) -> Schema:
    """References in the copy start from `base`."""
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        raise ValueError(f"the schema has {type_of(schema)} at {path}; put an object there")
    copy: dict[str, Any] = {}
    for key, value in schema.items():
        at = f"{path}/{key}"
        if key in _NAMED_SCHEMAS:
            if not isinstance(value, dict):
                raise ValueError(f"the schema has {type_of(value)} at {at}; put an object there")
            copy[key] = {name: _copy(part, f"{at}/{name}", base) for name, part in value.items()}
        elif key in _SCHEMAS and isinstance(value, list):
            copy[key] = [_copy(part, f"{at}/{i}", base) for i, part in enumerate(value)]
        elif key in _SCHEMAS:
            copy[key] = _copy(value, at, base)
        elif key == "$ref":
            if not (isinstance(value, str) and (value == "#" or value.startswith("#/"))):
                raise ValueError(
                    f"the schema refers to {value!r} at {path}, and nothing is fetched; put that "
                    "schema in $defs, and refer to #/$defs/NAME"
                )
            copy[key] = base + value[1:]
        elif key in _VALUES:
            copy[key] = value
        elif key == "x-guidance" or not (key in _ANNOTATIONS or key.startswith("x-")):
            raise ValueError(f"the schema's keyword {key!r} at {path} can't be enforced; remove it")
    return copy


def _check_references(root: Schema) -> None:
    """Refuse a reference that leads nowhere, or that every value would follow for ever."""
    nodes = list(_nodes(root))
    known = {id(node) for node in nodes}
    endless = {"#": root}
    for node in nodes:
        if isinstance(node, dict) and "$ref" in node:
            endless[node["$ref"]] = target = _target(root, node["$ref"])
            if id(target) not in known:
                raise ValueError(f"the schema has no schema at {node['$ref']}; correct the $ref")
    # llguidance follows references by recursion, and a full stack would end the process.
    if sum(map(_depth, endless.values())) > MAX_SCHEMA_DEPTH:
        raise ValueError(
            f"the schema and those that it refers to nest over {MAX_SCHEMA_DEPTH} levels in all, "
            "which is the limit; use fewer $ref"
        )
    while ending := [name for name, target in endless.items() if _can_end(target, endless)]:
        for name in ending:
            del endless[name]
    if endless:
        raise ValueError(
            f"no finite value fits the schema at {list(endless)[-1]}, as a $ref always leads to "
            "another; make one of them optional"
        )


def _can_end(schema: Any, endless: dict[str, Schema]) -> bool:
    if isinstance(schema, bool):
        return True

    def all_end(parts: list[Any]) -> bool:
        return all(_can_end(part, endless) for part in parts)

    required, count = _listed(schema, "required"), schema.get("minItems")
    items = _listed(schema, "prefixItems") + _listed(schema, "items")
    needs = {
        "object": [part for name, part in schema.get("properties", {}).items() if name in required],
        "array": items[:count] if isinstance(count, int) else [],
    }
    choices = [_listed(schema, key) for key in ("anyOf", "oneOf") if schema.get(key)]
    return (
        schema.get("$ref") not in endless
        and all_end(_listed(schema, "allOf"))
        and all(any(all_end([part]) for part in choice) for choice in choices)
        and any(all_end(needs.get(str(kind), [])) for kind in _listed(schema, "type") or ["null"])
    )


def _nodes(schema: Schema) -> Iterator[Schema]:
    yield schema
    for part in _parts(schema):
        yield from _nodes(part)


def _depth(schema: Schema) -> int:
    return 1 + max(map(_depth, _parts(schema)), default=0)


def _parts(schema: Schema) -> Iterator[Schema]:
    if isinstance(schema, dict):
        for key, value in schema.items():
            if key in _NAMED_SCHEMAS:
                yield from value.values()
            elif key in _SCHEMAS:
                yield from _listed(schema, key)


def _target(root: Any, reference: str) -> Any:
    for step in unquote(reference).split("/")[1:]:
        if isinstance(root, list):
            root = {str(i): part for i, part in enumerate(root)}
        key = step.replace("~1", "/").replace("~0", "~")
        root = root.get(key) if isinstance(root, dict) else None
    return root


def _listed(schema: dict[str, Any], key: str) -> list[Any]:
    value = schema.get(key, [])
    return value if isinstance(value, list) else [value]
