"""How the families write tool calls and reasoning. A new family is a new row."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CallFormat:
    # Texts that are all in the chat templates of this format.
    signs: tuple[str, ...]
    # To read calls: the `tool_calls` field of a transformers response template.
    field: dict[str, Any]
    # To force them: one call, with $name and $arguments, and the text around and between calls.
    call: str | None
    before: str = ""
    also_before: tuple[str, ...] = ()
    between: str | None = "\n"  # None where an answer holds one call at most.
    after: str = ""
    # One argument, with $key and $value, where they are not a JSON object.
    argument: str | None = None
    # For a chat template with no format's signs.
    model_types: tuple[str, ...] = ()


_WHOLE = {"function": "{content}"}
_NAMED = {"function": {"name": "{name}", "arguments": "{content}"}}
_LISTED = {
    "content": "json",
    "transform_each": True,
    "transform": {"function": {"name": "{name}", "arguments": "{arguments}"}},
}
_OBJECT = '{"name": "$name", "arguments": $arguments}'
_MISTRAL = {
    "open_pattern": r"\[TOOL_CALLS\]\s*(?P<name>[^\s\[]+)(?:\[CALL_ID\]\w*)?\[ARGS\]",
    "close_pattern": r"(?=\[TOOL_CALLS\])",
    "content": "json",
    "transform": _NAMED,
}


def _tagged(opening: str, argument: str) -> dict[str, Any]:
    return {
        "open_pattern": opening,
        "close": "</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": argument},
        "transform": _NAMED,
    }


def _deepseek(text: str) -> str:
    """Its tokens have wide bars, and low blocks for spaces."""
    return text.replace("|", "\N{FULLWIDTH VERTICAL LINE}").replace("_", "▁")


# The first whose signs are there is taken, so a format comes before any with a part of its signs.
CALL_FORMATS = {
    "Qwen3.5": CallFormat(
        signs=("<tool_call>", "<function=", "<parameter="),
        field=_tagged(
            r"<tool_call>\s*<function=(?P<name>[^\n>]+)>",
            r"<parameter=(?P<key>[^\n>]+)>\n?(?P<value>.*?)\n?</parameter>",
        ),
        call="<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
        argument="<parameter=$key>\n$value\n</parameter>\n",
        model_types=("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    ),
    "GLM-4.5": CallFormat(
        signs=("<tool_call>", "<arg_key>"),
        field=_tagged(
            r"<tool_call>\s*(?P<name>[^\s<]+)",
            r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
        call="<tool_call>$name\n$arguments</tool_call>",
        argument="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
    ),
    "Hermes": CallFormat(
        signs=("<tool_call>", "</tool_call>"),
        field={
            "open": "<tool_call>",
            "close": "</tool_call>",
            "content": "json",
            "transform": _WHOLE,
        },
        call=f"<tool_call>\n{_OBJECT}\n</tool_call>",
        model_types=(
            *("qwen2", "qwen2_moe", "qwen2_vl", "qwen2_5_vl"),
            *("qwen3", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe"),
        ),
    ),
    "Granite 3": CallFormat(
        signs=("<|tool_call|>", "<|start_of_role|>"),
        field={"open": ["<|tool_call|>", "<tool_call>"]} | _LISTED,
        call=_OBJECT,
        before="<|tool_call|>[",
        also_before=("<tool_call>[",),  # What Granite 3.1 writes, though its prompt says otherwise.
        between=", ",
        after="]",
    ),
    "Llama 3": CallFormat(
        signs=("<|start_header_id|>", '"parameters": '),
        field={
            "open_pattern": r"(?:\A|(?<=</think>))\s*(?:<\|python_tag\|>\s*)?"
            r"\{\s*(?:\"type\":\s*\"function\",\s*)?"
            r"\"name\":\s*\"(?P<name>[^\"]+)\",\s*\"parameters\":",
            "close_pattern": r"\}\s*\Z",
            "content": "json",
            "transform": _NAMED,
        },
        call='{"name": "$name", "parameters": $arguments}',
        between=None,
    ),
    "Mistral Small 3.2": CallFormat(
        signs=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
        field=_MISTRAL,
        call="[TOOL_CALLS]$name[CALL_ID]a1B2c3D4e[ARGS]$arguments",  # The server makes the ids.
        between="",
    ),
    "Ministral 3": CallFormat(
        signs=("[TOOL_CALLS]", "[ARGS]"),
        field=_MISTRAL,
        call="[TOOL_CALLS]$name[ARGS]$arguments",
        between="",
    ),
    "Mistral Nemo": CallFormat(
        signs=("[TOOL_CALLS]",),
        field={"open": "[TOOL_CALLS]"} | _LISTED,
        call=_OBJECT,
        before="[TOOL_CALLS][",
        between=", ",
        after="]",
    ),
    "DeepSeek-V3": CallFormat(
        signs=(_deepseek("<|tool_sep|>"), "```json"),
        field={
            "open_pattern": _deepseek("<|tool_call_begin|>function<|tool_sep|>")
            + r"(?P<name>\S+)\s+```json",
            "close": _deepseek("```<|tool_call_end|>"),
            "content": "json",
            "transform": _NAMED,
        },
        call=_deepseek(
            "<|tool_call_begin|>function<|tool_sep|>$name\n```json\n$arguments\n```<|tool_call_end|>"
        ),
        before=_deepseek("<|tool_calls_begin|>"),
        after=_deepseek("<|tool_calls_end|>"),
    ),
    "DeepSeek-V3.1": CallFormat(
        signs=(_deepseek("<|tool_sep|>"),),
        field={
            "open_pattern": _deepseek("<|tool_call_begin|>(?P<name>[^<]+)<|tool_sep|>"),
            "close": _deepseek("<|tool_call_end|>"),
            "content": "json",
            "transform": _NAMED,
        },
        call=_deepseek("<|tool_call_begin|>$name<|tool_sep|>$arguments<|tool_call_end|>"),
        before=_deepseek("<|tool_calls_begin|>"),
        between="",
        after=_deepseek("<|tool_calls_end|>"),
    ),
    "Gemma 4": CallFormat(
        signs=("<|tool_call>call:",),
        field={
            "open_pattern": r"<\|tool_call>call:(?P<name>[\w.-]+)",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _NAMED,
        },
        call=None,  # Its arguments have a syntax of their own, at every depth.
        model_types=("gemma4", "gemma4_text"),
    ),
}

# What opens and closes reasoning. A chat template that has either belongs to a model that reasons.
REASONING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>"))
# These reason, though their chat templates don't show it.
REASONING_MODEL_TYPES = ("mimo",)
# Markup around an answer or its calls, which is dropped if the chat template has it.
FRAMING = (
    "<response>",
    "</response>",
    *map(_deepseek, ("<|tool_calls_begin|>", "<|tool_calls_end|>")),
)
