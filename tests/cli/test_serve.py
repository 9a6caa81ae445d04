"""transformers' real server and OpenAI's real client, on the loopback interface."""

import gc
import os
import re
import shlex
import shutil
import signal
import socket
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from mtp.cli.main import main
from tests import tiny

openai = pytest.importorskip("openai", reason="needs the serve extra")
PAGE = Path(__file__).parents[2] / "docs/walkthrough.md"
QUESTIONS = ["Hi", "Where can I read about bees?", "Why?", "Count to ten, slowly."]


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def while_serving(start, port, ask):
    """Run a server in this process, which saves importing torch, until `ask` has returned."""
    has_stopped = threading.Event()

    def ask_and_stop():
        while not has_stopped.wait(0.05):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
        else:
            pytest.fail("the server never listened")
        try:
            address = f"http://127.0.0.1:{port}/v1"
            with openai.OpenAI(base_url=address, api_key="unused", max_retries=0) as client:
                return ask(client)
        finally:
            os.kill(os.getpid(), signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(ask_and_stop)
        try:
            with pytest.raises(SystemExit, match="0"):
                start()
        finally:
            has_stopped.set()
            signal.signal(signal.SIGTERM, before)
            gc.unfreeze()
        return result.result()


def interview(client):
    """Return all that a client can tell of a server's answers."""
    (name,) = (model.id for model in client.models.list())

    def create(question, **options):
        messages = [{"role": "user", "content": question}]
        return client.chat.completions.create(model=name, messages=messages, **options)

    def whole(question, **options):
        reply = create(question, **options)
        return reply.choices[0].message.content, reply.choices[0].finish_reason, reply.usage

    def stream(question, **options):
        *chunks, last = create(
            question, stream=True, stream_options={"include_usage": True}, **options
        )
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return text, chunks[-1].choices[0].finish_reason, last.usage

    text = whole("Hi", max_tokens=24)[0]
    stop = next(character for character in text[3:-1] if character.isascii())
    sampling = {"temperature": 1.5, "extra_body": {"generation_config": '{"do_sample": true}'}}
    seen = {
        (form.__name__, case): form("Hi", max_tokens=24, **options)
        for form in (whole, stream)
        for case, options in {
            "cut": {},
            "stop": {"stop": [stop]},
            "biased": {"frequency_penalty": 0.5, "logit_bias": {"70": 2.0}},
            "sampled": {"seed": 1, **sampling},
        }.items()
    }
    seen["text"] = client.completions.create(model=name, prompt="Once", max_tokens=9).choices
    with ThreadPoolExecutor(len(QUESTIONS)) as pool:
        with create("Hi", stream=True, max_tokens=900) as abandoned:
            next(chunk for chunk in abandoned if chunk.choices[0].delta.content)
            answers = pool.map(lambda question: stream(question, max_tokens=16), QUESTIONS)
        seen["beside a client that hangs up"] = list(answers)
    for wrong in ({"model": "./another"}, {"messages": [{"role": "user", "content": "x" * 2000}]}):
        with pytest.raises(openai.BadRequestError):
            client.chat.completions.create(**{"model": name, "messages": []} | wrong)
    return name, seen


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_walk_through_ends_in_a_server_that_drafts_and_answers_as_the_plain_one(
    guessable, tmp_path, monkeypatch, capfd
):
    pytest.importorskip("peft")
    from transformers.cli.serve import Serve

    # A folder under the real model's name stands in for it, and training is cut short.
    monkeypatch.chdir(tmp_path)
    shutil.copytree(guessable[0], tiny.REAL_MODEL)
    shutil.copytree(guessable[2], f"{tiny.REAL_MODEL}/mtp_head")
    page = PAGE.read_text().replace("8000", str(port := free_port()))
    page = page.replace("--minutes 5", "--tokens 1000 --epochs 1")
    tune, ask = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    *steps, serve = (shlex.split(line)[1:] for line in re.findall(r"^mtp .*", page, re.MULTILINE))
    exec(tune, {})
    assert [(words[0], main(words)) for words in steps] == [
        ("train", 0),
        ("bundle", 0),
        ("eval", 0),
    ]

    def follow_the_page(client):
        exec(ask, names := {})
        return names["reply"].usage.completion_tokens, interview(client)

    count, ours = while_serving(lambda: main([*serve, "--tree-size", "3"]), port, follow_the_page)
    log = re.findall(r"mtp: (\d+) tokens in (\d+) passes", capfd.readouterr().err)
    assert count == int(log[0][0]) == 24
    assert sum(int(passes) for _, passes in log) < 0.8 * sum(int(tokens) for tokens, _ in log)
    assert not list((tmp_path / "temp").glob("mtp-serve-*"))

    plain = {
        "device": "cpu",
        "dtype": "float32",
        "host": "127.0.0.1",
        "port": (port := free_port()),
    }
    assert ours == while_serving(lambda: Serve("librarian", **plain), port, interview)
    assert [ours[1]["stream", case][1] for case in ("cut", "stop")] == ["length", "stop"]


@pytest.fixture
def started(monkeypatch):
    """Stand in for the server, and note what it is given."""
    seen = {}

    def serve(name, **options):
        links = {path.name for path in Path(name).iterdir() if path.is_symlink()}
        seen.update(options, name=name, links=links, config=Path(name, "config.json").read_text())

    monkeypatch.setattr("mtp.cli.server.Serve", serve)
    return seen


def test_it_links_the_weights_keeps_to_the_loopback_and_serves_16_bits(
    guessable, started, tmp_path
):
    model, port = tmp_path / "my-model", ["--port", str(free_port())]
    tiny.load_base(guessable[0]).bfloat16().save_pretrained(model)
    tiny.byte_tokenizer().save_pretrained(model)
    assert main(["serve", str(model), *guessable[1:], *port]) == 0
    assert started["links"] == {"model.safetensors"}
    assert [started[key] for key in ("name", "host", "dtype")] == [
        "my-model",
        "127.0.0.1",
        "bfloat16",
    ]
    assert main(["serve", *guessable, *port, "--name", "owner/name"]) == 0
    assert (started["name"], started["dtype"]) == ("owner/name", "float32")


def test_head_none_and_threads_reach_the_models_process(guessable, monkeypatch):
    seen = {}

    def serve(name, **_):
        seen.update(os.environ, hook=Path(name, "custom_generate/generate.py").read_text())

    monkeypatch.setattr("mtp.cli.server.Serve", serve)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.setenv(name, "1000")
    threads = str(torch.get_num_threads())
    words = ["--head", "none", "--threads", threads, "--port", str(free_port())]
    assert main(["serve", guessable[0], *words]) == 0
    assert "Served(None, " in seen["hook"]
    assert seen["OMP_NUM_THREADS"] == seen["MKL_NUM_THREADS"] == threads


def test_a_closed_terminal_leaves_no_folder(guessable, tmp_path, monkeypatch):
    def serve(name, **_):
        assert name == Path(guessable[0]).name
        assert callable(signal.getsignal(signal.SIGHUP))
        signal.raise_signal(signal.SIGHUP)

    monkeypatch.setattr("mtp.cli.server.Serve", serve)
    monkeypatch.chdir(Path(guessable[0]).parent)
    model, port = f"./{Path(guessable[0]).name}/", str(free_port())
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    try:
        with pytest.raises(SystemExit, match="0"):
            main(["serve", model, *guessable[1:], "--port", port])
    finally:
        signal.signal(signal.SIGHUP, before)
    assert not list((tmp_path / "temp").glob("mtp-serve-*"))


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json", "processor_config.json"])
def test_a_model_with_code_of_its_own_needs_trust(guessable, started, tmp_path, capsys, file):
    model = shutil.copytree(guessable[0], tmp_path / "model")
    (model / "processor_config.json").write_text("{}")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    tiny.edit_json(model / file, auto_map={"AutoProcessor": "own.Own"})
    tiny.edit_json(model / "config.json", architectures=["OwnForCausalLM"])
    command = ["serve", str(model), *guessable[1:], "--port", str(free_port())]
    assert main(command) == 1
    assert f"auto_map in {file}" in capsys.readouterr().err
    assert not started
    assert not (tmp_path / "ran").exists()
    assert main([*command, "--trust-remote-code"]) == 0
    assert "OwnForCausalLM" not in started["config"]


def test_a_taken_port_and_a_wrong_head_are_named_before_the_server_starts(
    guessable, started, capsys
):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", *guessable, "--port", str(taken.getsockname()[1])]) == 1
    assert "another --host or --port" in capsys.readouterr().err
    assert main(["serve", guessable[0], "--head", guessable[0], "--port", str(free_port())]) == 1
    assert "has no MTP head" in capsys.readouterr().err
    assert not started
