"""How a model writes reasoning and tool calls: reading them, and holding it to them."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from transformers import PreTrainedTokenizerBase

from mtp.data.chat import render
from mtp.grammar.grammar import Grammar
from mtp.grammar.lark import Rules, json_value
from mtp.grammar.schema import check_size, checked
from mtp.server.calls import arguments_schema, calls_rule
from mtp.server.formats import CALL_FORMATS, FRAMING, REASONING, REASONING_MODEL_TYPES
from mtp.server.reader import Content, Delta, Markup, Reader, Reasoning, ToolCall

__all__ = ["Content", "Delta", "Dialect", "Reader", "Reasoning", "ToolCall"]

Tools = Sequence[Mapping[str, Any]] | None
ToolChoice = str | Mapping[str, Any] | None

_KEPT_GRAMMARS = 16
_GAP = r"/\n{1,3}/?"  # Between reasoning and the answer. Bounded, so that the answer must come.
_NAME = re.compile(r"[\w.-]+")


class Dialect:
    """A model's formats, told from its chat template. The arguments of methods are OpenAI's."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, model_type: str, end_token_ids: Iterable[int]
    ) -> None:
        self._tokenizer, self._ends = tokenizer, tuple(end_token_ids)
        chat = tokenizer.chat_template or ""
        chat = "".join(chat.values()) if isinstance(chat, dict) else chat
        forms = CALL_FORMATS.values()
        matches = [form for form in forms if all(sign in chat for sign in form.signs)]
        matches += [form for form in forms if model_type in form.model_types]
        self._form = matches[0] if matches else None
        shown = [pair for pair in REASONING if any(marker in chat for marker in pair)]
        self._reasons = bool(shown) or model_type in REASONING_MODEL_TYPES
        self._think, self._end_think = (shown or REASONING)[0]
        self._own = getattr(tokenizer, "response_template", None)
        self._template: dict[str, Any] = self._own or self._our_template()
        special = [t.content for t in tokenizer.added_tokens_decoder.values() if t.special]
        self._markup = Markup({*special, *(marker for marker in FRAMING if marker in chat)})
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)
        self.takes_tools = "tool_calls" in self._template["fields"] and _shows_tools(tokenizer)

    def reader(
        self, prompt_text: str, tools: Tools = None, tool_choice: ToolChoice = None
    ) -> Reader:
        prefix = prompt_text if self._own else self._prefill(prompt_text)
        functions = {} if tool_choice == "none" else _functions(tools)
        schemas = {name: function.get("parameters") for name, function in functions.items()}
        return Reader(self._template, prefix, schemas, self._markup)

    def grammar(
        self,
        prompt_text: str,
        tools: Tools = None,
        tool_choice: ToolChoice = None,
        response_format: Mapping[str, Any] | None = None,
        parallel_tool_calls: bool | None = True,
    ) -> Grammar | None:
        """Return what the answer is held to after any reasoning, or None if it is free.

        An error's message starts with the field at fault and a colon.
        """
        functions, is_forced = _chosen(_functions(tools), tool_choice)
        answer = _answer_schema(response_format)
        is_parallel = parallel_tool_calls is not False and not isinstance(tool_choice, Mapping)
        is_strict = any(function.get("strict") for function in functions.values())
        if not (is_forced or answer is not None or is_strict or (functions and not is_parallel)):
            return None
        if functions and not (self._form and self._form.call):
            field = "tool_choice" if is_forced else "tools"
            raise ValueError(
                f"{field}: this model's calls can't be held to a grammar; use tool_choice auto, "
                "without strict, response_format or parallel_tool_calls false"
            )
        if answer is not None and not is_forced:
            self._check_bare_answer(prompt_text)
        parameters = {
            name: function.get("parameters")
            for name, function in functions.items()
            if is_forced or function.get("strict")
        }
        wanted = json.dumps([[*functions], parameters, None if is_forced else answer])
        return self._compiled(wanted, is_forced, is_parallel, self._prefill(prompt_text))

    def _compile(self, wanted: str, is_forced: bool, is_parallel: bool, prefill: str) -> Grammar:
        names, parameters, answer = json.loads(wanted)
        field = "tools" if answer is None else "response_format"
        try:
            rules = Rules(self._tokenizer, self._ends)
            choices = [] if answer is None else [json_value(answer)]
            if names and (form := self._form):
                check_size(json.dumps([names, parameters], ensure_ascii=False), "list of tools")
                schemas = {name: arguments_schema(name, p, form) for name, p in parameters.items()}
                functions = {name: schemas.get(name) for name in names}
                after_text = not is_forced and answer is None
                choices.append(calls_rule(rules, form, functions, is_parallel, after_text))
            start = f"{self._reasoning(rules, prefill)} ({' | '.join(choices)})"
            return Grammar(self._tokenizer, lark=rules.grammar(start), end_token_ids=self._ends)
        except ValueError as error:
            also = " with these tools," if answer is not None and parameters else ""
            raise ValueError(f"{field}:{also} {error}") from error

    def _reasoning(self, rules: Rules, prefill: str) -> str:
        if prefill == self._think:
            return f"{rules.until(self._end_think)} {_GAP}"
        if prefill:
            return _GAP
        if not self._reasons:
            return ""
        return f"{_GAP} ({rules.literal(self._think)} {rules.until(self._end_think)} {_GAP})?"

    def _prefill(self, prompt_text: str) -> str:
        """Return the markers of reasoning with which the chat template has begun the answer."""
        end = prompt_text.rstrip()
        if end.endswith(self._end_think):
            return self._think + self._end_think
        return self._think if end.endswith(self._think) else ""

    def _our_template(self) -> dict[str, Any]:
        # Only an answer's start opens reasoning: later, the marker is something that it mentions.
        reasoning = {"open_pattern": rf"\A\s*{re.escape(self._think)}", "close": self._end_think}
        fields = {"content": {}, "reasoning_content": reasoning}
        calls = {"tool_calls": self._form.field} if self._form else {}
        return {"start_anchor_pattern": r"\A", "fields": fields | calls}

    def _check_bare_answer(self, prompt_text: str) -> None:
        """A tokenizer's own response template may want markup that the grammar doesn't write."""
        reader, is_open = self.reader(prompt_text), self._prefill(prompt_text) == self._think
        if Content("0") not in [*reader.feed(self._end_think * is_open + "0"), *reader.finish()]:
            raise ValueError(
                "response_format: this model puts markup of its own before an answer, so it can't "
                "be held to JSON; ask for JSON in the prompt"
            )


