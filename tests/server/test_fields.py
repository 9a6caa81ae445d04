"""The fields of chat and completions, against plain decoding."""

from types import SimpleNamespace

import pytest
import torch

from tests.server.client import HI, streamed_text

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
# An option that only `generate` takes, and that changes nothing.
THROUGH_GENERATE = {"generation_config": {"remove_invalid_values": True}}
either_way = pytest.mark.parametrize("way", [{}, THROUGH_GENERATE], ids=["engine", "generate"])


@either_way
@pytest.mark.parametrize(
    "options",
    [{"temperature": 1.5}, {"top_p": 0.6}, {"top_k": 3}, {"min_p": 0.3}, {"top_k": 0}],
    ids="".join,
)
def test_sampling_is_plain_decodings_with_the_same_seed(client, plain, options, way):
    texts = [client.say(seed=seed, extra_body=options | way) for seed in (1, 2)]
    assert texts == [plain.say(seed=seed, do_sample=True, **options) for seed in (1, 2)]
    assert len({*texts, plain.say()}) == 3


@either_way
def test_without_a_seed_answers_differ(client, way):
    assert client.say(temperature=2, extra_body=way) != client.say(temperature=2, extra_body=way)


@either_way
def test_each_choice_has_the_next_seed(client, plain, way):
    fields = {"n": 3, "seed": 7, "temperature": 1, "max_tokens": 12, "extra_body": way}
    expected = [plain.say(seed=seed, do_sample=True) for seed in (7, 8, 9)]
    reply, chunks = client.chat(**fields), list(client.chat(stream=True, **fields))
    assert [choice.message.content for choice in reply.choices] == expected
    assert [streamed_text(chunks, index) for index in range(3)] == expected
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(plain.ids()), 36)


@either_way
def test_a_stop_string_is_cut_and_nothing_after_it_counts(client, plain, way):
    text = plain.say(count=40)
    start = max(range(30), key=lambda start: text.index(text[start : start + 3]))
    stop, never = text[start : start + 3], text[:2] + "\n"
    for stops in (stop, [never, stop, ""]):
        fields = {"stop": stops, "max_tokens": 40, "extra_body": way}
        reply, chunks = client.chat(**fields), list(client.chat(stream=True, **fields))
        assert reply.choices[0].message.content == streamed_text(chunks) == text[:start] != ""
        assert reply.choices[0].finish_reason == chunks[-1].choices[0].finish_reason == "stop"
        assert reply.usage.completion_tokens == start + 3
    assert client.say(stop=text[:12] + "\n", extra_body=way) == text[:12]


def test_an_end_token_or_a_special_stop_string_ends_the_answer(client):
    for fields in ({"logit_bias": {"2": 100}}, {"logit_bias": {"3": 100}, "stop": "<turn>"}):
        (choice,) = (reply := client.complete(**fields)).choices
        assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == ("", "stop", 1)
    assert client.say(logit_bias={"3": 100}) == ""


@either_way
@pytest.mark.parametrize(
    "fields",
    [{"frequency_penalty": -1}, {"frequency_penalty": 0.4}, {"presence_penalty": -1}],
    ids=str,
)
def test_penalties_follow_openais_formula(client, plain, fields, way):
    start = len(plain.ids())

    def formula(ids, scores):
        counts = torch.bincount(ids[0, start:], minlength=scores.shape[1])
        frequency, presence = (fields.get(f"{k}_penalty", 0) for k in ("frequency", "presence"))
        return scores - counts * frequency - (counts > 0) * presence

    text = client.say(max_tokens=40, extra_body=way, **fields)
    assert text == plain.say(count=40, logits_processor=[formula]) != plain.say(count=40)


@either_way
def test_logit_bias_and_repetition_penalty(client, plain, way):
    first = plain.ids(plain.say())[0]
    text = client.say(logit_bias={str(first): -100, "70": 1}, extra_body=way)
    assert text == plain.say(sequence_bias=[[[first], -100.0], [[70], 1.0]]) != plain.say()
    text = client.say(max_tokens=40, extra_body={"repetition_penalty": 2} | way)
    assert text == plain.say(count=40, repetition_penalty=2.0) != plain.say(count=40)


def test_logprobs_are_those_of_the_models_own_logits(client, plain):
    fields = {"max_tokens": 8, "logprobs": True, "top_logprobs": 2, "temperature": 2, "seed": 1}
    (choice,) = client.chat(**fields).choices
    answer = plain.ids(choice.message.content)
    logits = plain.model(torch.tensor([plain.ids() + answer])).logits[0, -9:-1].detach()
    for entry, token, row in zip(
        choice.logprobs.content, answer, logits.log_softmax(-1), strict=True
    ):
        assert entry.token == bytes(entry.bytes).decode() == plain.tokenizer.decode(token)
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
        best = [other.logprob for other in entry.top_logprobs]
        assert best == pytest.approx(row.topk(2).values.tolist(), abs=1e-4)
    chunks = [chunk.choices[0].logprobs for chunk in client.chat(stream=True, **fields)]
    assert [entry for c in chunks if c for entry in c.content] == choice.logprobs.content


