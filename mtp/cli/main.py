"""The `mtp` command. Commands import torch only when they run, so that help is instant."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

from mtp.cli import bundle, chat, eval, extract, generate, graft, inspect, serve, train, vllm_config
from mtp.evaluate.text import printable

_COMMANDS = (generate, chat, serve, eval, train, bundle, inspect, extract, graft, vllm_config)


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        try:
            print(f"fused-mtp {version('fused-mtp')}")
        except PackageNotFoundError:
            print("fused-mtp, from a checkout that isn't installed")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="mtp", description="Multi-token prediction: the same text from a model, sooner."
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.add_parser(commands)
    arguments = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="replace")  # A model can write any character.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            arguments.run(arguments)
    except BrokenPipeError:  # The reader has gone, as `head` does. Python would flush once more.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (FloatingPointError, OSError, ValueError) as error:
        print(printable(f"mtp: error: {error}"), file=sys.stderr)
        return 1
    except RuntimeError as error:
        from torch import OutOfMemoryError

        if not isinstance(error, OutOfMemoryError):
            raise
        remedy = "try --device-map auto, or --quantize or --load-in-4bit for a dense model"
        print(f"mtp: error: the device is out of memory; {remedy}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print("\nmtp: interrupted", *interrupt.args, sep="; ", file=sys.stderr)
        return 130
    return 0


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    print(printable(f"mtp: warning: {message}"), file=sys.stderr)
