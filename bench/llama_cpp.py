"""`mtp eval` with llama.cpp as one more peer: the same token ids, precision and threads.

llama-server runs on the loopback interface for as long as this script does.
"""

import argparse
import json
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path

import torch

from mtp.cli.eval import add_options
from mtp.cli.evaluation import Evaluation
from mtp.cli.options import generate_options
from mtp.evaluate.methods import Method, Trial
from mtp.evaluate.names import MethodName

LOOPBACK = "127.0.0.1"
START_SECONDS = 300


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    add = parser.add_argument_group("llama.cpp").add_argument
    add("--gguf", type=Path, required=True, help="the model in fp32; written if it doesn't exist")
    add("--llama-bin", metavar="FOLDER", help="holds llama-server (default: the PATH)")
    add("--server-args", type=shlex.split, default=[], help='more, as --server-args="-fa on"')
    parser.set_defaults(methods=[MethodName("plain"), MethodName("ours")], device="cpu")
    arguments = parser.parse_args()
    is_fp32 = arguments.dtype in (None, "float32") and not arguments.load_in_4bit
    is_greedy = not (generate_options(arguments)["do_sample"] or arguments.repetition_penalty)
    if not (is_fp32 and is_greedy and arguments.batch_size == 1 and arguments.device == "cpu"):
        parser.error("this compares greedy decoding of one prompt at a time, in fp32 on a CPU")
    arguments.server = shutil.which("llama-server", path=arguments.llama_bin)
    if arguments.server is None:
        parser.error("there is no llama-server; install llama.cpp, or give --llama-bin")
    if not arguments.gguf.exists() and find_spec("gguf") is None:
        parser.error("writing the GGUF file needs gguf; install fused-mtp with its `gguf` extra")
    return arguments


def request(port, path, body=None):
    with closing(HTTPConnection(LOOPBACK, port)) as connection:
        data = body and json.dumps(body)
        headers = {"Content-Type": "application/json"}
        connection.request("POST" if body else "GET", path, data, headers)
        response = connection.getresponse()
        answer = json.loads(response.read())
    if response.status != 200:
        raise ConnectionError(f"llama-server answered {response.status}: {answer}")
    return answer


@contextmanager
def serving(command):
    """Start llama-server, and yield its port once it is ready."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [*command, "--host", LOOPBACK, "--port", str(port)]
        with subprocess.Popen(command, stdout=log, stderr=log) as server:
            try:
                deadline = time.monotonic() + START_SECONDS
                while not is_ready(port):
                    if server.poll() is not None or time.monotonic() > deadline:
                        log.seek(0)
                        raise OSError(f"llama-server didn't start:\n{log.read()[-2000:]}")
                    time.sleep(0.2)
                yield port
            finally:
                server.terminate()


def is_ready(port):
    with suppress(ConnectionError):
        return request(port, "/health")["status"] == "ok"
    return False


def llama_cpp(port):
    def decode(rows, options):
        body = {"prompt": rows[0], "n_predict": options["max_new_tokens"], "return_tokens": True}
        body |= {"temperature": 0, "top_k": 1, "samplers": ["top_k"], "cache_prompt": False}
        start = time.perf_counter()
        answer = request(port, "/completion", body)
        seconds, timings = time.perf_counter() - start, answer["timings"]
        passes = len(answer["tokens"]) - timings.get("draft_n_accepted", 0)
        return Trial([answer["tokens"]], seconds, timings["prompt_ms"] / 1000, passes)

    return Method(MethodName("llama.cpp"), decode)


def main():
    arguments = parse_arguments()
    evaluation = Evaluation(arguments)
    if not arguments.gguf.exists():
        from bench.gguf_file import write_gguf

        write_gguf(evaluation.base, evaluation.tokenizer, arguments.gguf)
    threads = str(torch.get_num_threads())
    settings = ["--threads", threads, "--threads-batch", threads, "--parallel", "1"]
    settings += ["--device", "none", "--cache-type-k", "f32", "--cache-type-v", "f32"]
    settings += ["--cache-ram", "0", *arguments.server_args]
    with serving([arguments.server, "--model", arguments.gguf, "--offline", *settings]) as port:
        build = request(port, "/props")["build_info"]
        evaluation.run([llama_cpp(port)], {"llama.cpp": f"{build} {shlex.join(settings)}"})


if __name__ == "__main__":
    try:
        main()
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
