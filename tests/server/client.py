"""A running server, as a program sees it: through OpenAI's client, or over plain HTTP."""

import json
import socket
import time
from http.client import HTTPConnection
from typing import Any, NamedTuple

import pytest

HI = [{"role": "user", "content": "Hi"}]


class Reply(NamedTuple):
    status: int
    headers: Any
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def events(self):
        data = [line[6:] for line in self.text.split("\n") if line.startswith("data: ")]
        return [json.loads(each) for each in data if each != "[DONE]"]


class Client:
    def __init__(self, port, name, key="unused"):
        openai = pytest.importorskip("openai", reason="needs the serve extra")
        self.port, self.name = port, name
        address = f"http://127.0.0.1:{port}/v1"
        self.openai = openai.OpenAI(base_url=address, api_key=key, max_retries=0, timeout=100)

    def chat(self, messages=HI, **fields):
        return self.openai.chat.completions.create(model=self.name, messages=messages, **fields)

    def say(self, messages=HI, max_tokens=12, **fields):
        return self.chat(messages, max_tokens=max_tokens, **fields).choices[0].message.content

    def complete(self, prompt="Once", max_tokens=12, **fields):
        create = self.openai.completions.create
        return create(model=self.name, prompt=prompt, max_tokens=max_tokens, **fields)

    def respond(self, given="Hi", max_output_tokens=12, **fields):
        create = self.openai.responses.create
        return create(model=self.name, input=given, max_output_tokens=max_output_tokens, **fields)

    def send(self, path, body=None, method=None, **headers):
        """Return the connection, with the reply unread."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=100)
        data = json.dumps(body) if isinstance(body, dict | list) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, data, {"content-type": "application/json"} | headers)
        return connection

    def http(self, *args, **kwargs):
        connection = self.send(*args, **kwargs)
        with connection.getresponse() as response:
            reply = Reply(response.status, response.headers, response.read().decode())
        connection.close()
        return reply

    def metric(self, name):
        lines = self.http("/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def until(condition):
    """The deadline only keeps a broken server from hanging the suite."""
    deadline = time.monotonic() + 100
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def streamed_text(chunks, index=0):
    choices = [choice for chunk in chunks for choice in chunk.choices if choice.index == index]
    return "".join(c.delta.content or "" if hasattr(c, "delta") else c.text for c in choices)
