import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.request import ProxyHandler, build_opener

import openai
from prometheus_client.parser import text_string_to_metric_families

from mtp.vllm_plugin import speculative_config
from tests.vllm_plugin.engine import cpu_build_only, process_group, prompts
from tests.vllm_plugin.planted import Reference


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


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


@cpu_build_only
def test_concurrent_openai_requests_and_the_metrics(ernie, tmp_path):
    port, output = free_port(), tmp_path / "output"
    url, requests = f"http://127.0.0.1:{port}", prompts(9, 20, 33, 14, 5, 27)
    command = [
        *(sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model", str(ernie.base)),
        *("--speculative-config", json.dumps(speculative_config(str(ernie.base), ernie.head))),
        *("--host", "127.0.0.1", "--port", str(port), "--dtype", "float32", "--enforce-eager"),
        *("--gpu-memory-utilization", "0.1", "--kv-cache-memory-bytes", str(32 << 20)),
    ]
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", http_client=direct)

    def complete(prompt):
        extra = {"ignore_eos": True, "return_token_ids": True}
        response = client.completions.create(
            model=str(ernie.base), prompt=prompt, temperature=0, max_tokens=32, extra_body=extra
        )
        return response.choices[0].token_ids

    with process_group(command, output) as process, ThreadPoolExecutor(len(requests)) as pool:
        wait_until_up(process, url, output)
        answers = list(zip(requests, pool.map(complete, requests), strict=True))
        families = text_string_to_metric_families(fetch(f"{url}/metrics"))
        samples = [sample for family in families for sample in family.samples]

    def counts(name):
        return [s.value for s in samples if s.name == f"vllm:spec_decode_num_{name}_total"]

    reference = Reference(ernie)
    assert all(tokens == reference.greedy(prompt, tokens) for prompt, tokens in answers)
    passes = sum(len(reference.passes(prompt, tokens, 3)) - 1 for prompt, tokens in answers)
    assert counts("drafts") == [passes]
    first, second, third = counts("accepted_tokens_per_pos")
    assert passes > first > second > third > 0
    assert counts("accepted_tokens") == [first + second + third]
    assert first > 0.4 * passes
    assert output.read_text().count("fused-mtp head is active") == 1