def _shows_tools(tokenizer: PreTrainedTokenizerBase) -> bool:
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}}
    function = {"name": "probe_of_tools", "description": "A probe.", "parameters": parameters}
    turns, tools = [{"role": "user", "content": "Hi"}], [{"type": "function", "function": function}]
    try:
        return bool(tokenizer.chat_template) and "probe_of_tools" in render(tokenizer, turns, tools)
    except ValueError:  # The template refuses them.
        return False


def _functions(tools: Tools) -> dict[str, Mapping[str, Any]]:
    functions: dict[str, Mapping[str, Any]] = {}
    for tool in tools or ():
        name = _name_in(tool)
        if name is None or not _NAME.fullmatch(name) or name in functions:
            raise ValueError(
                "tools: each must be a function with a name of its own, made of letters, digits, "
                "dots, dashes and underscores"
            )
        functions[name] = tool["function"]
    return functions


def _chosen(
    functions: dict[str, Mapping[str, Any]], choice: ToolChoice
) -> tuple[dict[str, Mapping[str, Any]], bool]:
    """Return the functions that may be called, and whether one must be."""
    if choice in (None, "auto", "none"):
        return {} if choice == "none" else functions, False
    if choice == "required" and functions:
        return functions, True
    if (name := _name_in(choice)) in functions:
        return {name: functions[name]}, True
    raise ValueError(
        "tool_choice: give none or auto, or else tools and either required or a function among them"
    )


def _name_in(tool: object) -> str | None:
    match tool:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    return None


def _answer_schema(response_format: Mapping[str, Any] | None) -> Any:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"} if response_format.get("schema") is None:
            return {"type": "object"}
        case (
            {"type": "json_schema", "json_schema": {"schema": dict(schema)}}
            | {"type": "json_object", "schema": dict(schema)}  # as llama-server takes it
        ):
            try:
                return checked(schema)
            except ValueError as error:
                raise ValueError(f"response_format: {error}") from error
    raise ValueError(
        "response_format: give the type text or json_object, or json_schema with an object in "
        "json_schema.schema"
    )
