"""/v1/completions and /v1/chat/completions."""

from abc import abstractmethod
from collections import Counter
from typing import ClassVar

from mtp.server.choice import Update
from mtp.server.dialects import Content, Reasoning, ToolCall
from mtp.server.fields import ChatBody, CompletionBody, Object
from mtp.server.logprobs import chat_logprobs, completion_logprobs
from mtp.server.model import ServedModel
from mtp.server.prompts import text_prompt
from mtp.server.reply import Reply, call_id, event


class _Choices(Reply):
    objects: ClassVar[tuple[str, str]]  # what OpenAI calls the whole, and a chunk

    @abstractmethod
    def _choice(self, update: Update) -> Object: ...

    def whole(self, answers: list[Update]) -> Object:
        return self._with([self._choice(answer) for answer in answers]) | self._usage()

    def events(self, update: Update) -> str:
        return event(self._with([self._choice(update)]))

    def closing(self) -> str:
        has_usage = self.body.stream_options.include_usage
        return (event(self._with([]) | self._usage()) if has_usage else "") + "data: [DONE]\n\n"

    def _with(self, choices: list[Object]) -> Object:
        names = {"id": self.id, "object": self.objects[self.body.stream], "model": self.model.name}
        return names | {"created": self.created, "choices": choices}

    def _usage(self) -> Object:
        prompt, cached, new = self.counts()
        counts = {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}
        return {"usage": counts | {"prompt_tokens_details": {"cached_tokens": cached}}}


class Completion(_Choices):
    objects = "text_completion", "text_completion"
    body: CompletionBody

    def __init__(self, model: ServedModel, body: CompletionBody, request_id: str) -> None:
        super().__init__(model, body, request_id)
        for prompt in body.prompt:
            self.add_job(text_prompt(model, prompt))
        self._offsets: dict[int, int] = {}  # of the choices that have begun

    def opening(self) -> str:
        return ""

    def _choice(self, update: Update) -> Object:
        index, text, logprobs = update.index, update.text(Content), None
        if index not in self._offsets:
            prompt = self.jobs[index // self.body.n].prompt.text
            text, self._offsets[index] = prompt * self.body.echo + text, len(prompt)
        if update.finish_reason:
            text += self.body.suffix
        if self.body.logprobs is not None:
            logprobs, self._offsets[index] = completion_logprobs(
                self.model.tokenizer, update.logprobs, self._offsets[index]
            )
        ending = {"logprobs": logprobs, "finish_reason": update.finish_reason}
        ids = {"token_ids": update.token_ids} if self.body.return_token_ids else {}
        return {"index": index, "text": text} | ids | ending


class ChatCompletion(_Choices):
    objects = "chat.completion", "chat.completion.chunk"
    body: ChatBody

    def __init__(self, model: ServedModel, body: ChatBody, request_id: str) -> None:
        super().__init__(model, body, request_id)
        self.add_chat_job(body)
        self._calls: Counter[int] = Counter()  # by choice

    def opening(self) -> str:
        start = {"delta": {"role": "assistant"}, "finish_reason": None}
        return "".join(event(self._with([{"index": i} | start])) for i in range(self.body.n))

    def events(self, update: Update) -> str:
        if update.finish_reason and update.deltas:  # Many clients read no text from a last chunk.
            text = Update(update.index, update.deltas, update.logprobs)
            end = Update(update.index, finish_reason=update.finish_reason)
            return super().events(text) + super().events(end)
        return super().events(update)

    def _choice(self, update: Update) -> Object:
        calls = [self._call(update.index, d) for d in update.deltas if isinstance(d, ToolCall)]
        parts = {"content": update.text(Content), "reasoning_content": update.text(Reasoning)}
        message: Object = {key: x for key, x in (parts | {"tool_calls": calls}).items() if x}
        if not self.body.stream:
            message = {"role": "assistant", "content": None if calls else ""} | message
        has_logprobs = self.body.logprobs and (update.logprobs or not self.body.stream)
        logprobs = chat_logprobs(self.model.tokenizer, update.logprobs) if has_logprobs else None
        ending = {"logprobs": logprobs, "finish_reason": update.finish_reason}
        return {"index": update.index, "delta" if self.body.stream else "message": message} | ending

    def _call(self, choice: int, call: ToolCall) -> Object:
        place = {"index": self._calls[choice]} if self.body.stream else {}
        self._calls[choice] += 1
        function = {"name": call.name, "arguments": call.arguments_json}
        return {"id": call_id(), "type": "function", "function": function, **place}
