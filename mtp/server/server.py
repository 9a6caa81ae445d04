"""The server as a whole: the model on the caller's thread, and HTTP on another."""

import asyncio
import gc
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import uvicorn

from mtp.draft.head import AnyHead
from mtp.engine.engine import Engine
from mtp.engine.prefix_cache import PrefixCache
from mtp.generation.api import checked_drafting
from mtp.generation.override import enable
from mtp.server.app import build_app
from mtp.server.errors import ApiError
from mtp.server.model import ServedModel
from mtp.server.service import Limits, Service
from mtp.server.warm_up import warm_up
from mtp.server.worker import Results, Worker

GRACE_SECONDS = 5  # for the answers that are under way when the server is stopped


class Server:
    def __init__(
        self,
        model: ServedModel,
        head: AnyHead | None,
        drafts: dict[str, Any],
        limits: Limits,
        address: tuple[str, int],
        api_key: str | None = None,
    ) -> None:
        """`drafts` are the arguments of `mtp.enable` that say how to draft."""
        drafting = checked_drafting(head, **drafts)

        def new_engine() -> Engine:
            cache = PrefixCache(limits.cache_bytes) if limits.cache_bytes else None
            return Engine(model.base, drafting, cache, max_sequences=model.max_sequences)

        self._worker = Worker(model, new_engine, enable(model.base, head, **drafts))
        self.stats = warm_up(model, self._worker)
        self._service, self._loop = Service(self._worker, limits), asyncio.new_event_loop()
        app = build_app(model, self._service, api_key)
        options: dict[str, Any] = {"lifespan": "off", "ws": "none"}
        options["timeout_graceful_shutdown"] = GRACE_SECONDS + 1  # for a client that doesn't read
        self._http = uvicorn.Server(uvicorn.Config(app, *address, **options))

    def run(self) -> None:
        """Serve until `stop`. Call this on the thread that loaded the model.

        OpenMP keeps a team for each thread that computes, and spins less once there are two.
        """
        gc.collect()
        gc.freeze()  # A full collection would visit all of torch's objects in mid-answer.
        thread = threading.Thread(target=self._speak_http, name="http")
        thread.start()
        try:
            self._worker.run(self._deliver)
        finally:
            self.stop()
            thread.join()
            gc.unfreeze()
        if not self._http.started:
            raise OSError("can't listen, as the log says; give another --host or --port")

    def stop(self) -> None:
        """Take no more requests, and soon end the others. A signal's handler may call this."""
        self._http.should_exit = True
        error = ApiError("the server is shutting down; try again later", status=503)
        self._on_loop(self._loop.call_later, GRACE_SECONDS, self._service.end_all, error)

    def _speak_http(self) -> None:
        try:
            # uvicorn exits if it can't listen.
            with suppress(SystemExit), asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._http.serve())
        finally:
            self._worker.stop()

    def _deliver(self, results: Results) -> None:
        self._on_loop(_hand_out, results)

    def _on_loop(self, function: Callable[..., object], *args: Any) -> None:
        with suppress(RuntimeError):  # The loop has closed, so nobody waits.
            self._loop.call_soon_threadsafe(function, *args)


def _hand_out(results: Results) -> None:
    for task, result in results:
        task.results.put_nowait(result)


def check_address(host: str, port: int) -> None:
    """uvicorn would find out only after the model has loaded."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        raise OSError(
            f"can't listen on {host}, port {port} ({error}); give another --host or --port"
        ) from error
