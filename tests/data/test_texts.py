import gzip

import pytest

from mtp.data.files import read_texts

LINES = '{"id": "x1", "text": "café"}\n\n{"messages": [{"role": "user", "content": "tea"}]}\n'


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", LINES.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.json", '[\n "café",\n {"Turns": ["tea"]}\n]'.encode()),
    ],
)
def test_json(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert list(read_texts(tmp_path / name)) == ["café", "tea"]


def test_plain_text_keeps_its_lines(tmp_path):
    (tmp_path / "a.txt").write_bytes("é\r\n".encode("utf-16") + "é\r\n".encode("utf-16-le") * 2500)
    assert "".join(read_texts(tmp_path / "a.txt")) == "é\n" * 2501


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": }\n', "line 2, is not valid JSON"),
        ("a.jsonl", b'{"body": "a"}', "one of these keys: text"),
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", "a\ncafé au lait".encode("cp1252"), "line 2, is not Unicode"),
        ("a.parquet", b"PAR1\x15\x00\x15", "binary file"),
    ],
)
def test_refusals(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        list(read_texts(tmp_path / name))


@pytest.mark.parametrize("name", ["a.txt", "a.json"])
def test_a_long_text_comes_in_pieces(tmp_path, name):
    text = "some words " * 30_000
    (tmp_path / name).write_text(text if name == "a.txt" else f'"{text}"')
    pieces = list(read_texts(tmp_path / name))
    assert "".join(pieces) == text
    assert max(map(len, pieces)) <= 2**16
