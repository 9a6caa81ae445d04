import io
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from transformers import PreTrainedTokenizerBase

from mtp.cli.answer import encode_prompt
from mtp.cli.main import main
from tests import tiny


@pytest.fixture
def model(tmp_path):
    tiny.guessable_model()[0].save_pretrained(tmp_path / "model")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(
        [sys.executable, *arguments], capture_output=True, text=True, env=environment, check=False
    )


def test_help_imports_no_torch():
    done = python("-X", "importtime", "-m", "mtp", "--help")
    assert done.returncode == 0
    assert "generate" in done.stdout
    assert "mtp.cli" in done.stderr
    assert "torch" not in done.stderr


def test_train_and_then_generate(model, tmp_path, capsys):
    head = str(tmp_path / "head")
    assert main(["train", model, "--out", head, "--tokens", "1000", "--epochs", "1"]) == 0
    assert f"--head {head}" in capsys.readouterr().out
    assert main(["generate", model, "a\udcff", "--head", head]) == 1
    assert "not valid UTF-8" in capsys.readouterr().err
    command = ["generate", model, "Hi", "--head", head, "--max-new-tokens", "12"]
    assert main([*command, "--compare", "--device", "cpu"]) == 0
    tokenizer = tiny.byte_tokenizer()
    prompt = encode_prompt(tokenizer, "Hi")
    new = tiny.load_base(model).generate(prompt, max_new_tokens=12)[0, prompt.shape[1] :]
    out, notes = capsys.readouterr()
    assert out == 2 * (tokenizer.decode(new, skip_special_tokens=True) + "\n")
    assert "The texts are equal" in notes
    assert re.search(r"12 tokens, .* The model ran \d+ times in place of 12|No draft was", notes)
    assert "per pass; drafter: MTP head, on fused-mtp's CPU kernels" in notes


def test_expected_failures_are_one_line(model, tmp_path, capsys):
    for arguments, message in [
        ([model, "Hi", "--head", model], "mtp train"),
        (["./no/such/folder", "Hi"], "neither a folder nor a hub model"),
        ([str(tmp_path), "Hi"], "can't load"),
        ([model, "Hi", "--head", "./no/such/head"], "no/such/head"),
        ([model, "Hi", "--device", "abacus"], "--device cpu"),
    ]:
        capsys.readouterr()
        assert main(["generate", *arguments]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line


def test_no_network_is_one_line(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert main(["generate", tiny.REAL_MODEL, "Hi"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "the hub can't be reached" in line


@pytest.mark.parametrize(
    "words",
    [
        ["--num-draft-tokens", "1000000000"],
        ["--tree-size", "256"],
        ["--temperature", "1e-45"],
        ["--temperature", "1e39"],
        ["--repetition-penalty", "1e-45"],
    ],
)
def test_a_number_past_its_limit_is_refused_before_the_model_loads(words, capsys):
    with pytest.raises(SystemExit):
        main(["generate", "./no model", "Hi", *words])
    assert re.search(r"expected .* from \S+ to \d", capsys.readouterr().err)


def test_the_limits_themselves_work(guessable):
    for words in (
        ["--temperature", "1e-30", "--repetition-penalty", "1e-3"],
        ["--temperature", "1e30", "--repetition-penalty", "1e3", "--top-k", "9" * 30],
        ["--num-draft-tokens", "1024"],
    ):
        assert (
            main(["generate", *guessable, "Hi", "--max-new-tokens", "6", "--compare", *words]) == 0
        )


def test_endless_input_is_refused_and_a_long_one_is_not_all_tokenised(
    guessable, monkeypatch, capsys
):
    class Endless(io.RawIOBase):
        def read(self, size):
            return b"y" * size

    monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=Endless()))
    assert main(["generate", "./no model", "-"]) == 1
    assert "over 16,777,216 characters" in capsys.readouterr().err

    lengths, encode = [], PreTrainedTokenizerBase.encode
    monkeypatch.setattr(
        PreTrainedTokenizerBase,
        "encode",
        lambda self, text, **options: lengths.append(len(text)) or encode(self, text, **options),
    )
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"y" * 2**22)))
    assert main(["generate", *guessable, "-"]) == 1
    assert "over 1023 tokens" in capsys.readouterr().err
    assert 0 < sum(lengths) < 2**15


def test_version(capsys, monkeypatch):
    monkeypatch.setattr("mtp.cli.main.version", {"fused-mtp": "1.2.3"}.get)
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == "fused-mtp 1.2.3\n"


@pytest.mark.parametrize("words", ["generate M Hi", "chat M", "eval M", "bundle M --out new"])
def test_a_command_says_what_it_does_before_it_imports_torch(words):
    code = "import os, sys; from mtp.cli.main import main\n"
    code += "sys.addaudithook(lambda e, a: e == 'import' and a[0] == 'torch' and os._exit(7))\n"
    command = [sys.executable, "-c", code + "main()", *words.split()]
    done = subprocess.run(command, input="", capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (7, "", "Loading M...\n")


def test_importing_the_libraries_leaves_the_collector_on_and_the_exit_quiet():
    code = (
        "import gc; from mtp.cli.starting import *; import_libraries(None); print(gc.isenabled())"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.stdout, "leaked" in done.stderr) == ("True\n", False)
