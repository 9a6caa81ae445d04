"""What programs rely on from when `mtp serve` was `transformers serve`. All of it held there."""

import json
from importlib.util import find_spec

import pytest
import torch

from tests import families, tiny
from tests.server.client import HI, streamed_text
from tests.server.models import Plain, image_url, save_chat_model, save_image_model

CHAT = "/v1/chat/completions"


def config(**options):
    return {"extra_body": {"generation_config": json.dumps(options)}}


def test_health_models_load_model_and_reset(client, plain):
    assert client.http("/health").json == {"status": "ok"}
    entry = {"id": "tiny", "object": "model", "created": 0, "owned_by": "local"}
    listed = {"object": "list", "data": [entry | {"status": {"value": "loaded"}}]}
    assert client.http("/v1/models").json == listed
    assert client.http("/v1/models", method="OPTIONS").json == listed
    ready = client.http("/load_model", {"model": "tiny"})
    assert ready.headers["content-type"].startswith("text/event-stream")
    assert ready.events == [{"status": "ready", "model": "tiny", "cached": True}]
    (refusal,) = client.http("/load_model", {"model": "other"}).events
    assert (refusal["status"], refusal["model"]) == ("error", "other")
    assert "tiny" in refusal["message"]
    missing = client.http("/load_model", {})
    assert (missing.status, "model" in missing.json["detail"]) == (422, True)
    assert client.http("/reset", method="POST").json == {"status": "ok"}
    assert client.say() == plain.say()
    assert CHAT in client.http("/openapi.json").json["paths"]


def test_a_chat_answer_whole_and_streamed(client, plain):
    reply, prompt = client.chat(max_completion_tokens=12, max_tokens=3), len(plain.ids())
    (choice,) = reply.choices
    assert (reply.object, reply.model, choice.index) == ("chat.completion", "tiny", 0)
    assert (choice.message.role, choice.message.content) == ("assistant", plain.say())
    assert choice.finish_reason == "length"
    *chunks, last = client.chat(max_tokens=12, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert (streamed_text(chunks), chunks[-1].choices[0].finish_reason) == (plain.say(), "length")
    assert last.choices == []
    for usage in (reply.usage, last.usage):
        counts = usage.prompt_tokens, usage.completion_tokens, usage.total_tokens
        assert counts == (prompt, 12, prompt + 12)
    assert all(chunk.choices for chunk in client.chat(max_tokens=2, stream=True))


def test_a_completion_whole_and_streamed_with_its_suffix(client, plain):
    reply = client.complete(suffix="!")
    assert (reply.object, reply.usage.prompt_tokens) == ("text_completion", 4)
    assert reply.choices[0].text == plain.say("Once") + "!"
    assert streamed_text(client.complete(suffix="!", stream=True)) == plain.say("Once") + "!"


def test_a_response_whole_and_streamed(client, plain):
    expected = plain.say([{"role": "system", "content": "Be brief."}, *HI])
    for given in ("Hi", HI, [{"type": "input_text", "text": "Hi"}]):
        reply = client.respond(given, instructions="Be brief.")
        assert (reply.output_text, reply.status) == (expected, "completed")
        assert (reply.usage.output_tokens, reply.id[:5]) == (12, "resp_")
    events = list(client.respond(instructions="Be brief.", stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"),
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    assert "".join(getattr(event, "delta", "") for event in events) == expected
    assert events[-1].response.output_text == expected


def test_the_request_id_is_the_clients_or_a_new_one(client):
    body = {"messages": HI, "max_tokens": 1}
    named = client.http(CHAT, body, x_request_id="mine")
    assert named.headers["x-request-id"] == named.json["id"] == "mine"
    first, second = (client.http(CHAT, body) for _ in range(2))
    assert first.headers["x-request-id"] == first.json["id"] != second.json["id"]


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 1.5},
        {"do_sample": True, "typical_p": 0.5},
        {"temperature": 1.5},
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 1},
        {"num_beams": 3},
        {"eos_token_id": list(range(4, 40))},
    ],
    ids="+".join,
)
def test_generation_config(client, plain, options):
    sent = config(max_new_tokens=20, transformers_version="5.0.0", **options)
    text = client.chat(seed=3, **sent).choices[0].message.content
    assert text == plain.say(count=20, seed=3, **options)


def test_messages_reach_the_template_with_its_variables(client, plain):
    motto = {"motto": "Be brief."}
    text = client.say(extra_body={"chat_template_kwargs": motto})
    assert text == plain.say(variables=motto) != plain.say()
    parts = [{"type": "text", "text": "Hi"}, {"type": "text", "text": "there"}]
    turns = [{"role": "narrator", "content": None}, {"role": "user", "content": parts, "name": "A"}]
    joined = [{"role": "narrator", "content": ""}, {"role": "user", "content": "Hi there"}]
    assert client.say(turns) == plain.say(joined)


