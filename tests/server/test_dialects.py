"""Each family's sample is what its published chat template renders for the same calls."""

import json
import random

import jsonschema
import pytest

from mtp.server.dialects import Content, Dialect, Reasoning, ToolCall
from tests.grammars import PERSON, drawn, merging_tokenizer, takes


def wide(text):
    return text.replace("|", "\uff5c").replace("_", "▁").replace("get▁w", "get_w")


ARGUMENTS = '{"city": "Paris", "n": 3}'
OBJECT = f'{{"name": "get_w", "arguments": {ARGUMENTS}}}'
HERMES = f"<tool_call>\n{OBJECT}\n</tool_call>"
QWEN = (
    "<tool_call>\n<function=get_w>\n<parameter=city>\nParis\n</parameter>\n"
    "<parameter=n>\n3\n</parameter>\n</function>\n</tool_call>"
)
GLM = (
    "<tool_call>get_w\n<arg_key>city</arg_key>\n<arg_value>Paris</arg_value>\n"
    "<arg_key>n</arg_key>\n<arg_value>3</arg_value>\n</tool_call>"
)
V3 = f"<|tool_call_begin|>function<|tool_sep|>get_w\n```json\n{ARGUMENTS}\n```<|tool_call_end|>"
V31 = f"<|tool_call_begin|>get_w<|tool_sep|>{ARGUMENTS}<|tool_call_end|>"
SAMPLES = {
    "hermes": f"{HERMES}\n{HERMES}",
    "qwen3.5": f"{QWEN}\n{QWEN}",
    "glm": f"{GLM}\n{GLM}",
    "granite": f"<|tool_call|>[{OBJECT}, {OBJECT}]",
    "llama": f'{{"name": "get_w", "parameters": {ARGUMENTS}}}',
    "nemo": f"[TOOL_CALLS][{OBJECT}, {OBJECT}]",
    "small": f"[TOOL_CALLS]get_w[CALL_ID]a1B2c3D4e[ARGS]{ARGUMENTS}" * 2,
    "ministral": f"[TOOL_CALLS]get_w[ARGS]{ARGUMENTS}" * 2,
    "v3": wide(f"<|tool_calls_begin|>{V3}\n{V3}<|tool_calls_end|>"),
    "v3.1": wide(f"<|tool_calls_begin|>{V31}{V31}<|tool_calls_end|>"),
    "gemma": '<|tool_call>call:get_w{city:<|"|>Paris<|"|>,n:3}<tool_call|>' * 2,
}
FORCIBLE = [family for family in SAMPLES if family != "gemma"]
ROLES = {"granite": "<|start_of_role|>", "llama": "<|start_header_id|>"}
SPECIAL = ["<|tool_call|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_value>"]
ADDED += [
    "</parameter>",
    *(wide(f"<|tool_{name}|>") for name in ("calls_begin", "call_begin", "sep", "call_end")),
]


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}, "n": {"type": "integer"}},
    "required": ["city"],
}
TOOLS = [tool("get_w", WEATHER), tool("get")]
CALL = ToolCall("get_w", ARGUMENTS)
AS_PERSON = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}


@pytest.fixture(scope="module")
def tokenizers():
    return {"tokens": merging_tokenizer(SPECIAL, ADDED), "text": merging_tokenizer()}


@pytest.fixture
def speak(tokenizers):
    def speak(family, markers="tokens", shows="", model_type="llama"):
        tokenizer = tokenizers[markers]
        signs = ROLES.get(family, "") + SAMPLES.get(family, "") + shows
        tokenizer.chat_template = "{# " + signs + " #}{{ tools | tojson }}"
        return Dialect(tokenizer, model_type, [2]), tokenizer

    return speak


def read(dialect, text, prompt="", tools=TOOLS, choice=None):
    """Return the deltas with neighbours joined, which must not depend on how the text is cut."""
    results = []
    for size in (len(text), 1, 7):
        reader, joined = dialect.reader(prompt, tools, choice), []
        pieces = [text[start : start + size] for start in range(0, len(text), size)]
        for delta in [d for piece in pieces for d in reader.feed(piece)] + reader.finish():
            if joined and type(delta) is type(joined[-1]) is not ToolCall:
                delta = type(delta)(joined.pop().text + delta.text)
            joined.append(delta)
        results.append(joined)
    assert results[0] == results[1] == results[2]
    return results[0]


@pytest.mark.parametrize("family", SAMPLES)
def test_reads_calls(speak, family):
    (dialect, _), text = speak(family), SAMPLES[family]
    calls = [CALL] * text.count("Paris")
    assert dialect.takes_tools
    assert read(dialect, text) == calls
    if family != "llama":
        whole = [Reasoning("Hm."), Content("Wait."), *calls]
        assert read(dialect, f"<think>\nHm.\n</think>\n\nWait.\n{text}") == whole
    for unread in (read(dialect, text, choice="none"), read(dialect, text, tools=None)):
        assert [type(delta) for delta in unread] == [Content]


