"""A server in a process of its own on the loopback interface, and OpenAI's client for it."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from typing import NamedTuple

import psutil
from openai import APIError, OpenAI

from bench.llama_cpp_server import LOOPBACK


class Answer(NamedTuple):
    text: str
    tokens: int
    seconds: float
    wait: float = 0.0  # for the first token


class Served:
    def __init__(self, client, process, log):
        self.client, self.process, self._log = client, psutil.Process(process.pid), log
        self.name = client.models.list().data[0].id

    def ask(self, messages, limit, stream=True, **fields):
        """Greedy, unless the fields say otherwise."""
        request = {"model": self.name, "messages": messages, "max_tokens": limit}
        request["extra_body"] = {"temperature": 0} | fields
        start, wait, pieces = time.perf_counter(), None, []
        if not stream:
            reply = self.client.chat.completions.create(**request)
            text, usage = reply.choices[0].message.content, reply.usage
            return Answer(text, usage.completion_tokens, time.perf_counter() - start)
        usage = {"stream_options": {"include_usage": True}}
        for chunk in self.client.chat.completions.create(**request, stream=True, **usage):
            if chunk.choices and (piece := chunk.choices[0].delta.content):
                wait = wait or time.perf_counter() - start
                pieces.append(piece)
        seconds = time.perf_counter() - start
        return Answer("".join(pieces), chunk.usage.completion_tokens, seconds, wait or seconds)

    def log(self):
        """Seeking would move the place where the server writes."""
        return os.pread(self._log.fileno(), 1 << 16, 0).decode(errors="replace").strip()

    def forget(self):
        """Empty `mtp serve`'s prefix cache, which would know a prompt that comes again."""
        self.client.post(f"{self.client.base_url.copy_with(path='/reset')}", cast_to=object)


@contextmanager
def serving(*command):
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
    command = [*map(str, command), "--host", LOOPBACK, "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as process,
        OpenAI(base_url=f"http://{LOOPBACK}:{port}/v1", api_key="unused", max_retries=0) as client,
    ):
        try:
            while not _is_ready(client):
                if process.poll() is not None:
                    log.seek(0)
                    sys.exit(f"{command[0]} ended early:\n{log.read()[-2000:]}")
                time.sleep(0.2)
            yield Served(client, process, log)
        finally:
            process.terminate()


def _is_ready(client):
    try:
        client.get(f"{client.base_url.copy_with(path='/health')}", cast_to=object)
    except APIError:
        return False
    return True