def test_a_completions_logprobs(client, plain):
    (choice,) = client.complete(max_tokens=5, logprobs=2).choices
    scored = choice.logprobs
    assert ("".join(scored.tokens), scored.text_offset) == (plain.say("Once", 5), [4, 5, 6, 7, 8])
    assert [(len(top), max(top.values())) for top in scored.top_logprobs] == [
        (2, value) for value in scored.token_logprobs
    ]
    chunks = client.complete(max_tokens=5, logprobs=0, stream=True)
    assert [n for c in chunks for n in c.choices[0].logprobs.text_offset] == scored.text_offset


def test_logprobs_give_the_bytes_of_a_part_of_a_character(client, plain):
    lead = plain.ids("é")[0]
    (choice,) = client.chat(max_tokens=1, logprobs=True, logit_bias={str(lead): 100}).choices
    assert (choice.logprobs.content[0].bytes, choice.message.content) == ([0xC3], "\ufffd")


def test_prompts_may_be_a_list_or_tokens_and_be_echoed(client, plain):
    once, twice = plain.say("Once"), plain.say("Twice")
    reply = client.complete(["Once", "Twice"], n=2)
    assert [(c.index, c.text) for c in reply.choices] == list(enumerate([once, once, twice, twice]))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (9, 48)
    assert client.complete(plain.ids("Once")).choices[0].text == once
    chunks = list(client.complete([plain.ids("Once"), plain.ids("Twice")], echo=True, stream=True))
    assert [streamed_text(chunks, index) for index in (0, 1)] == ["Once" + once, "Twice" + twice]


def test_a_completion_can_come_with_its_token_ids(client, plain):
    asked = {"extra_body": {"return_token_ids": True}}
    reply = client.complete("Once", **asked)
    ids = reply.choices[0].token_ids
    assert len(ids) == reply.usage.completion_tokens
    rest = client.complete(plain.ids("Once") + ids[:5], max_tokens=3, **asked)
    assert rest.choices[0].token_ids == ids[5:8]
    chunks = client.complete("Once", stream=True, **asked)
    assert [token for chunk in chunks for c in chunk.choices for token in c.token_ids] == ids


def test_an_answer_ends_with_the_context(client):
    reply = client.complete("x" * 2045, max_tokens=10**9)
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (2048, "length")


def test_a_developer_is_the_system_to_a_template_that_knows_none(client, plain):
    system, developer = ([{"role": role, "content": "Go"}] for role in ("system", "developer"))
    scores = [client.chat(turns, max_tokens=1, logprobs=True) for turns in (system, developer)]
    assert scores[0].choices == scores[1].choices
    assert plain.ids(system) != plain.ids(developer)


def test_a_stream_ends_with_done_and_a_model_can_be_retrieved(client):
    body = {"messages": HI, "max_tokens": 2, "stream": True}
    assert client.http("/v1/chat/completions", body).text.endswith("\n\ndata: [DONE]\n\n")
    assert client.openai.models.retrieve("tiny").id == "tiny"
    assert client.http("/v1/models/owner/other").json["error"]["code"] == "model_not_found"


def test_a_second_turn_reuses_the_first_until_a_reset(client, plain):
    first = [{"role": "system", "content": "Be brief. " * 30}, *HI]
    reply = client.chat(first, max_tokens=12)
    turns = [*first, {"role": "assistant", "content": reply.choices[0].message.content}, *HI]
    second = client.chat(turns, max_tokens=12)
    assert second.choices[0].message.content == plain.say(turns)
    assert second.usage.prompt_tokens_details.cached_tokens >= reply.usage.prompt_tokens
    assert client.respond(turns).usage.input_tokens_details.cached_tokens > 300
    assert client.metric("mtp_cached_tokens_total") > 600 < client.metric("mtp_prefix_cache_bytes")
    client.http("/reset", method="POST")
    assert client.chat(turns, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 0


def test_metrics_and_the_log_count_the_drafts(client, capsys):
    names = "generated_tokens", "passes", "accepted_tokens", "drafted_tokens", "requests"
    before = [client.metric(f"mtp_{name}_total") for name in names]
    client.say(max_tokens=60)
    after = [client.metric(f"mtp_{name}_total") for name in names]
    tokens, passes, accepted, drafted, requests = (
        b - a for a, b in zip(before, after, strict=True)
    )
    assert (tokens, requests) == (60, 1)
    assert 0 < tokens - passes <= accepted <= drafted
    assert f"mtp: 60 tokens in {passes:.0f} passes" in capsys.readouterr().err


def test_the_logs_speed_leaves_out_the_prompts_time(capsys, monkeypatch):
    pytest.importorskip("prometheus_client")
    from mtp.server.metrics import Metrics

    monkeypatch.setattr("mtp.server.metrics.time", SimpleNamespace(perf_counter=lambda: 12.0))
    job = SimpleNamespace(arrival=0.0, first_token=10.0, new_tokens=21, cached_tokens=0, stats=[])
    job.prompt, job.choices = SimpleNamespace(ids=[1]), [None]
    Metrics(None).record(job)
    assert "10.0 per second, after 10.00 s" in capsys.readouterr().err