def test_fields_may_be_null_loosely_typed_or_without_effect(client, plain):
    body = {"messages": HI, "max_tokens": 12.0, "temperature": "0", "stop": None, "n": None}
    body |= {"stream": None, "tools": [], "user": "me", "store": False, "metadata": {"a": "b"}}
    body |= {"n": 1, "logprobs": False, "tool_choice": "auto", "response_format": {"type": "text"}}
    assert client.http(CHAT, body).json["choices"][0]["message"]["content"] == plain.say()


@pytest.mark.parametrize(
    "wrong",
    [
        {"model": "other"},
        {"messages": []},
        {"messages": [{"role": "user", "content": "x" * 3000}]},
        {"generation_config": "{"},
        {"generation_config": '{"no_such_option": 1}'},
    ],
    ids=lambda wrong: str(wrong)[:40],
)
def test_errors_have_a_detail(client, wrong):
    reply = client.http(CHAT, {"messages": HI} | wrong)
    assert (reply.status, type(reply.json["detail"])) == (400, str)


def test_omitted_fields_are_the_models_own(serve, tmp_path):
    defaults = {"do_sample": True, "temperature": 1.3, "top_k": 5, "repetition_penalty": 1.2}
    plain = Plain(save_chat_model(tmp_path / "tiny", max_new_tokens=7, **defaults))
    with serve(tmp_path / "tiny") as client:
        assert client.say(seed=5) == plain.say(seed=5) != plain.say(seed=6)
        assert client.say(temperature=0) == plain.say(do_sample=False)
        assert client.chat(temperature=0).usage.completion_tokens == 1024


def test_images(serve, tmp_path):
    model, processor = save_image_model(tmp_path / "tiny")

    def expected(*parts):
        turn = [{"role": "user", "content": list(parts)}]
        inputs = processor.apply_chat_template(
            turn, tokenize=True, return_dict=True, return_tensors="pt"
        )
        tokens = model.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
        return processor.decode(tokens, skip_special_tokens=True)

    hi, texts = {"type": "text", "text": "Hi"}, set()
    with serve(tmp_path / "tiny", "--head", "none") as client:
        for url in map(image_url, ("red", "blue")):
            texts.add(text := expected({"type": "image", "url": url}, hi))
            parts = [{"type": "image_url", "image_url": {"url": url}}, hi]
            turns = [{"role": "user", "content": parts}]
            assert client.say(turns) == text
            assert streamed_text(client.chat(turns, max_tokens=12, stream=True)) == text
            parts = [{"type": "input_image", "image_url": url}, hi | {"type": "input_text"}]
            assert client.respond(parts).output_text == text
        assert client.say() == expected(hi)
    assert len(texts) == 2


def test_an_adapter(serve, folder, plain, tmp_path):
    peft = pytest.importorskip("peft")
    adapted = Plain(folder)
    torch.manual_seed(0)
    lora = peft.LoraConfig(target_modules=["down_proj"], init_lora_weights=False, lora_alpha=64)
    peft.get_peft_model(adapted.model, lora).save_pretrained(tmp_path / "adapter")
    with serve(tmp_path / "adapter") as client:
        assert client.say() == adapted.say() != plain.say()


@pytest.mark.skipif(not find_spec("transformers.decision"), reason="needs newer transformers")
def test_typed_decisions(client, plain):
    from transformers import pipeline

    question = {"type": "choice", "instructions": "Wet?", "criteria": {"a": "Yes", "b": "No"}}
    asked = {"state": "Rain.", "questions": {"wet": question}}
    expected = pipeline("decision", model=plain.model, tokenizer=plain.tokenizer, device="cpu")
    reply = client.http("/v1/systemone", asked).json
    odds = expected(asked)["wet"]["probabilities"]
    assert reply["answers"]["wet"]["probabilities"] == pytest.approx(odds, abs=1e-4)
    assert (reply["model"], reply["usage"]["output_tokens"]) == ("tiny", 0)


def test_without_torchvision_a_published_qwen_serves_text(serve, tmp_path, recwarn):
    if find_spec("torchvision"):
        pytest.skip("needs a Python without torchvision")
    families.with_vision(families.save(tmp_path / "text", "Qwen3.5", False), tmp_path / "whole")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "whole")
    settings = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen3VLProcessor",
    }
    (tmp_path / "whole/preprocessor_config.json").write_text(json.dumps(settings))
    with serve(tmp_path / "whole") as client:
        assert client.chat(max_tokens=1).usage.completion_tokens == 1
    assert any("Only text is served" in str(warning.message) for warning in recwarn)
