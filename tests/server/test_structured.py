"""Tool calls, reasoning and JSON, from the request to the client."""

import json
import os

import pytest
from huggingface_hub import try_to_load_from_cache

from tests.server.client import HI, streamed_text
from tests.server.models import save_chat_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEMPLATE = (
    "{% for tool in tools or () %}{{ tool.function.name }}: <tool_call></tool_call>{% endfor %}"
    "{% for m in messages %}<turn>{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }}{% endfor %}{% endfor %}"
    "<turn><think>{% if not enable_thinking %}</think>{% endif %}"
)
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "get_weather", "description": "Get a city's weather.", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
FORCED = {"type": "function", "function": {"name": "get_weather"}}
CITIES = [{"city": "Oslo"}, {"city": "Rome"}]
SECOND_PROMPT = "get_weather: <tool_call></tool_call>.Hi.Oslo.Sun.<think></think>"  # . is <turn>
THINKING = {"chat_template_kwargs": {"enable_thinking": True}}


@pytest.fixture(scope="module")
def client(serve, tmp_path_factory):
    with serve(save_chat_model(tmp_path_factory.mktemp("tools") / "tiny", TEMPLATE)) as client:
        yield client


@pytest.mark.parametrize("way", [{}, {"generation_config": {"remove_invalid_values": True}}])
def test_an_answer_follows_its_schema(client, way):
    form = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    fields = {"response_format": form, "n": 2, "temperature": 1, "seed": 0, "extra_body": way}
    choices, chunks = client.chat(**fields).choices, list(client.chat(stream=True, **fields))
    for index, choice in enumerate(choices):
        assert (json.loads(choice.message.content) in CITIES, choice.finish_reason) == (
            True,
            "stop",
        )
        assert streamed_text(chunks, index) == choice.message.content
    form = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
    assert json.loads(client.respond("Hi", 200, text=form, extra_body=way).output_text) in CITIES


def test_a_forced_call_and_its_result(client):
    (choice,) = client.chat(tools=TOOLS, tool_choice=FORCED).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments) in CITIES) == ("get_weather", 1)
    with client.openai.chat.completions.stream(
        model="tiny", messages=HI, tools=TOOLS, tool_choice=FORCED
    ) as stream:
        (streamed,) = stream.get_final_completion().choices
    assert streamed.finish_reason == "tool_calls"
    assert [each.function.arguments for each in streamed.message.tool_calls] == [
        call.function.arguments
    ]
    turns = [*HI, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sun"}]
    usage = client.chat(turns, tools=TOOLS, max_tokens=1).usage
    assert usage.prompt_tokens == len(SECOND_PROMPT)


def test_a_cut_call_is_no_call(client):
    (choice,) = client.chat(tools=TOOLS, tool_choice="required", max_tokens=20).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)


def test_a_call_through_the_responses_api(client):
    fields = {"tools": [{"type": "function"} | WEATHER]}
    forced = fields | {"tool_choice": {"type": "function", "name": "get_weather"}}
    (call,) = client.respond("Hi", 200, **forced).output
    assert (call.name, json.loads(call.arguments) in CITIES) == ("get_weather", True)
    with client.openai.responses.stream(model="tiny", input="Hi", **forced) as stream:
        assert [item.arguments for item in stream.get_final_response().output] == [call.arguments]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}
    usage = client.respond([*HI, call, result], 1, **fields).usage
    assert usage.input_tokens == len(SECOND_PROMPT)


def test_reasoning_is_apart_from_the_content(client):
    message = client.chat(max_tokens=12, extra_body=THINKING).choices[0].message
    assert (message.content, len(message.reasoning_content)) == ("", 12)
    chunks = client.chat(max_tokens=12, stream=True, extra_body=THINKING)
    pieces = [getattr(chunk.choices[0].delta, "reasoning_content", "") for chunk in chunks]
    assert "".join(pieces) == message.reasoning_content
    with client.openai.responses.stream(
        model="tiny", input="Hi", max_output_tokens=12, extra_body=THINKING
    ) as stream:
        reply = stream.get_final_response()
    assert [item.type for item in reply.output] == ["reasoning", "message"]
    assert reply.output[0].content[0].text == message.reasoning_content
    assert reply.incomplete_details.reason == "max_output_tokens"


@pytest.mark.slow
@pytest.mark.skipif(
    not (os.environ.get("MTP_TEST_GRANITE") or try_to_load_from_cache(GRANITE, "config.json")),
    reason=f"{GRANITE} is a download of 2.7 GB; set MTP_TEST_GRANITE=1 to make it",
)
def test_a_real_model_calls_a_tool_and_reads_its_result(serve):
    turns = [{"role": "user", "content": "What is the weather in Oslo?"}]
    with serve(GRANITE, "--head", "none") as client:
        (choice,) = client.chat(turns, tools=TOOLS, max_tokens=60).choices
        (call,) = choice.message.tool_calls
        assert (call.function.name, choice.finish_reason) == ("get_weather", "tool_calls")
        assert json.loads(call.function.arguments) == {"city": "Oslo"}
        result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17}'}
        assert "17" in client.say([*turns, choice.message, result], 40, tools=TOOLS)


def test_a_schema_beside_json_object_is_enforced(client):
    text = client.say(max_tokens=40, response_format={"type": "json_object", "schema": CITY})
    assert json.loads(text) in CITIES


def test_no_part_of_a_conversation_is_dropped(serve, tmp_path):
    template = (
        "{% for m in messages %}{{ m.name }}{{ m.reasoning_content }}{{ m.content }}{% endfor %}"
    )
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turn = {"role": "assistant", "name": "a", "reasoning_content": "bc", "content": "defg"}
    with serve(save_chat_model(tmp_path / "tiny", template)) as client:
        usage = client.chat([turn | {"tool_calls": [call]}], max_tokens=1).usage
        assert usage.prompt_tokens == len("abcdefg")
        usage = client.respond(
            [{"role": "system", "content": "two"}, *HI], instructions="One"
        ).usage
        assert usage.input_tokens == len("One twoHi")
