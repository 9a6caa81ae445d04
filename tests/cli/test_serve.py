"""`mtp serve` as a command: how it starts and ends. tests/server has its API."""

import os
import re
import runpy
import shlex
import shutil
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from mtp.cli.main import main
from mtp.engine.engine import Engine
from tests import drafters, tiny
from tests.gguf_files import write_gguf
from tests.server.client import HI, Client, free_port, is_listening, until
from tests.siblings import save, siblings

pytest.importorskip("prometheus_client", reason="needs the serve extra")
ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("gc.collect", lambda: 0)  # It would take most of each start.


def while_serving(words, ask, port=None):
    """Run the command in this process, which saves importing torch, and end it with SIGTERM."""
    port, has_ended = port or free_port(), threading.Event()

    def ask_and_stop():
        until(lambda: has_ended.is_set() or is_listening(port))
        try:
            (model,) = (client := Client(port, "")).openai.models.list()
            client.name = model.id
            return ask(client)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(ask_and_stop)
        try:
            assert main(["serve", *map(str, words), "--port", str(port)]) == 0
        finally:
            has_ended.set()
            result.exception()
            signal.signal(signal.SIGTERM, before)
    return result.result()


def generated(capsys, *words):
    capsys.readouterr()
    assert main(["generate", str(words[0]), "Hi", *words[1:], "--max-new-tokens", "12"]) == 0
    return capsys.readouterr().out.removesuffix("\n")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_walk_through_ends_in_a_server_that_drafts(guessable, tmp_path, monkeypatch, capsys):
    pytest.importorskip("peft")
    # A folder under the real model's name stands in for it, and training is cut short.
    monkeypatch.chdir(tmp_path)
    shutil.copytree(guessable[0], tiny.REAL_MODEL)
    shutil.copytree(guessable[2], f"{tiny.REAL_MODEL}/mtp_head")
    page = (ROOT / "docs/walkthrough.md").read_text().replace("8000", str(port := free_port()))
    page = page.replace("--minutes 5", "--tokens 1000 --epochs 1")
    (ask,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    *steps, serve = (shlex.split(line)[1:] for line in re.findall(r"^mtp .*", page, re.MULTILINE))
    (script,) = re.findall(r"^python (.*)", page, re.MULTILINE)
    runpy.run_path(str(ROOT / "examples" / script))
    assert [(words[0], main(words)) for words in steps] == [
        ("train", 0),
        ("bundle", 0),
        ("eval", 0),
    ]

    def follow_the_page(client):
        exec(ask, names := {})
        return names["reply"].usage.completion_tokens, client.say()

    expected = generated(capsys, "librarian")
    assert while_serving([*serve[1:], "--tree-size", 3], follow_the_page, port) == (24, expected)
    log = re.findall(r"mtp: (\d+) tokens in (\d+) passes", capsys.readouterr().err)
    assert sum(int(passes) for _, passes in log) < 0.8 * sum(int(tokens) for tokens, _ in log)


@pytest.mark.parametrize("kind", ["gguf", "--quantize int4", "16 bits", "--dtype bfloat16"])
def test_it_loads_as_the_other_commands_do(guessable, tmp_path, capsys, kind):
    base, words = tiny.load_base(guessable[0]), [guessable[0], *kind.split()]
    if kind == "gguf":
        words = [tmp_path / "model.gguf"]
        write_gguf(words[0], base, "Q4_0")
    elif kind == "16 bits":
        words = [shutil.copytree(guessable[0], tmp_path / "narrow")]
        base.bfloat16().save_pretrained(words[0])
    expected = generated(capsys, *words, "--device", "cpu", "--raw")

    def ask(client):
        return client.name, client.complete("Hi").choices[0].text

    assert while_serving([*words, "--device", "cpu"], ask) == (Path(words[0]).name, expected)
    notes = capsys.readouterr().err
    assert ("has no MTP head" in notes, "runs on fused-mtp's kernels" in notes) == (True, True)


def test_it_writes_a_corpus_for_training(guessable, tmp_path):
    def train(_):
        words = ["--out", tmp_path, "--tokens", 1000, "--epochs", 1]
        server = ["--server", f"http://127.0.0.1:{port}/v1"]
        return main(["train", *map(str, [guessable[0], *words, *server])])

    port = free_port()
    assert while_serving(guessable, train, port) == 0
    assert (tmp_path / "model.safetensors").is_file()


@pytest.mark.usefixtures("threads")
def test_the_name_head_none_and_threads(guessable, monkeypatch, capsys):
    monkeypatch.chdir(Path(guessable[0]).parents[1])
    relative = "/".join(Path(guessable[0]).parts[-2:])

    def ask(client):
        client.say(max_tokens=30)
        return client.openai.models.retrieve(client.name).id, client.metric("mtp_passes_total")

    words = [f"./{relative}/", "--head", "none", "--no-lookup", "--threads", 2]
    assert while_serving(words, ask) == (relative, 30)
    assert (torch.get_num_threads(), "warning" in capsys.readouterr().err) == (2, False)
    name, passes = while_serving([*guessable, "--name", "a name", "--tree-size", 3], ask)
    assert (name, passes < 30) == ("a name", True)


def test_sigterm_ends_an_answer_that_outlasts_its_grace(guessable, monkeypatch):
    monkeypatch.setattr("mtp.server.server.GRACE_SECONDS", 0)

    def ask(client):
        monkeypatch.setattr(Engine, "step", lambda _: [])
        connection = client.send("/v1/chat/completions", {"messages": HI, "stream": True})
        with connection.getresponse() as stream:
            os.kill(os.getpid(), signal.SIGTERM)
            return stream.read().decode()

    assert "the server is shutting down" in while_serving(guessable, ask)


def test_a_models_own_code_runs_only_on_request(guessable, tmp_path, capsys):
    model, ran = shutil.copytree(guessable[0], tmp_path / "model"), tmp_path / "ran"
    code = "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n"
    (model / "own.py").write_text(f"{code}open({str(ran)!r}, 'w').close()")
    (model / "custom_generate").mkdir()
    hook = f"open({str(ran)!r}, 'w').close()\ndef generate(*args, **kwargs): 1 / 0"
    (model / "custom_generate/generate.py").write_text(hook)
    tiny.edit_json(model / "config.json", auto_map={"AutoModelForCausalLM": "own.Own"})

    def ask(client):
        return client.say(extra_body={"generation_config": {"num_beams": 2}})

    text = while_serving([model, *guessable[1:]], ask)
    assert not ran.exists()
    assert while_serving([model, *guessable[1:], "--trust-remote-code"], ask) == text
    assert ran.exists()
    assert "custom_generate gives way" in capsys.readouterr().err


def test_a_taken_port_a_wrong_head_and_an_empty_key_end_it_before_it_listens(
    guessable, capsys, monkeypatch
):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", *guessable, "--port", str(taken.getsockname()[1])]) == 1
    assert "another --host or --port" in capsys.readouterr().err
    assert main(["serve", guessable[0], "--head", guessable[0], "--port", str(free_port())]) == 1
    assert "has no MTP head" in capsys.readouterr().err
    monkeypatch.setenv("MTP_API_KEY", "")
    with pytest.raises(SystemExit, match="2"):
        main(["serve", *guessable])
    assert "--api-key" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["smaller", "eagle3", "dflash", "dspark"])
def test_other_kinds_draft_and_are_counted(tmp_path, capsys, kind):
    large, head = save(drafters.base_model(), tmp_path / "large"), tmp_path / "head"
    save(siblings()[1], head) if kind == "smaller" else drafters.save_drafter(head, kind)
    words = [large, "--head", head, "--device", "cpu", "--tree-size", 4]
    text, metrics = while_serving(
        words, lambda client: (client.say(temperature=0), client.http("/metrics").text)
    )
    assert text == generated(capsys, large, "--head", "none", "--device", "cpu")
    assert float(re.search(r'mtp_drafted_tokens_total{source="head"} (\S+)', metrics)[1]) > 0
