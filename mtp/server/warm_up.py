"""Compiling, checking and measuring what a first request would otherwise wait for."""

from contextlib import suppress

from mtp.engine.stats import Stats
from mtp.server.completions import ChatCompletion, Completion
from mtp.server.errors import ApiError
from mtp.server.fields import ChatBody, CompletionBody
from mtp.server.job import Job
from mtp.server.model import ServedModel
from mtp.server.worker import Results, Worker

_TEXT = "One, two, three, four. " * 6
_JSON = {"response_format": {"type": "json_object"}}


def warm_up(model: ServedModel, worker: Worker) -> Stats | None:
    """Return the statistics of a first answer, which tell the target that it ran on."""
    tokens = model.tokenizer.encode(_TEXT)[: model.context // 2]
    alone = CompletionBody(prompt=[tokens], max_tokens=16, temperature=0)
    first = Completion(model, alone, "").jobs
    _answer(worker, first)
    together = CompletionBody(prompt=[tokens, tokens[1:]], max_tokens=4, temperature=1)
    _answer(worker, Completion(model, together, "").jobs)
    # This compiles the template, and indexes the vocabulary. A request is told if either fails.
    with suppress(ApiError):
        chat = {"messages": [{"role": "user", "content": "Hi"}]}
        ChatCompletion(model, ChatBody.model_validate(chat | _JSON), "")
    worker.clear_cache()
    return next(iter(first[0].stats), None)


def _answer(worker: Worker, jobs: list[Job]) -> None:
    results: Results = []
    for job in jobs:
        worker.submit(job)
    worker.drain(results.extend)
    for _, result in results:
        if isinstance(result, Exception):
            raise ValueError(f"the model can't answer a first request: {result}") from result
