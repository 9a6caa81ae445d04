import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, build_opener

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families
from torch.testing import assert_close

from mtp.cli.main import main
from mtp.vllm_plugin import speculative_config
from tests.server.client import free_port
from tests.tiny import load_base
from tests.train.runs import stored_texts, write_lines
from tests.vllm_plugin.engine import cpu_build_only, process_group, prompts
from tests.vllm_plugin.planted import Reference


def fetch(url):
    with build_opener(ProxyHandler({})).open(url, timeout=10) as response:
        return response.read().decode()


def wait_until_up(process, url, output):
    deadline = time.monotonic() + 400
    while process.poll() is None and time.monotonic() < deadline:
        try:
            return fetch(f"{url}/health")
        except OSError:
            time.sleep(0.5)
    raise AssertionError(f"the server did not start:\n{output.read_text()}")


@pytest.fixture(scope="module")
def server(ernie, tmp_path_factory):
    """Give a running server's URL, and the file of its output."""
    port, output = free_port(), tmp_path_factory.mktemp("server") / "output"
    command = [
        *(sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", str(ernie.base)),
        *("--speculative-config", json.dumps(speculative_config(str(ernie.base), None, 3))),
        *("--host", "127.0.0.1", "--port", str(port), "--dtype", "float32"),
        *("--gpu-memory-utilization", "0.1", "--kv-cache-memory-bytes", str(32 << 20)),
    ]
    # Dynamo traces the target, as by default, but this leaves out minutes of C++ compilation.
    with process_group(command, output, VLLM_CPU_CI_ENV="1") as process:
        wait_until_up(process, url := f"http://127.0.0.1:{port}", output)
        yield url, output


def metrics(url):
    families = text_string_to_metric_families(fetch(f"{url}/metrics"))
    return [sample for family in families for sample in family.samples]


@cpu_build_only
def test_concurrent_openai_requests_and_the_metrics(ernie, server):
    (url, output), requests = server, prompts(9, 20, 33, 14, 5, 27)
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", http_client=direct)

    def complete(prompt):
        extra = {"ignore_eos": True, "return_token_ids": True}
        response = client.completions.create(
            model=str(ernie.base), prompt=prompt, temperature=0, max_tokens=32, extra_body=extra
        )
        return response.choices[0].token_ids

    before = metrics(url)
    with ThreadPoolExecutor(len(requests)) as pool:
        answers = list(zip(requests, pool.map(complete, requests), strict=True))
    after = metrics(url)

    def counts(name):
        name = f"vllm:spec_decode_num_{name}_total"
        old, new = ([s.value for s in samples if s.name == name] for samples in (before, after))
        return [now - then for then, now in zip(old, new, strict=True)]

    reference = Reference(ernie)
    assert all(tokens == reference.greedy(prompt, tokens) for prompt, tokens in answers)
    passes = sum(len(reference.passes(prompt, tokens, 3)) - 1 for prompt, tokens in answers)
    assert counts("drafts") == [passes]
    first, second, third = counts("accepted_tokens_per_pos")
    assert passes > first > second > third > 0
    assert counts("accepted_tokens") == [first + second + third]
    assert first > 0.4 * passes
    assert output.read_text().count("fused-mtp head is active") == 1
    assert "Send only temperature 0" in output.read_text()
    assert "cpu backend, the head alone (lookup needs vLLM 0.35)" in output.read_text()


@cpu_build_only
def test_the_server_writes_a_corpus(ernie, server, tmp_path):
    train = ["train", str(ernie.base), "--server", f"{server[0]}/v1", "--epochs", "1"]
    data = write_lines(tmp_path / "data.jsonl", [{"prompt": f"Why {n}?"} for n in range(3)])
    assert main([*train, "--out", str(tmp_path / "answers"), "--data", data]) == 0
    base, texts = load_base(ernie.base), stored_texts(tmp_path / "answers")
    assert len(texts) == 3
    for text in texts:
        prompt, answer = text.tokens[~text.written].tolist(), text.tokens[text.written].tolist()
        assert answer == Reference(ernie).greedy(prompt, answer)
        assert len(answer) == 256 or answer[-1] == 2
        states = base.model(text.tokens[None]).last_hidden_state[0]
        assert_close(text.hidden, states, atol=1e-3, rtol=2**-7)

    # These are sampled, at temperatures that this build gets wrong, so only their form is checked.
    assert main([*train, "--out", str(tmp_path / "scripts"), "--tokens", "1000"]) == 0
    texts = stored_texts(tmp_path / "scripts")
    assert [len(text.tokens) for text in texts] == [192] * 6
    assert sum(int(text.written.sum()) for text in texts) > 400
