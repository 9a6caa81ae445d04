import bz2
import gzip
import json
import lzma
import tracemalloc

import pytest
import yaml

from mtp.data import files
from mtp.data.records import Record, record_from
from mtp.limits import MAX_TEXT_CHARACTERS


def read_records(path):
    return (record for _, record in files.read_records(path))


def chat(*pairs, category=None):
    return Record(tuple({"role": r, "content": c} for r, c in pairs), None, category)


EXCHANGE = chat(("user", "Hi"), ("assistant", "Yes"))
PROMPTS = [chat(("user", 'Café, "au"\nlait;'), category="a"), chat(("user", "Tea"), category="b")]
ROWS = [{"category": p.category, "prompt": p.messages[0]["content"]} for p in PROMPTS]
LINES = "\n\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
TABLE = 'Category , Prompt\na,"Café, ""au""\nlait;"\n,\nb, Tea,\n'


@pytest.mark.parametrize(
    ("value", "record"),
    [
        ({"prompt": "Hi", "completion": "Yes", "text": "Q: Hi A: Yes"}, EXCHANGE),
        ({"instruction": "Cut", "text": "Long"}, chat(("user", "Cut\n\nLong"))),
        ({"instruction": "Do", "question": "Q", "context": "C"}, chat(("user", "Do\n\nQ\n\nC"))),
        ({"prompt": "Q: Why?", "question": "Why?"}, chat(("user", "Q: Why?"))),
        ({"instruction": "Spell a word", "input": "a"}, chat(("user", "Spell a word\n\na"))),
        (
            {"prompt": repr([EXCHANGE.messages[0]]), "output": repr([EXCHANGE.messages[1]])},
            EXCHANGE,
        ),
        ({"prompt": '[{"a": 1}]'}, chat(("user", '[{"a": 1}]'))),
        ({"turns": """['A "b" "c"'\n "D's"]"""}, chat(("user", 'A "b" "c"'), ("user", "D's"))),
        ({"messages": "[{!r}\n {!r}]".format(*EXCHANGE.messages)}, EXCHANGE),
        ({"instruction": "Hi", "input": float("nan"), "output": "Yes"}, EXCHANGE),
        ({"instruction": "Add", "input": "1, 2"}, chat(("user", "Add\n\n1, 2"))),
        ({"question": "Hi", "answer": {"span": [1, 2]}}, chat(("user", "Hi"))),
        ({"turns": ["A", "B"], "category": 7}, chat(("user", "A"), ("user", "B"), category="7")),
        ({"system": "S", "input": "Hi"}, chat(("system", "S"), ("user", "Hi"))),
        ({"messages": repr(list(EXCHANGE.messages))}, EXCHANGE),
        ({"prompt": [EXCHANGE.messages[0]], "completion": [EXCHANGE.messages[1]]}, EXCHANGE),
        (
            {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes"}]},
            EXCHANGE,
        ),
        ([{"role": "User", "content": [{"type": "text", "text": "Hi"}]}], chat(("user", "Hi"))),
        ({"text": "half \ud83d", "messages": None}, Record(text="half ?")),
    ],
)
def test_spellings(value, record):
    assert record_from(value, "row 1") == record


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", LINES.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl.gz", gzip.compress(LINES.encode("utf-16"), mtime=0)),
        ("a.json", json.dumps(ROWS, indent=2).encode()),
        ("a.json", json.dumps({"version": 1, "data": ROWS}).encode()),
        ("a.csv", TABLE.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.csv", 'sep=;\nMine\ncategory;prompt\na;"Café, ""au""\nlait;"\nb;Tea'.encode()),
        ("a.tsv", 'prompt\tcategory\n"Café, ""au""\nlait;"\ta\nTea\tb\n'.encode("utf-16")),
        ("a.txt", 'prompt\tcategory\r\n"Café, ""au""\nlait;"\ta\r\nTea\tb\r\n'.encode("utf-16")),
        ("a.csv", f"Question\n{TABLE}".encode()),
        ("a.csv", f"Question,,\nExported today,,\n,,\n{TABLE}".encode()),
        ("a.csv", f"```csv\n{TABLE}```\n".encode()),
        ("a.csv.xz", lzma.compress(TABLE.encode())),
        ("a.jsonl", bz2.compress(LINES.encode())),
        ("a.jsonl.gz", LINES.encode()),
        ("a.jsonl", LINES.replace("}", ', "x": NaN},').replace("\n", "\n\ufeff").encode()),
        ("a.yaml", yaml.dump(ROWS).encode()),
        ("a.yml", yaml.dump({"prompts": ROWS}, allow_unicode=True).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_formats(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert list(read_records(tmp_path / name)) == PROMPTS


@pytest.mark.parametrize(
    ("name", "text", "records"),
    [
        ("a.txt", "One\r\n\r\n  Two\u2028too", [Record(text="One"), Record(text="  Two\u2028too")]),
        ("a.csv", "prompt\nOne, two\n", [chat(("user", "One, two"))]),
        ("a.jsonl", (json.dumps(EXCHANGE.messages) + "\n") * 2, [EXCHANGE] * 2),
        (
            "a.csv",
            "prompt\nWhy, question\nTwo",
            [chat(("user", "Why, question")), chat(("user", "Two"))],
        ),
        (
            "a.txt",
            'Prompt\n"One\nmore"\nA, b',
            [chat(("user", "One\nmore")), chat(("user", "A, b"))],
        ),
        ("a.txt", "- One\n- Two", [Record(text="- One"), Record(text="- Two")]),
        ("a.txt", "Say it, question\nWhy?", [Record(text="Say it, question"), Record(text="Why?")]),
        ("a.yaml", "- yes\n- 1.10\n", [Record(text="yes"), Record(text="1.10")]),
    ],
)
def test_bare_forms(tmp_path, name, text, records):
    (tmp_path / name).write_bytes(text.encode())
    assert list(read_records(tmp_path / name)) == records


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '"a"\n\n{"prompt": "cut\n{"prompt": "b"}\n', "line 3, is not valid JSON"),
        ("a.jsonl", '"a"\n{"body": "a"}', "line 2, has no text; fill one of"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "line 1, has an incomplete message"),
        ("a.jsonl", '{"prompt": 5}', "line 1, has content that is not text"),
        ("a.json", '[\n"a",\n"b"', "line 1, is not valid JSON .the array never ends"),
        ("a.json", "[]", "holds no text"),
        ("a.csv", 'id,prompt\n1,"a\nb"\n2,c,d\n', "line 4, has 3 cells"),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3, is not valid CSV"),
        ("a.csv", "id,prompt\n1,a\n2,\n", "line 3, has no text"),
        ("a.csv", "1,Hello\n", "no header"),
        ("a.txt", '\n{"prompt": "a"}', "line 2, looks like JSON"),
        ("a.txt", json.dumps(ROWS, indent=2), "line 1, looks like JSON"),
        ("a.txt", json.dumps(ROWS[0], indent=2), "line 1, looks like JSON"),
        ("a.txt", '["a", "b"]', "line 1, looks like JSON"),
        ("a.json", '{"prompt": ["A", "B"], "category": ["x", "y"]}', 'orient="records"'),
        ("a.json", '{"prompt": {"0": "A"}}', 'orient="records"'),
        ("a.json", '{"text": ["A", "B"]}', 'orient="records"'),
        ("a.json", '{"turns": [["A"], ["B"]]}', 'orient="records"'),
        ("a.json", '{"columns": ["id", "prompt"], "data": [["1", "A"]]}', 'orient="records"'),
        ("a.tsv", 'prompt\tid\n"Open\t1\nB\t2\nHe is 6"\t3\n', "line 2, opens a quote that would"),
        ("a.tsv", 'prompt\tid\n"Open\t1\nB\t2\n\t3\n', "line 4, has no text"),
        ("a.csv", "prompt,id,Prompt\nA,1,B\n", "line 1, has 2 columns called `prompt`"),
        ("a.txt", "id,prompt\n1,Hello\n", "line 1, looks like a table's header"),
        ("a.txt", "# Mine\n- prompt: Hello\n", "looks like YAML"),
        ("a.yaml", "- prompt: A\n- body: B\n", "line 2, has no text"),
        ("a.yaml", "- a: [\n", "not valid YAML"),
        ("a.yaml", "- &a [*a]\n", "not valid YAML"),
        pytest.param("a.csv", "turns\n" + '"[""a"",' + "[" * 50_000 + '"', "line 2", id="open"),
        pytest.param("a.csv", "turns\n\"['a'," + "-" * 50_000 + '1]"', "line 2", id="signs"),
        pytest.param(
            "a.jsonl", '{"turns":' + "[" * 900 + "1" + "]" * 900 + "}", "line 1", id="deep"
        ),
    ],
)
def test_a_bad_line_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        list(read_records(tmp_path / name))


