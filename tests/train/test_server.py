"""A stand-in server on loopback, for what a real one rarely does. tests/vllm_plugin has vLLM."""

import json
import math
import random
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from mtp.train.corpus import remote
from mtp.train.corpus.dialogue import Dialogues
from mtp.train.corpus.remote import KEY_VARIABLE, RemoteGenerator
from mtp.train.corpus.shards import Text
from tests import tiny

TOKENIZER, END = tiny.byte_tokenizer(), frozenset([2])
PROMPT = Text([5, 6], [False, False], awaits_answer=True)
DONE = {"choices": [{"text": " ok", "finish_reason": "stop"}]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": name} for name in self.server.models]})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers["Authorization"], request))
        self.reply(*(self.server.replies.pop(0) if self.server.replies else (200, DONE)))

    def reply(self, status, body):
        if status is None:  # It hangs up.
            return
        self.send_response(status)
        self.send_header("Location", self.path)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def mock(monkeypatch):
    monkeypatch.setattr(remote, "_BACKOFF_SECONDS", 0)
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.models, mock.replies, mock.seen = ["tiny"], [], []
        mock.url = f"http://127.0.0.1:{mock.server_port}/v1"
        Thread(target=mock.serve_forever, args=[0.01]).start()
        yield mock
        mock.shutdown()


def answer(mock, model=None, deadline=math.inf):
    return RemoteGenerator(mock.url, model, TOKENIZER, END).answer([PROMPT], 8, 0.0, 0, deadline)


def test_a_busy_server_is_asked_again_and_its_text_is_encoded(mock, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, "test-key")
    monkeypatch.setenv("HTTP_PROXY", mock.url)  # A proxy would be sent the whole URL as the path.
    mock.replies = [(503, {}), (None, {}), (429, {})]
    (text,) = answer(mock)
    assert text.tokens == [5, 6, *TOKENIZER.encode(" ok</s>")]
    assert text.written == [False] * 2 + [True] * 4
    path, key, request = mock.seen[3]
    assert (path, key) == ("/v1/completions", "Bearer test-key")
    assert request.items() >= {"model": "tiny", "max_tokens": 8, "temperature": 0}.items()


def test_a_server_follows_the_scripts(mock):
    writer, dialogues = RemoteGenerator(mock.url, None, TOKENIZER, END), Dialogues(TOKENIZER, END)
    for text in writer.follow(dialogues, 3, 120, random.Random(0), math.inf):
        shown = TOKENIZER.decode(text.tokens)
        assert len(text.tokens) == 120
        assert "</s><turn>a ok</s><turn>u" in shown
        assert "</s></s>" not in shown
        written = [token for token, is_own in zip(text.tokens, text.written, strict=True) if is_own]
        assert set(written) == set(TOKENIZER.encode(" ok</s>"))


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([(401, {"error": "no key"})], f"answered 401.*no key.*{KEY_VARIABLE}"),
        ([(307, {})], "answered 307"),
        ([(500, {})] * 4, "answered 500"),
        ([(200, {"choices": []})], "no OpenAI-style answer"),
        ([(200, {"choices": [{"token_ids": [99999]}]})], "serve the model that the head is for"),
    ],
)
def test_names_a_servers_fault(mock, replies, message):
    mock.replies = list(replies)
    with pytest.raises((ConnectionError, ValueError), match=message):
        answer(mock)


def test_needs_a_plain_url_a_model_and_time(mock):
    for url in (mock.url.removeprefix("http://"), mock.url.replace("//", "//user:key@")):
        with pytest.raises(ValueError, match="--server takes"):
            RemoteGenerator(url, None, TOKENIZER, END)
    mock.models = ["base", "adapter"]
    with pytest.raises(ValueError, match="--server-model"):
        answer(mock)
    assert answer(mock, "adapter", deadline=0) == mock.seen == []
    answer(mock, "adapter")
    assert mock.seen[0][2]["model"] == "adapter"
