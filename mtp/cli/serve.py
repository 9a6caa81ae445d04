"""`mtp serve`."""

import argparse
from importlib.util import find_spec
from pathlib import Path, PurePath

from mtp.cli.options import Commands, add_base_options, add_drafting_options, at_least

_PACKAGES = ("accelerate", "fastapi", "openai", "pydantic", "uvicorn")


def add_parser(commands: Commands) -> None:
    summary = "serve a model with OpenAI's API, through transformers' server"
    parser = commands.add_parser("serve", help=summary, description=summary)
    add_base_options(parser)
    add_drafting_options(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, for this machine alone")
    add("--port", type=at_least(1, 65535), default=8000, metavar="N", help="default: 8000")
    add(
        "--name", type=_name, help="what requests call the model (default: MODEL, or its last part)"
    )
    parser.set_defaults(run=run)


def _name(text: str) -> str:
    if not _is_below(text):
        raise argparse.ArgumentTypeError(f"expected a name such as owner/model, got {text!r}")
    return text


def _is_below(name: str) -> bool:
    """The server knows a model by its path, so a name must lead into the folder that it runs in."""
    path = PurePath(name)
    return bool(path.parts) and not path.anchor and ".." not in path.parts and name[0] != "~"


def run(arguments: argparse.Namespace) -> None:
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise ValueError(
            f"serving needs {', '.join(missing)}; install fused-mtp with its `serve` extra"
        )
    if arguments.device_map not in (None, "auto", "balanced", "balanced_low_0", "sequential"):
        raise ValueError("the server takes no map of modules; give --device-map auto")
    model = arguments.model
    name = arguments.name or (
        PurePath(model).as_posix() if _is_below(model) else Path(model).expanduser().resolve().name
    )

    from mtp.cli.server import serve

    serve(arguments, name or "model")
