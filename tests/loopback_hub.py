"""Pointing the real hub client at a stand-in on the loopback interface."""

import threading
from contextlib import contextmanager

from huggingface_hub import constants, hf_api
from transformers.utils import hub


@contextmanager
def serving_as_the_hub(server, cache, monkeypatch):
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(cache),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    # Each of these shared clients keeps the endpoint that it was made with.
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr(hub, "_hf_api", None, raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
