"""`mtp serve`."""

import argparse
import os
import signal
import sys
import threading
from importlib.util import find_spec
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from mtp.cli.options import (
    Commands,
    add_base_options,
    add_drafting_options,
    at_least,
    drafting_options,
)
from mtp.cli.starting import import_libraries
from mtp.evaluate.text import describe_target, printable

if TYPE_CHECKING:
    from mtp.server.server import Server

_PACKAGES = ("fastapi", "openai", "prometheus_client", "pydantic", "uvicorn")
_TEXT_BODY, _MEDIA_BODY = 4, 32  # MiB
_EXIT_SECONDS = 10


def add_parser(commands: Commands) -> None:
    summary = "serve a model with OpenAI's API"
    parser = commands.add_parser("serve", help=summary, description=summary)
    add_base_options(parser)
    add_drafting_options(parser)
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, for this machine alone")
    add("--port", type=at_least(1, 65535), default=8000, metavar="N", help="default: 8000")
    add(
        "--name", type=_text, help="what requests call the model (default: MODEL, or its last part)"
    )
    add(
        "--api-key",
        type=_text,
        default=os.environ.get("MTP_API_KEY"),
        metavar="KEY",
        help="what requests must send as their bearer token (default: $MTP_API_KEY, or none)",
    )
    add(
        "--max-num-seqs",
        type=at_least(1, 256),
        default=16,
        metavar="N",
        help="the most answers to write at once (default: 16)",
    )
    add(
        "--max-queue",
        type=at_least(0),
        default=64,
        metavar="N",
        help="requests that may wait beyond that many; others get status 429 (default: 64)",
    )
    add(
        "--max-body-size",
        type=at_least(1),
        metavar="MIB",
        help=f"default: {_TEXT_BODY}, or {_MEDIA_BODY} for a model that takes images or audio",
    )
    add(
        "--prefix-cache-size",
        type=at_least(0),
        default=2048,
        metavar="MIB",
        help="memory for the prompts that were read; 0 keeps none (default: 2048)",
    )
    parser.set_defaults(run=run)


def _text(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("expected some text, and it is empty")
    return text


def _default_name(model: str) -> str:
    """Clients need not learn of the folders above a model."""
    path = PurePath(model)
    is_below = path.parts and not path.anchor and ".." not in path.parts and model[0] != "~"
    return (path.as_posix() if is_below else Path(model).expanduser().resolve().name) or "model"


def run(arguments: argparse.Namespace) -> None:
    server = build(arguments)
    # A long pass, or an image that never arrives, can't be interrupted.
    deadline = threading.Timer(_EXIT_SECONDS, os._exit, [1])
    signals: list[int] = []

    def stop(number: int, _: object) -> None:
        signals.append(number)
        if len(signals) == 1:
            deadline.start()
            server.stop()
        elif number == signal.SIGINT:
            os._exit(130)

    before = {number: signal.signal(number, stop) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        server.run()
    finally:
        deadline.cancel()
        for number, handler in before.items():
            signal.signal(number, handler)
    if signal.SIGINT in signals:
        raise KeyboardInterrupt


def build(arguments: argparse.Namespace) -> "Server":
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise ValueError(
            f"serving needs {', '.join(missing)}; install fused-mtp with its `serve` extra"
        )
    name = arguments.name or _default_name(arguments.model)
    host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
    _note(f"Loading the model {name!r}, to serve it at http://{host}:{arguments.port}/v1")
    import_libraries(None)

    from mtp.cli.head import drafting_head
    from mtp.cli.models import prepare
    from mtp.server.model import load_served
    from mtp.server.server import Server, check_address
    from mtp.server.service import Limits

    check_address(*(address := (arguments.host, arguments.port)))
    model = load_served(prepare(arguments), name, arguments.max_num_seqs)
    head = drafting_head(model.base, arguments)
    body = arguments.max_body_size or (_MEDIA_BODY if model.processor else _TEXT_BODY)
    requests = arguments.max_num_seqs + arguments.max_queue
    limits = Limits(requests, body << 20, arguments.prefix_cache_size << 20)
    server = Server(model, head, drafting_options(arguments), limits, address, arguments.api_key)
    if stats := server.stats:
        _note(f"The model runs on {describe_target(stats.target, stats.target_reason)}.")
    return server


def _note(text: str) -> None:
    print(printable(text), file=sys.stderr)