def test_a_long_cell_is_not_blamed_on_quotes(tmp_path):
    (tmp_path / "a.csv").write_text("prompt\n" + "a " * 70000)
    with pytest.raises(ValueError, match="line 2, has a cell of over 131,072 characters; use JSON"):
        list(read_records(tmp_path / "a.csv"))


@pytest.mark.parametrize(("header", "rest"), [("prompt\tid", "\t1"), ("prompt", "")])
def test_tsv_keeps_quotes_that_enclose_no_cell(tmp_path, header, rest):
    texts = ['"To be" means what?', '"Open', "B", 'Say "hi" now', '"Last']
    (tmp_path / "a.tsv").write_text("\n".join([header, *(text + rest for text in texts)]))
    assert list(read_records(tmp_path / "a.tsv")) == [chat(("user", text)) for text in texts]


@pytest.mark.parametrize(("name", "value"), [("text", "An answer?"), ("context", {"id": 1})])
def test_a_field_that_is_left_out_is_named(name, value):
    with pytest.warns(UserWarning, match=f"`{name}` is not read"):
        assert record_from({"prompt": "Hi", name: value}, "row 1") == chat(("user", "Hi"))


def test_an_array_on_one_line_streams(tmp_path):
    rows = [{"text": "é\N{PILE OF POO}" * (n % 97 + 1), "ok": False} for n in range(4000)]
    size = (tmp_path / "a.json").write_text(json.dumps(rows))
    tracemalloc.start()
    pairs = zip(read_records(tmp_path / "a.json"), rows, strict=True)
    assert all(record.text == row["text"] for record, row in pairs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size / 5


def test_a_title_above_a_lone_column_is_named(tmp_path):
    (tmp_path / "a.csv").write_text("Question\nprompt\nHello\n")
    with pytest.warns(UserWarning, match="Line 1 is taken for a title"):
        assert list(read_records(tmp_path / "a.csv")) == [chat(("user", "Hello"))]


def test_a_cut_archive_is_named(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINES.encode())[:-12])
    with pytest.raises(ValueError, match="cut short"):
        list(read_records(tmp_path / "a.jsonl.gz"))