@pytest.mark.parametrize("family", SAMPLES)
def test_a_cut_call_is_content(speak, family):
    (dialect, _), text = speak(family), SAMPLES[family]
    [delta] = read(dialect, text[: text.index("Paris") + 3])
    assert isinstance(delta, Content)
    assert "get_w" in delta.text
    assert delta.text.endswith("Par")


@pytest.mark.parametrize(
    "body", ["{oops}", "[]", '{"name": 3, "arguments": {}}', '{"name": "a", "arguments": [NaN]}']
)
def test_a_malformed_call_spoils_no_other(speak, body):
    bad = f"<tool_call>{body}</tool_call>"
    assert read(speak("hermes")[0], f"{HERMES}So {bad}\n{HERMES}") == [
        CALL,
        Content(f"So {bad}"),
        CALL,
    ]


def test_granite_also_spells_its_marker_out(speak):
    dialect, tokenizer = speak("granite", "text")
    text = f'<tool_call>[{{"arguments": {ARGUMENTS}, "name": "get_w"}}]'
    assert read(dialect, text) == [CALL]
    grammar = dialect.grammar("", TOOLS, "auto", None, False)
    assert takes(grammar, tokenizer, f"So <tool_call>[{OBJECT}]")
    assert not takes(grammar, tokenizer, f"So <tool_call>[{OBJECT}, {OBJECT}]")


def test_plain_text_is_exact_and_streams(speak):
    dialect, _ = speak("llama")
    text = ' a < b, <think> and {"name": "x", "parameters": {}} <tur \n'
    assert read(dialect, f"<turn>{text}<|python_tag|>") == [Content(text)]
    assert read(dialect, '{"name": "Bob"}') == [Content('{"name": "Bob"}')]
    assert read(dialect, "<|python_tag|>" + SAMPLES["llama"]) == [CALL]
    assert dialect.reader("", TOOLS, None).feed("Hello") == [Content("Hello")]


def test_reasoning_that_the_prompt_began(speak):
    dialect, _ = speak("hermes", shows="<think><response></response>")
    text = "Hm.\n</think>\n<response>\nYes.</response>"
    assert read(dialect, text, "a<think>\n") == [Reasoning("Hm."), Content("Yes.")]
    assert read(dialect, "\n\nYes.", "<think></think>") == [Content("Yes.")]
    assert read(dialect, "Yes.", "Is <think> a tag?<turn>") == [Content("Yes.")]


def test_tagged_values_take_their_schemas_types(speak):
    cases = {
        "code": ({"type": "string"}, '  "3"\n', '  "3"\n'),
        "zip": ({"type": "string", "pattern": "^[0-9]+$"}, "123", "123"),
        "flag": ({"type": "boolean"}, "False", False),
        "size": ({"type": ["number", "string"]}, "3", 3),
        "who": ({"anyOf": [{"$ref": "#/$defs/person"}, {"type": "null"}]}, '{"a": 1}', {"a": 1}),
    }
    schema = {"properties": {k: case[0] for k, case in cases.items()}, "$defs": {"person": PERSON}}
    body = "".join(f"<parameter={k}>\n{case[1]}\n</parameter>\n" for k, case in cases.items())
    text = f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"
    [call] = read(speak("qwen3.5")[0], text, tools=[tool("f", schema)])
    assert json.loads(call.arguments_json) == {key: case[2] for key, case in cases.items()}


def test_choosing_a_dialect(speak):
    by_type, _ = speak(None, model_type="qwen2")
    assert read(by_type, HERMES) == read(by_type, HERMES.replace("3", '"3"')) == [CALL]
    assert read(speak("qwen3.5", model_type="qwen3_moe")[0], QWEN) == [CALL]
    assert not speak(None)[0].takes_tools
    tokenizer = merging_tokenizer()
    for template in (None, "<tool_call></tool_call>", "{{ raise_exception('no') }}"):
        tokenizer.chat_template = template
        assert not Dialect(tokenizer, "qwen2", [2]).takes_tools


def test_a_tokenizers_own_template_comes_first():
    tokenizer = merging_tokenizer()
    tokenizer.chat_template = "{{ tools | tojson }}"
    calls = {
        "open": "<c>",
        "close": "</c>",
        "content": "json",
        "transform": {"function": "{content}"},
    }
    fields = {"thinking": {"open": "<t>", "close": "</t>"}, "tool_calls": calls, "content": {}}
    tokenizer.response_template = {"start_anchor": "<turn>", "fields": fields}
    dialect = Dialect(tokenizer, "qwen2", [2])
    assert dialect.takes_tools
    deltas = read(dialect, f"Hm</t>So<c>{OBJECT}</c>", "<t>old</t><turn><t>")
    assert deltas == [Reasoning("Hm"), Content("So"), CALL]
    with pytest.raises(ValueError, match=r"^response_format: .*markup"):
        dialect.grammar("<turn><t>", response_format=AS_PERSON)


