"""Most of these tests run a real vLLM engine, and are left out without one: `make test-vllm`.

On tiny models of each family, every pass must accept the same tokens as a reference built from
transformers' layers. On the real model, the text must be the plain engine's.
"""

import logging
import os
from importlib.util import find_spec
from pathlib import Path

import pytest

if find_spec("vllm") is None:
    _NEED_NO_ENGINE = ("test_choosing_depths.py", "test_lookup.py")
    collect_ignore = [
        p.name for p in Path(__file__).parent.iterdir() if p.name not in _NEED_NO_ENGINE
    ]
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


@pytest.fixture(scope="module", autouse=True)
def assets(tmp_path_factory):
    """Keep the heads that `speculative_config` copies out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        folder = str(tmp_path_factory.mktemp("assets"))
        patch.setenv("HF_ASSETS_CACHE", folder)
        patch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", folder)
        yield


@pytest.fixture
def log():
    """The plugin's lines in vLLM's log."""
    logger, lines = logging.getLogger("vllm.fused_mtp"), []

    def note(record):
        line = record.getMessage()  # Every engine of the CPU build gets this warning.
        if "wrong temperatures" not in line:
            lines.append(line)
        return True

    logger.addFilter(note)  # vLLM drops handlers when it sets up its logging.
    yield lines
    logger.removeFilter(note)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """vLLM collects garbage ten times for each engine, which is most of a tiny one's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("gc.collect", lambda generation=2: 0)
        yield


@pytest.fixture
def without_amx(monkeypatch):
    """vLLM's AMX kernels for int8 weights and for latent attention take no fp32."""
    monkeypatch.setattr("torch.cpu._is_amx_tile_supported", lambda: False)
