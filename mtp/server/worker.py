"""The loop that runs the model. Other threads talk to it through its inbox."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from mtp.engine.engine import Engine
from mtp.engine.request import Request
from mtp.engine.sampler import Sampler
from mtp.generation.override import Handle
from mtp.server import fallback
from mtp.server.choice import Update
from mtp.server.errors import as_api_error, server_error, unsupported
from mtp.server.job import Call, Job, Task
from mtp.server.model import ServedModel

Results = list[tuple[Task, Any]]
Deliver = Callable[[Results], None]

# The least time between chunks in mid-answer. The server and a client each spend 0.5 ms on one,
# and on a CPU all of the kernels' threads wait for the core that they take.
CHUNK_SECONDS = 0.04


class Worker:
    def __init__(
        self,
        model: ServedModel,
        new_engine: Callable[[], Engine],
        generate: Handle,
    ) -> None:
        self._model, self._new_engine, self._generate = model, new_engine, generate
        self.engine = new_engine()
        self._obstacle = self.engine.obstacle()
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._running: dict[Job, Request] = {}
        # What the engine can't serve runs one at a time, and lets the engine step between passes.
        self._others: deque[Task] = deque()
        self._results: Results = []
        self._due = 0.0  # the time from which those may be delivered
        self._is_stopped = False

    def check(self, job: Job) -> None:
        if job.settings.params.logprobs is not None and (reason := self._why_not_engine(job)):
            raise unsupported("logprobs", f"it has none with {reason}, so leave it out")

    def submit(self, task: Task) -> None:
        self._inbox.put(partial(self._add, task))

    def cancel(self, task: Task) -> None:
        task.is_cancelled = True
        self._inbox.put(partial(self._drop, task))

    def stop(self) -> None:
        self._is_stopped = True
        self._inbox.put(lambda: None)

    def clear_cache(self) -> None:
        self._inbox.put(self._clear_cache)

    @property
    def waiting(self) -> int:
        return self.engine.waiting + len(self._others)

    def run(self, deliver: Deliver) -> None:
        while not self._is_stopped:
            with suppress(Empty):  # On Windows, no signal interrupts an endless wait.
                self._inbox.get(timeout=1)()
            self.drain(deliver)

    def drain(self, deliver: Deliver) -> None:
        """Work until there is nothing to do."""
        self._deliver = deliver
        self._step()
        while (self.engine.has_work or self._others) and not self._is_stopped:
            if self._others:
                self._serve_alone(self._others.popleft())
            self._step()

    def _clear_cache(self) -> None:
        if self.engine.prefix_cache is not None:
            self.engine.prefix_cache.clear()

    def _add(self, task: Task) -> None:
        if not isinstance(task, Job) or self._why_not_engine(task):
            self._others.append(task)
            return
        try:
            params = map(task.settings.for_choice, range(len(task.choices)))
            request = Request.of_tokens(task.prompt.ids, [Sampler(each) for each in params])
            self.engine.add(request)
        except Exception as error:
            self._end(task, error)
        else:
            self._running[task], task.stats = request, [request.stats]

    def _why_not_engine(self, job: Job) -> str | None:
        if job.prompt.media:
            return "images, audio or video"
        if options := job.settings.beyond_engine:
            return f"the option `{options[0]}`"
        if len(job.prompt.ids) + job.settings.params.max_tokens > self.engine.max_length:
            return f"over {self.engine.max_length} tokens"
        return self._obstacle and "this model"

    def _drop(self, task: Task) -> None:
        if isinstance(task, Job) and task in self._running:
            self.engine.abort(self._running.pop(task))
        elif task in self._others:
            self._others.remove(task)

    def _step(self) -> None:
        try:
            while not self._inbox.empty():
                self._inbox.get()()
            served = set(self.engine.step() if self.engine.has_work else ())
        except Exception as error:
            failure = server_error(error)
            for job in self._running:
                self._end(job, failure)
            served, self._running, self.engine = set(), {}, self._new_engine()
        for job, request in list(self._running.items()):
            if request in served:
                self._follow(job, request)
        if self._results and (now := time.perf_counter()) >= self._due:
            results, self._results, self._due = self._results, [], now + CHUNK_SECONDS
            self._deliver(results)

    def _follow(self, job: Job, request: Request) -> None:
        try:
            if request.error is not None:
                raise request.error
            updates = []
            for choice, sampler in zip(job.choices, request.samplers, strict=True):
                has_ended = sampler.finish_reason is not None
                updates.append(choice.advance(sampler.tokens, sampler.logprobs, has_ended))
                if choice.is_finished and not has_ended:
                    sampler.stop()
            self._send(job, updates)
            if not request.is_open:
                self._drop(job)
                self._end(job)
        except Exception as error:
            self._drop(job)
            self._end(job, error)

    def _serve_alone(self, task: Task) -> None:
        try:
            if isinstance(task, Call):
                self._results.append((task, task.function()))
            elif isinstance(task, Job):
                for index, choice in enumerate(task.choices):
                    if task.is_cancelled:
                        return
                    on_tokens = partial(self._between_passes, task, index)
                    tokens = fallback.generate(self._model, task, index, on_tokens)
                    self._send(task, [choice.advance(tokens, is_last=True)])
                    task.stats += filter(None, [self._generate.stats])  # Beams have none.
        except Exception as error:
            self._end(task, error)
        else:
            self._end(task)

    def _between_passes(self, job: Job, index: int, tokens: list[int]) -> bool:
        self._send(job, [job.choices[index].advance(tokens)])
        self._step()
        return job.choices[index].is_finished or job.is_cancelled or self._is_stopped

    def _send(self, job: Job, updates: Sequence[Update | None]) -> None:
        if job.first_token is None and any(updates):
            job.first_token, self._due = time.perf_counter(), 0.0
        self._results += [(job, update) for update in updates if update]

    def _end(self, task: Task, error: Exception | None = None) -> None:
        self._results.append((task, error and as_api_error(error)))
        self._due = 0.0