@pytest.mark.parametrize("markers", ["tokens", "text"])
@pytest.mark.parametrize("family", FORCIBLE)
def test_grammars_take_the_familys_own_text(speak, family, markers):
    (dialect, tokenizer), text = speak(family, markers), SAMPLES[family]
    person, wrong = (
        '{"name": "Al", "age": 3}',
        text.replace('"n": 3', '"n": []').replace("3\n", "x\n"),
    )
    wrong = wrong.replace(">3<", ">x<")
    strict = [tool("get_w", WEATHER, strict=True), tool("get")]
    is_one = family == "llama"
    for request, expected in [
        ((TOOLS, "required"), [True, False, False, False]),
        ((TOOLS, "required", None, False), [is_one, False, False, False]),
        ((TOOLS, tool("get")), [False, False, False, False]),
        ((TOOLS, "auto", AS_PERSON), [True, True, False, True]),
        ((TOOLS, "none", AS_PERSON), [False, False, False, True]),
        ((TOOLS, "auto", None, False), [is_one, is_one, True, not is_one]),
        ((strict, "auto"), [True, False, True, not is_one]),
    ]:
        grammar = dialect.grammar("", *request)
        taken = [takes(grammar, tokenizer, t) for t in (text, wrong, "Hello", person)]
        assert taken == expected, request[1:]


@pytest.mark.parametrize("markers", ["tokens", "text"])
@pytest.mark.parametrize("family", ["qwen3.5", "glm"])
def test_a_forced_string_between_tags_may_have_lines(speak, family, markers):
    dialect, tokenizer = speak(family, markers)
    text = SAMPLES[family].replace("Paris", 'a\n  "b" <c>\n')
    assert takes(dialect.grammar("", TOOLS, "required"), tokenizer, text)
    assert json.loads(read(dialect, text)[0].arguments_json)["city"] == 'a\n  "b" <c>\n'


@pytest.mark.parametrize("family", FORCIBLE)
def test_whatever_is_forced_reads_as_a_valid_call(speak, family):
    dialect, tokenizer = speak(family, shows="<think>")
    inner = {"who": {"$ref": "#/$defs/person"}, "code": {"type": "string", "pattern": "^[0-9]{2}$"}}
    nested = {"properties": inner, "required": ["who"], "$defs": {"person": PERSON}}
    schemas = {"add": PERSON, "add_more": nested, "nothing": {"maxProperties": 0}}
    tools = [tool("add", PERSON), tool("add_more", nested), tool("nothing")]
    for seed in range(6):
        prompt = random.Random(seed).choice(["", "<think>\n", "<think></think>"])
        grammar = dialect.grammar(prompt, tools, "required")
        text = tokenizer.decode(drawn(grammar, tokenizer, seed, ["</think>", "</s>"]))
        calls = [d for d in read(dialect, text, prompt, tools) if not isinstance(d, Reasoning)]
        assert calls
        for call in calls:
            jsonschema.validate(json.loads(call.arguments_json), schemas[call.name])


@pytest.mark.parametrize("markers", ["tokens", "text"])
def test_json_comes_after_any_reasoning(speak, markers):
    texts = ["{}", "<think>a</think>\n\n{}", "a</think>{}", "<think>a</think>a", "\n" * 9 + "{}"]
    for shows, model_type, prompt, taken in [
        ("", "llama", "", [0]),
        ("", "mimo", "", [0, 1]),
        ("<think>", "llama", "", [0, 1]),
        ("<think>", "llama", "<think>\n\n</think>\n\n", [0]),
        ("<think>", "llama", "<think>\n", [2] if markers == "tokens" else [1, 2]),
    ]:
        dialect, tokenizer = speak("hermes", markers, shows, model_type)
        grammar = dialect.grammar(prompt, response_format={"type": "json_object"})
        assert [i for i, text in enumerate(texts) if takes(grammar, tokenizer, text)] == taken


def test_free_answers_have_no_grammar_and_others_are_kept(speak):
    dialect, _ = speak("hermes")
    assert dialect.grammar("", TOOLS, "auto", {"type": "text"}, True) is None
    assert dialect.grammar("", None, None, None, False) is None
    assert dialect.grammar("a", TOOLS, "required") is dialect.grammar("b", TOOLS, "required")


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("hermes", (None, "required"), "tool_choice: "),
        ("hermes", (TOOLS, tool("other")), "tool_choice: "),
        ("gemma", (TOOLS, "required"), "tool_choice: .*can't be held"),
        ("hermes", ([tool("a"), tool("a")], "auto"), "tools: .*name of its own"),
        ("hermes", ([{"type": "custom"}], "auto"), "tools: "),
        ("hermes", ([tool("f", {"not": {}})], "required"), "tools: in the function f, .*'not'"),
        ("hermes", ([tool("f", {"type": "array"})], "required"), "tools: .*not an object"),
        ("glm", ([tool("f", {"minProperties": 1})], "required"), "tools: .*between tags"),
        ("hermes", ([tool(f"f{i}", PERSON) for i in range(600)], "required"), "tools: .*limit"),
        ("hermes", (None, None, {"type": "json_schema"}), "response_format: "),
        (
            "hermes",
            (None, None, {"type": "json_schema", "json_schema": {"schema": {"enum": []}}}),
            "response_format: .*Unsatisfiable",
        ),
    ],
)
def test_refusals_name_the_field(speak, family, fields, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        speak(family)[0].grammar("", *fields)
