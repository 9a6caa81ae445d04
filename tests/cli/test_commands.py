import io
import os
import subprocess
import sys

import pytest
import torch
from rich.console import Console

from mtp.cli.answer import ColourStreamer, encode_prompt
from mtp.cli.main import main
from tests import tiny


@pytest.fixture
def model(tmp_path):
    tiny.guessable_model()[0].save_pretrained(tmp_path / "model")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "model")
    return str(tmp_path / "model")


def python(*arguments, **environment):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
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
    assert "per pass; drafted with the compiled kernels on cpu" in notes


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


def test_no_network_is_one_line(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = python("-m", "mtp", "generate", tiny.REAL_MODEL, "Hi", **offline)
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "the hub can't be reached" in line


def test_colours_drafts_and_never_splits_a_character_or_steers_the_terminal():
    tokenizer, screen = tiny.byte_tokenizer(), io.StringIO()
    streamer = ColourStreamer(tokenizer, Console(file=screen, force_terminal=True, no_color=False))
    for text in ("prompt", "a", "bé", "\x1b"):
        streamer.put(torch.tensor([tokenizer.encode(text)]))
    streamer.end()
    assert screen.getvalue() == "a\x1b[32mb\x1b[0mé\N{REPLACEMENT CHARACTER}\n"
