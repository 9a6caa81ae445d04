"""llama-server on the loopback interface, as a method of `mtp eval`."""

import json
import socket
import subprocess
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection

import psutil

from mtp.evaluate.methods import Method, Trial

LOOPBACK = "127.0.0.1"
START_SECONDS = 300
IDLE_SECONDS, IDLE_CHECKS = 0.03, 100  # A few ticks of the clock that counts processor time.


def address_arguments():
    """Return a free port, and the arguments that keep a server to it."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    return port, ["--offline", "--host", LOOPBACK, "--port", str(port)]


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
def serving(name, command):
    """Start llama-server, and yield its method and the name of its build once it is ready."""
    port, address = address_arguments()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen([*command, *address], stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + START_SECONDS
            while not _is_ready(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise OSError(f"llama-server didn't start for {name}:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            method = Method(name, _decoder(port, psutil.Process(server.pid)))
            yield method, request(port, "/props")["build_info"]
        finally:
            server.terminate()


def _is_ready(port):
    with suppress(ConnectionError):
        return request(port, "/health")["status"] == "ok"
    return False


def _decoder(port, server):
    def decode(rows, options):
        body = {"prompt": rows[0], "n_predict": options["max_new_tokens"], "return_tokens": True}
        body |= {"temperature": 0, "top_k": 1, "samplers": ["top_k"], "cache_prompt": False}
        wait_until_idle(psutil.Process(), "this script")
        start = time.perf_counter()
        answer = request(port, "/completion", body)
        seconds, timings = time.perf_counter() - start, answer["timings"]
        wait_until_idle(server, "llama-server")
        passes = len(answer["tokens"]) - timings.get("draft_n_accepted", 0)
        # The request's overhead falls before the first token, so the later rate is the server's.
        return Trial([answer["tokens"]], seconds, seconds - timings["predicted_ms"] / 1000, passes)

    return decode


def wait_until_idle(process, name):
    """Threads spin for a while after their work, and would slow whichever method came next."""
    for _ in range(IDLE_CHECKS):
        before = sum(process.cpu_times()[:2])
        time.sleep(IDLE_SECONDS)
        if sum(process.cpu_times()[:2]) - before < IDLE_SECONDS / 2:
            return
    # No `Exception`, which would only drop this peer and leave the cores taken.
    raise SystemExit(
        f"error: {name} keeps a core busy between requests; unset OMP_WAIT_POLICY and "
        "GOMP_SPINCOUNT, or lower llama-server's --poll"
    )
