"""Clients beside each other: what one does costs the others nothing."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from mtp.engine.engine import Engine
from tests.server.client import HI, streamed_text, until

CHAT = "/v1/chat/completions"
LONG = {"messages": HI, "max_tokens": 2000}
BEAMS = {"generation_config": {"num_beams": 2}}
NO_REPEATS = {"generation_config": {"no_repeat_ngram_size": 3}}


@pytest.fixture(scope="module")
def client(serve, folder):
    with serve(folder, "--max-num-seqs", 3, "--max-queue", 2) as client:
        yield client


def load(client):
    return client.metric("mtp_running_sequences"), client.metric("mtp_waiting_requests")


def test_each_client_gets_the_text_that_it_gets_alone(client, plain, gate):
    asked = [([{"role": "user", "content": "Why? " * n}], n) for n in range(1, 6)]
    expected = [plain.say(turns, 30, seed, do_sample=True) for turns, seed in asked]
    gate.steps = 0
    streams = [client.chat(t, max_tokens=30, seed=s, temperature=1, stream=True) for t, s in asked]
    until(lambda: load(client) == (0, 5))
    refused = client.http(CHAT, LONG)
    assert (refused.status, refused.headers["retry-after"]) == (429, "1")
    gate.steps = 2
    until(lambda: load(client) == (3, 2))
    gate.open()
    assert list(map(streamed_text, streams)) == expected


def test_a_short_request_ends_before_a_long_one(client, plain, gate):
    gate.steps = 3
    with client.chat(**LONG, stream=True):
        until(lambda: gate.steps == 0)
        short = client.chat(max_tokens=4, stream=True)
        until(lambda: load(client) == (1, 1))
        gate.steps = 6
        assert streamed_text(short) == plain.say(count=4)
        until(lambda: load(client) == (1, 0))
    until(lambda: load(client) == (0, 0))


def test_only_the_first_and_last_tokens_hurry(client, plain, gate, monkeypatch):
    monkeypatch.setattr("mtp.server.worker.CHUNK_SECONDS", 1000)
    text, gate.steps = plain.say(count=40), 1
    pieces = (chunk.choices[0].delta.content for chunk in client.chat(max_tokens=40, stream=True))
    assert (next(pieces), next(pieces)) == (None, text[0])
    gate.open()
    assert list(pieces) == [text[1:], None]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("steps", "words"), [(0, 1), (1, 350), (3, 1)], ids=["queued", "in its prompt", "answering"]
)
def test_a_departed_client_leaves_the_engine(client, plain, gate, stream, steps, words):
    client.http("/reset", method="POST")
    gate.steps, turns = steps, [{"role": "user", "content": "word " * words}]
    connection = client.send(CHAT, LONG | {"messages": turns, "stream": stream})
    until(lambda: gate.steps == 0 and sum(load(client)) == 1)
    connection.close()
    until(lambda: load(client) == (0, 0))
    gate.open()
    assert client.say(turns) == plain.say(turns)


@pytest.mark.parametrize("options", [BEAMS, NO_REPEATS], ids=["beams", "a processor"])
def test_generate_takes_turns_with_the_engine_and_ends_with_its_client(
    client, plain, options, monkeypatch
):
    from mtp.server import fallback

    generate, lengths = fallback.generate, []
    monkeypatch.setattr(
        fallback, "generate", lambda *a: lengths.append(len(t := generate(*a))) or t
    )
    with client.chat(**LONG, stream=True, extra_body=options):
        assert client.say(max_tokens=4) == plain.say(count=4)
        assert not lengths
    until(lambda: lengths)
    assert lengths[0] < 2000


def test_both_ways_keep_their_seeds_beside_each_other(client, plain):
    fields = {"max_tokens": 60, "temperature": 1, "seed": 4}
    with ThreadPoolExecutor(4) as pool:
        texts = list(
            pool.map(lambda way: client.say(**fields, extra_body=way), [NO_REPEATS, {}] * 2)
        )
    sampled = {"count": 60, "seed": 4, "do_sample": True}
    assert texts == [plain.say(**sampled, no_repeat_ngram_size=3), plain.say(**sampled)] * 2


def test_a_failure_in_one_request_is_its_own(client, plain, gate, monkeypatch):
    monkeypatch.setattr("mtp.server.penalties.Penalties.__call__", lambda *_: {}["/a/local/path"])
    gate.steps, doomed = 0, LONG | {"presence_penalty": 1}
    good = client.chat(max_tokens=12, stream=True)
    bad = client.send(CHAT, doomed)
    until(lambda: load(client) == (0, 2))
    gate.open()
    assert streamed_text(good) == plain.say()
    reply = bad.getresponse()
    message = json.load(reply)["detail"]
    bad.close()
    assert (reply.status, "KeyError" in message, "local" in message) == (500, True, False)
    assert client.http(CHAT, doomed | {"stream": True}).events[-1]["error"]["message"] == message
    failed = client.http("/v1/responses", {"input": "Hi", "presence_penalty": 1, "stream": True})
    assert [event["type"] for event in failed.events[-2:]] == ["error", "response.failed"]


def test_a_broken_engine_is_replaced(client, plain, monkeypatch):
    step, broken = Engine.step, []

    def step_unless_first(engine):
        broken.append(engine)
        if engine is broken[0]:
            raise RuntimeError("broken")
        return step(engine)

    monkeypatch.setattr(Engine, "step", step_unless_first)
    assert client.http(CHAT, LONG).status == 500
    assert client.say() == plain.say()
