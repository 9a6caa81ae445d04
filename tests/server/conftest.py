import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

from mtp.cli import serve as command
from mtp.engine.engine import Engine
from tests.server.client import Client, free_port, is_listening, until
from tests.server.models import Plain, save_chat_model


@contextmanager
def _running(model, *words):
    for name in ("openai", "prometheus_client", "uvicorn"):
        pytest.importorskip(name, reason="needs the serve extra")
    parser, port = argparse.ArgumentParser(), free_port()
    command.add_parser(parser.add_subparsers())
    words = "serve", model, "--port", port, "--device", "cpu", "--name", Path(model).name, *words
    server = command.build(parser.parse_args(list(map(str, words))))
    with ThreadPoolExecutor(1) as pool, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr("gc.collect", lambda: 0)  # It would take most of each start.
        running = pool.submit(server.run)
        try:
            until(lambda: running.done() or is_listening(port))
            client = Client(port, Path(model).name)
            patch.undo()
            with client.openai:
                yield client
        finally:
            server.stop()
            running.result()


@pytest.fixture(scope="session")
def serve():
    """`with serve(MODEL, *flags) as client` runs the real server, on a thread of this process."""
    return _running


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("served") / "tiny")


@pytest.fixture(scope="session")
def plain(folder):
    return Plain(folder)


@pytest.fixture(scope="module")
def client(folder):
    with _running(folder, "--tree-size", 4) as client:
        yield client


@pytest.fixture(autouse=True)
def _a_chunk_for_each_step(monkeypatch):
    """A tiny model's whole answer would otherwise come in two."""
    if find_spec("prometheus_client"):
        monkeypatch.setattr("mtp.server.worker.CHUNK_SECONDS", 0)


class Gate:
    """Lets the engine make only so many steps, so that no test depends on its speed."""

    steps = float("inf")

    def open(self):
        self.steps = Gate.steps


@pytest.fixture
def gate(monkeypatch):
    gate, step = Gate(), Engine.step

    def held_step(engine):
        if gate.steps <= 0:
            time.sleep(0.001)
            return []
        served = step(engine)
        gate.steps -= 1
        return served

    monkeypatch.setattr(Engine, "step", held_step)
    return gate
