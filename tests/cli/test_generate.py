import io
import json
import os

import pytest

from mtp.cli.main import main
from tests import tiny


@pytest.fixture
def answer(guessable, capsys):
    def run(*words):
        assert main(["generate", *guessable, "--max-new-tokens", "12", "--json", *words]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def continued(model, text, **options):
    ids = tiny.byte_tokenizer()(text, return_tensors="pt").input_ids
    new = tiny.load_base(model).generate(ids, max_new_tokens=12, **options)[0, ids.shape[1] :]
    return ids.shape[1], new.tolist()


@pytest.mark.parametrize(
    ("words", "data", "sent"),
    [
        (["Hi", "--system", "Be kind"], b"", "<turn>sBe kind</s><turn>uHi</s><turn>a"),
        (["--raw", "Once upon"], b"", "Once upon"),
        ([], "Café\r\nnow\r\n".encode("utf-8-sig"), "<turn>uCafé\nnow</s><turn>a"),
        (["-", "--raw"], "Café".encode("utf-16"), "Café"),
    ],
    ids=["system", "raw", "standard input", "dash"],
)
def test_prompts(guessable, answer, monkeypatch, words, data, sent):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    out = answer(*words)
    assert (out["prompt_tokens"], out["token_ids"]) == continued(guessable[0], sent)
    assert out["text"] == tiny.byte_tokenizer().decode(out["token_ids"], skip_special_tokens=True)
    assert out["stats"]["tokens_per_pass"] == 12 / out["stats"]["passes"]


def test_sampling(guessable, answer):
    greedy, hot = answer("Hi")["token_ids"], ["Hi", "--temperature", "3"]
    first = answer(*hot, "--compare")
    assert first["plain"]["token_ids"] == first["token_ids"]
    assert answer(*hot, "--seed", str(first["seed"]))["token_ids"] == first["token_ids"]
    assert answer(*hot, "--seed", "1")["token_ids"] != answer(*hot, "--seed", "2")["token_ids"]
    for narrow in (["--top-k", "1"], ["--top-p", "0"], ["--min-p", "1"], ["--temperature", "0"]):
        assert answer(*hot, *narrow)["token_ids"] == greedy
    _, penalised = continued(guessable[0], "<turn>uHi</s><turn>a", repetition_penalty=0.3)
    assert answer("Hi", "--repetition-penalty", "0.3")["token_ids"] == penalised != greedy


def test_stop_strings(answer):
    text = answer("Hi")["text"]
    stop = next(character for character in text[2:-1] if character.isascii())
    out = answer("Hi", "--stop", stop, "--compare")
    assert (out["text"], out["equal"]) == (text[: text.index(stop) + 1], True)


@pytest.mark.parametrize(
    ("words", "data", "message"),
    [
        ([], b"\n", "there is no prompt"),
        ([], b"caf\xe9s", "not valid UTF-8"),
        (["Hi", "--raw", "--system", "Be kind"], b"", "put its text in the prompt"),
    ],
)
def test_refusals(guessable, monkeypatch, capsys, words, data, message):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    assert main(["generate", *guessable, *words]) == 1
    assert message in capsys.readouterr().err


def test_a_stored_way_of_decoding_is_overridden(opinionated, answer, capsys):
    words = ["Hi", "--max-new-tokens", "12", "--json", "--compare"]
    assert main(["generate", *opinionated, *words]) == 0
    assert json.loads(capsys.readouterr().out)["token_ids"] == answer("Hi")["token_ids"]


@pytest.mark.filterwarnings("always:Standard input")
@pytest.mark.parametrize("kind", ["open pipe", "closed pipe", "file"])
@pytest.mark.parametrize("data", ["", "A text"])
def test_input_beside_a_prompt_is_named_and_left(
    guessable, monkeypatch, capsys, tmp_path, kind, data
):
    path = tmp_path / "input"
    path.touch()
    ends = [os.open(path, m) for m in (os.O_RDONLY, os.O_WRONLY)] if kind == "file" else os.pipe()
    with os.fdopen(ends[0]) as reader, os.fdopen(ends[1], "w") as writer:
        print(data, end="", file=writer, flush=True)
        if kind != "open pipe":
            writer.close()
        monkeypatch.setattr("sys.stdin", reader)
        assert main(["generate", *guessable, "Hi", "--max-new-tokens", "1"]) == 0
        assert ("Standard input is not read" in capsys.readouterr().err) == bool(data)
        writer.close()
        assert reader.read() == data


def test_a_tree_or_a_chain_of_a_given_size(guessable, answer, capsys):
    tree, chain = (
        answer("Hi", flag, "6", "--no-lookup") for flag in ("--tree-size", "--num-draft-tokens")
    )
    assert tree["token_ids"] == chain["token_ids"]
    assert answer("Hi", "--tree-size", "0")["stats"]["passes"] == 12 > tree["stats"]["passes"]
    assert tree["stats"]["drafted"] != chain["stats"]["drafted"]
    with pytest.raises(SystemExit):
        main(["generate", *guessable, "Hi", "--tree-size", "2", "--num-draft-tokens", "2"])
    assert "not allowed with" in capsys.readouterr().err
