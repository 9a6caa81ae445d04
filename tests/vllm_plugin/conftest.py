"""These tests run a real vLLM engine, and are left out where there is none: `make test-vllm`."""

import logging
import os
from importlib.util import find_spec

import pytest

if find_spec("vllm") is None:
    collect_ignore_glob = ["*"]
else:
    os.environ |= {
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        # An engine in this process starts in a second or two, where a new process takes twenty.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }


@pytest.fixture(scope="session")
def ernie(tmp_path_factory):
    from tests.vllm_plugin.planted import plant

    return plant(tmp_path_factory.mktemp("ernie"), "ernie")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.vllm_plugin.planted import plant

    return plant(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def log():
    """The plugin's lines in vLLM's log."""
    logger, lines = logging.getLogger("vllm.fused_mtp"), []

    def note(record):
        lines.append(record.getMessage())
        return True

    logger.addFilter(note)  # vLLM drops handlers when it sets up its logging.
    yield lines
    logger.removeFilter(note)
