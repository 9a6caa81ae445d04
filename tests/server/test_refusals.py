"""A bad request gets one clear error."""

import json

import pytest

from tests.server.client import HI, Client

CHAT, TEXT, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
GOOD = {CHAT: {"messages": HI}, TEXT: {"prompt": "Once"}, RESPONSES: {"input": "Hi"}}
TOOL = {"type": "function", "function": {"name": "f"}}


def saying(content, **fields):
    return {"messages": [{"role": "user", "content": content} | fields]}


def schema(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


BAD = {
    CHAT: [
        *({"messages": value} for value in (None, "Hi", ["Hi"], [{"content": "Hi"}], HI * 10_001)),
        *map(saying, (7, ["Hi"], [{"text": "Hi"}], [{"type": "text", "text": 7}], "word " * 10**5)),
        saying([{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]),
        saying("", tool_calls=[{"function": {"name": "f", "arguments": "{"}}]),
        *({"temperature": -1}, {"top_p": 2}, {"top_k": "many"}, {"seed": 2**64}, {"n": 17}),
        *({"max_tokens": 0}, {"max_tokens": 1.5}, {"stop": 7}, {"stop": ["a"] * 65}),
        *({"frequency_penalty": 3}, {"repetition_penalty": 0}, {"top_logprobs": 2}),
        *({"logit_bias": value} for value in ({"260": 1}, {"-1": 1}, {"a": 1}, {"5": 101})),
        *({"tools": [TOOL]}, {"tools": [{"type": "custom"}]}, {"tools": [{"function": 7}]}),
        *({"tool_choice": "required"}, {"tool_choice": "any"}, {"functions": [{"name": "f"}]}),
        *({"response_format": {"type": "xml"}}, schema({"type": "string", "pattern": "("})),
        *({"modalities": ["audio"]}, {"reasoning_effort": "high"}, {"mirostat": 2}),
        *({"chat_template_kwargs": value} for value in ({"tools": [TOOL]}, {"truncation": True})),
        {"logprobs": True, "generation_config": {"num_beams": 2}},
        *({"generation_config": {name: "x"}} for name in ("trust_remote_code", "custom_generate")),
        *({"generation_config": {name: "x"}} for name in ("top_k", "no_repeat_ngram_size")),
        *({"generation_config": "[]"}, {"generation_config": {"num_beams": 17}}),
    ],
    TEXT: [
        *({"prompt": value} for value in (None, "", [], [[]], 7, [260], [-1], "x" * 2048)),
        *({"best_of": 2}, {"echo": True, "logprobs": 1}),
    ],
    RESPONSES: [
        *({"input": value} for value in (None, 7, [*HI, {"type": "item_reference"}])),
        *({"previous_response_id": "resp_1"}, {"background": True}, {"top_logprobs": 2}),
    ],
}


@pytest.mark.parametrize(
    ("path", "wrong"),
    [(path, wrong) for path, cases in BAD.items() for wrong in cases],
    ids=lambda value: json.dumps(value)[:60],
)
def test_the_error_names_the_field(client, path, wrong):
    reply, field = client.http(path, GOOD[path] | wrong), next(iter(wrong))
    error = reply.json["error"]
    assert (reply.status, error["type"], error["param"]) == (400, "invalid_request_error", field)
    assert field in error["message"] == reply.json["detail"]


@pytest.mark.parametrize(
    "body",
    ["", "{", "[]", "[" * 10**5, b'{"prompt": "\xff"}', '{"prompt": "\\ud800"}', '{"top_p": NaN}'],
    ids=lambda body: repr(body[:20]),
)
def test_a_body_that_is_no_json_object(client, body):
    reply = client.http(TEXT, body)
    assert (reply.status, "JSON" in reply.json["error"]["message"]) == (400, True)


def test_a_form_that_any_web_page_could_post(client):
    reply = client.http(TEXT, GOOD[TEXT], content_type="text/plain")
    assert (reply.status, "Content-Type" in reply.json["detail"]) == (400, True)


def test_a_large_body_is_refused_unparsed(client):
    for body in (b"x" * (2**22 + 1), iter([b"x" * 2**20] * 10)):  # The second has no length.
        reply = client.http(CHAT, body)
        assert (reply.status, "--max-body-size" in reply.json["detail"]) == (413, True)
    assert client.http(CHAT, b"x" * 2**22).status == 400


def test_a_long_prompt_is_refused_without_tokenising_it_all(client, plain, monkeypatch):
    kind, lengths = type(plain.tokenizer), []
    encode = kind.encode

    def noting(self, text, *args, **kwargs):
        lengths.append(len(text))
        return encode(self, text, *args, **kwargs)

    monkeypatch.setattr(kind, "encode", noting)
    for path, body in ((CHAT, saying("word " * 10**5)), (TEXT, {"prompt": "word " * 10**5})):
        assert client.http(path, body).json["error"]["code"] == "context_length_exceeded"
    assert max(lengths) < 10 * 2048


def test_an_unknown_route(client):
    reply = client.http("/v1/embeddings", {})
    assert (reply.status, "/v1/embeddings" in reply.json["error"]["message"]) == (404, True)


def test_every_route_but_health_needs_the_key(serve, folder):
    with serve(folder, "--api-key", "sésame") as client:
        for path in ("/v1/models", "/metrics", "/docs", "/nowhere"):
            assert client.http(path).json["error"]["code"] == "invalid_api_key"
        for path in (*GOOD, "/reset", "/load_model"):
            for given in ("", "Bearer ", "Bearer ses", "Basic sésame".encode()):
                assert client.http(path, GOOD[CHAT], authorization=given).status == 401
        assert client.http("/health").status == 200
        assert client.http("/v1/models", authorization="bearer sésame".encode()).status == 200


def test_the_key_may_come_from_the_environment(serve, folder, plain, monkeypatch):
    monkeypatch.setenv("MTP_API_KEY", "secret")
    with serve(folder, "--prefix-cache-size", 0) as stranger:
        assert stranger.http("/v1/models").status == 401
        client = Client(stranger.port, "tiny", "secret")
        assert client.say() == plain.say()
        assert client.chat(max_tokens=1).usage.prompt_tokens_details.cached_tokens == 0
