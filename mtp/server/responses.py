"""/v1/responses: a chat, whose answer is a list of items."""

from typing import Any

from fastapi import HTTPException
from transformers.cli.serving.response import ResponseHandler

from mtp.server.choice import Update
from mtp.server.dialects import Content, Delta, Reasoning, ToolCall
from mtp.server.errors import ApiError
from mtp.server.fields import Body, ChatBody, Object, ResponseBody
from mtp.server.model import ServedModel
from mtp.server.reply import Reply, call_id, event


def _as_chat(body: ResponseBody) -> ChatBody:
    try:
        messages = ResponseHandler._normalize_input({"input": body.input})
    except (HTTPException, LookupError, TypeError) as error:
        message = f"`input` must be text, messages, function calls or their output ({error!r})"
        raise ApiError(message, "input") from error
    if body.instructions:  # transformers would put them in the place of a system message.
        messages.insert(0, {"role": "system", "content": body.instructions})
        if messages[1:] and messages[1]["role"] == "system":  # Many templates take only one.
            own = messages.pop(1)["content"]
            parts = [{"type": "text", "text": own}] if isinstance(own, str) else own
            first = {"type": "text", "text": body.instructions}
            messages[0]["content"] = [first, *parts] if isinstance(parts, list) else own
    choice, form = body.tool_choice, body.text.format
    if isinstance(choice, dict) and "name" in choice:
        choice = {"type": choice.get("type"), "function": {"name": choice["name"]}}
    if form and form.get("type") == "json_schema":
        form = {"type": "json_schema", "json_schema": form}
    shared = [*Body.model_fields, "tools", "parallel_tool_calls", "chat_template_kwargs"]
    fields: Object = {"messages": messages, "tool_choice": choice, "response_format": form}
    fields |= {"max_completion_tokens": body.max_output_tokens}
    fields |= {"reasoning_effort": body.reasoning.effort}
    return ChatBody.model_validate({name: getattr(body, name) for name in shared} | fields)


class ResponseItems(Reply):
    """Builds its items event by event, whether or not those are sent."""

    def __init__(self, model: ServedModel, body: ResponseBody, request_id: str) -> None:
        super().__init__(model, chat := _as_chat(body), request_id)
        self.add_chat_job(chat)
        self._echoed = body.model_dump(include={"tools", "tool_choice", "parallel_tool_calls"})
        self._items: list[Object] = []
        self._open: type | None = None  # the kind of the last item, while its text may go on
        self._sent, self._is_cut = 0, False

    def whole(self, answers: list[Update]) -> Object:
        self.events(answers[0])
        return self._completed()

    def opening(self) -> str:
        created = self._event("response.created", response=self._response("queued"))
        return created + self._event("response.in_progress", response=self._response("in_progress"))

    def events(self, update: Update) -> str:
        text = "".join(map(self._add, update.deltas))
        if update.finish_reason:
            self._is_cut = update.finish_reason == "length"
            if all(item["type"] == "reasoning" for item in self._items):
                text += self._close_text() + self._open_text(Content)
            text += self._close_text()
        return text

    def closing(self) -> str:
        return self._event("response.completed", response=self._completed())

    def failure(self, error: ApiError) -> str:
        cause = {"code": "server_error", "message": str(error)}
        failed = self._response("failed") | {"error": cause}
        first = self._event("error", **cause, param=error.param)
        return first + self._event("response.failed", response=failed)

    def _add(self, delta: Delta) -> str:
        if isinstance(delta, ToolCall):
            return self._close_text() + self._call(delta)
        kind = type(delta)
        start = "" if self._open is kind else self._close_text() + self._open_text(kind)
        part = self._items[-1]["content"][0]
        part["text"] += delta.text
        return start + self._text_event(f"{part['type']}.delta", delta=delta.text, logprobs=[])

    def _open_text(self, kind: type) -> str:
        self._open = kind
        if kind is Reasoning:
            added = self._open_item("rs", type="reasoning", summary=[], content=[])
            part: Object = {"type": "reasoning_text", "text": ""}
        else:
            added = self._open_item("msg", type="message", role="assistant", content=[])
            part = {"type": "output_text", "text": "", "annotations": []}
        self._items[-1]["content"].append(part)
        return added + self._text_event("content_part.added", part=part)

    def _close_text(self) -> str:
        if self._open is None:
            return ""
        self._open, part = None, self._items[-1]["content"][0]
        done = self._text_event(f"{part['type']}.done", text=part["text"], logprobs=[])
        return done + self._text_event("content_part.done", part=part) + self._close_item()

    def _call(self, call: ToolCall) -> str:
        names = {"call_id": call_id(), "name": call.name}
        text = self._open_item("fc", type="function_call", arguments="", **names)
        self._items[-1]["arguments"] = call.arguments_json
        text += self._item_event("function_call_arguments.delta", delta=call.arguments_json)
        done = {"arguments": call.arguments_json, "name": call.name}
        return text + self._item_event("function_call_arguments.done", **done) + self._close_item()

    def _open_item(self, prefix: str, **fields: Any) -> str:
        item = {"id": f"{prefix}_{self.id}_{len(self._items)}", "status": "in_progress"} | fields
        self._items.append(item)
        return self._item_event("output_item.added", item=item)

    def _close_item(self) -> str:
        self._items[-1]["status"] = "completed"
        return self._item_event("output_item.done", item=self._items[-1])

    def _text_event(self, kind: str, **fields: Any) -> str:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: Any) -> str:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return self._event(f"response.{kind}", **place, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        self._sent += 1
        data = {"type": kind, "sequence_number": self._sent - 1} | fields
        return f"event: {kind}\n{event(data)}"

    def _response(self, status: str) -> Object:
        names = {"id": f"resp_{self.id}", "object": "response", "model": self.model.name}
        state = {"created_at": self.created, "status": status, "output": self._items}
        return names | state | self._echoed

    def _completed(self) -> Object:
        """OpenAI's status for a cut answer is "incomplete", on which its own client raises."""
        prompt, cached, new = self.counts()
        usage: Object = {"input_tokens": prompt, "output_tokens": new, "total_tokens": prompt + new}
        usage["input_tokens_details"] = {"cached_tokens": cached, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        details = {"reason": "max_output_tokens"} if self._is_cut else None
        return self._response("completed") | {"usage": usage, "incomplete_details": details}
