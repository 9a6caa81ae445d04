"""A request's life on the event loop: admitted, read, given to the worker, and answered."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mtp.server.choice import Update, merged
from mtp.server.errors import ApiError, as_api_error
from mtp.server.fields import Object
from mtp.server.guard import json_response, parsed, read_body
from mtp.server.job import Call, Job, Task
from mtp.server.metrics import Metrics
from mtp.server.reply import Reply
from mtp.server.worker import Worker

_CLIENT_LEFT = 499  # nginx's status, for the metrics
_STREAM_HEADERS = (b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")

Prepare = Callable[[Object, str], Reply | Call]  # from the body and the request's id
_Take = Callable[[list[Any]], Awaitable[None]]


@dataclass(frozen=True)
class Limits:
    requests: int  # running or waiting
    body_bytes: int
    cache_bytes: int


class Service:
    """What the requests share."""

    def __init__(self, worker: Worker, limits: Limits) -> None:
        self.worker, self.limits, self.metrics = worker, limits, Metrics(worker)
        self.admitted: set[Exchange] = set()

    def end_all(self, error: ApiError) -> None:
        for exchange in self.admitted:
            exchange.results.put_nowait(error)


class Exchange(Response):
    """Does its work as it is sent, so that one `finally` sees every way in which it can end."""

    def __init__(self, service: Service, prepare: Prepare) -> None:
        super().__init__()
        self._service, self._prepare = service, prepare
        self.results: asyncio.Queue[Any] = asyncio.Queue()
        self._streamed: Reply | None = None  # once its status is sent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, request = self._service, Request(scope, receive)
        self._send, departure, status = send, None, _CLIENT_LEFT
        try:
            body = await read_body(request, service.limits.body_bytes)
            self._admit()
            departure = asyncio.ensure_future(receive())
            departure.add_done_callback(lambda _: self.results.put_nowait(ClientDisconnect()))
            reply = await asyncio.to_thread(self._read, body, request.state.request_id)
            if not self.results.empty():
                raise self.results.get_nowait()
            if isinstance(reply, Reply) and reply.body.stream:
                await self._stream(reply)
            else:
                await json_response(await self._whole(reply))(scope, receive, send)
            status = 200
        except ClientDisconnect:
            pass
        except Exception as error:
            failure = as_api_error(error)
            status = failure.status
            if self._streamed is None:
                await json_response(failure.body(), status)(scope, receive, send)
            else:
                await self._write(self._streamed.failure(failure), is_last=True)
        finally:
            service.admitted.discard(self)
            service.metrics.requests.labels(status).inc()
            if departure is not None:
                departure.cancel()

    def _admit(self) -> None:
        if len(self._service.admitted) >= self._service.limits.requests:
            message = "the server's queue is full; try again shortly, or raise its --max-queue"
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self._service.admitted.add(self)

    def _read(self, body: bytes, request_id: str) -> Reply | Call:
        reply = self._prepare(parsed(body), request_id)
        for job in reply.jobs if isinstance(reply, Reply) else ():
            self._service.worker.check(job)
        return reply

    async def _whole(self, reply: Reply | Call) -> Object:
        results: list[Any] = []

        async def keep(new: list[Any]) -> None:
            results.extend(new)

        await self._run([reply] if isinstance(reply, Call) else reply.jobs, keep)
        return dict(results[0]) if isinstance(reply, Call) else reply.whole(merged(results))

    async def _stream(self, reply: Reply) -> None:
        async def write(new: list[Update]) -> None:
            await self._write("".join(map(reply.events, merged(new))))

        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._streamed = reply
        await self._write(reply.opening())
        await self._run(reply.jobs, write)
        await self._write(reply.closing(), is_last=True)

    async def _write(self, text: str, is_last: bool = False) -> None:
        message = {"type": "http.response.body", "body": text.encode(), "more_body": not is_last}
        await self._send(message)

    async def _run(self, tasks: Sequence[Task], take: _Take) -> None:
        worker, left = self._service.worker, len(tasks)
        try:
            for task in tasks:
                task.results = self.results
                worker.submit(task)
            while left:
                new = [await self.results.get()]
                new += [self.results.get_nowait() for _ in range(self.results.qsize())]
                if error := next((each for each in new if isinstance(each, Exception)), None):
                    raise error
                left -= sum(each is None for each in new)
                await take([each for each in new if each is not None])
        finally:
            for task in tasks:
                if left:
                    worker.cancel(task)
                elif isinstance(task, Job):
                    self._service.metrics.record(task)
