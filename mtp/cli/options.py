"""Arguments that several commands share."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def at_least(minimum: int) -> Callable[[str], int]:
    """Return an argument type for whole numbers from `minimum` up."""

    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(
                f"expected a whole number from {minimum}, got {text!r}"
            )
        return int(text)

    return parse


def add_base_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a causal language model or a PEFT adapter: hub id or folder"
    )
    _add_revision(parser)
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="the base's precision (default: float32 on a CPU, the checkpoint's on a GPU)",
    )
    parser.add_argument(
        "--load-in-4bit", action="store_true", help="quantise the base with bitsandbytes"
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the model's own code, as MiMo needs"
    )


def base_option_words(arguments: argparse.Namespace) -> list[str]:
    """Return the options of `add_base_options` as they were given, to repeat in a command."""
    words = []
    for name in ("revision", "device", "dtype", "load_in_4bit", "trust_remote_code"):
        if value := getattr(arguments, name):
            words += ["--" + name.replace("_", "-"), *([] if value is True else [value])]
    return words


def add_checkpoint_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder, a file or a hub id")
    _add_revision(parser)


def add_out_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new or empty folder"
    )


def _add_revision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