@pytest.mark.parametrize(("name", "start"), [("a.txt", "a\n"), ("a.json", '\n{"prompt": "')])
def test_reading_stops_at_the_limit_of_a_record(tmp_path, name, start):
    # The bad byte shows whether reading went on.
    data = start.encode() + b"a" * (MAX_TEXT_CHARACTERS + 200_000) + b"\xff"
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match="line 2, starts a record of over 16,777,216 characters"):
        list(read_records(tmp_path / name))


@pytest.mark.parametrize("spell", [lambda value: value, json.dumps], ids=["objects", "cells"])
def test_tools_their_calls_and_reasoning_are_kept(spell):
    def messages(arguments, result):
        call = {"id": "1", "function": {"name": "add", "arguments": arguments}}
        return [
            {"role": "user", "content": "1 + 2?"},
            {"role": "assistant", "content": "", "tool_calls": [call], "reasoning_content": "Hm"},
            {"role": "tool", "content": result, "tool_call_id": "1", "name": "add"},
        ]

    tools = [{"type": "function", "function": {"name": "add"}}]
    given = {"messages": spell(messages(spell({"a": 1}), spell({"sum": 3}))), "tools": spell(tools)}
    expected = Record(tuple(messages({"a": 1}, '{"sum": 3}')), tools=tuple(tools))
    assert record_from(given, "row 1") == expected
