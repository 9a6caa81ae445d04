"""What the kinds of reply share: the jobs that they wait for, and the form of their events."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

from mtp.grammar.grammar import Grammar
from mtp.server.choice import Choice, Update
from mtp.server.dialects import Reader
from mtp.server.errors import ApiError, unsupported
from mtp.server.fields import Body, ChatBody, Object
from mtp.server.job import Job
from mtp.server.model import ServedModel
from mtp.server.prompts import Prompt, chat_prompt
from mtp.server.sampling import resolve

to_json = json.JSONEncoder(separators=(",", ":")).encode


def event(data: Object) -> str:
    return f"data: {to_json(data)}\n\n"


def call_id() -> str:
    """Mistral's chat templates take back only ids of nine letters and digits."""
    return secrets.token_hex(5)[:9]


class Reply(ABC):
    """Is either `whole`, or a stream of an `opening`, `events` and a `closing`."""

    def __init__(self, model: ServedModel, body: Body, request_id: str) -> None:
        if body.model not in (None, model.name):
            raise wrong_model(model, str(body.model))
        if body.n > model.max_sequences:
            message = f"`n` can be at most {model.max_sequences}, the server's --max-num-seqs"
            raise ApiError(message, "n")
        self.model, self.body, self.id = model, body, request_id
        self.created = int(time.time())
        self.jobs: list[Job] = []

    def add_job(
        self,
        prompt: Prompt,
        grammar: Grammar | None = None,
        new_reader: Callable[[], Reader | None] = lambda: None,
    ) -> None:
        settings = resolve(self.model, self.body, len(prompt.ids), grammar)
        indices = range(start := len(self.jobs) * self.body.n, start + self.body.n)
        choices = [Choice(i, self.model.tokenizer, settings, new_reader()) for i in indices]
        self.jobs.append(Job(prompt, settings, choices))

    def add_chat_job(self, body: ChatBody) -> None:
        dialect = self.model.dialect
        if body.tools and body.tool_choice != "none" and not dialect.takes_tools:
            raise unsupported("tools", "the chat template has no known tool calls; leave them out")
        prompt = chat_prompt(self.model, body)
        asked = prompt.text, body.tools, body.tool_choice
        try:
            grammar = dialect.grammar(*asked, body.response_format, body.parallel_tool_calls)
        except ValueError as error:
            raise ApiError(str(error), str(error).partition(":")[0]) from error
        self.add_job(prompt, grammar, partial(dialect.reader, *asked))

    def counts(self) -> tuple[int, int, int]:
        """Count the prompts' tokens, the cached ones among them, and the answers'."""
        return (
            sum(len(job.prompt.ids) for job in self.jobs),
            sum(job.cached_tokens for job in self.jobs),
            sum(job.new_tokens for job in self.jobs),
        )

    @abstractmethod
    def whole(self, answers: list[Update]) -> Object: ...

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def events(self, update: Update) -> str: ...

    @abstractmethod
    def closing(self) -> str: ...

    def failure(self, error: ApiError) -> str:
        return event(error.body())


def wrong_model(model: ServedModel, name: str, status: int = 400) -> ApiError:
    message = f"this server has only the model {model.name!r}, and not {name!r}; ask for that"
    return ApiError(message, "model", status, "model_not_found")
