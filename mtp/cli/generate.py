"""`mtp generate`."""

import argparse
import codecs
import json
import sys
import warnings
from contextlib import suppress
from typing import BinaryIO

from mtp.cli.options import (
    Commands,
    add_base_options,
    add_completion_options,
    add_drafting_options,
    add_sampling_options,
    generate_options,
)
from mtp.cli.starting import import_libraries
from mtp.grammar.schema import read_schema
from mtp.limits import MAX_TEXT_CHARACTERS

_CHUNK_BYTES = 2**20


def add_parser(commands: Commands) -> None:
    summary = "answer a prompt, drafting with an MTP head"
    parser = commands.add_parser("generate", help=summary, description=summary)
    add = parser.add_argument
    add_base_options(parser)
    prompt = add(
        "prompt",
        metavar="PROMPT",
        help="sent as a user's turn to a chat model (- or none: read standard input)",
    )
    prompt.required = False  # With nargs="?", argparse would refuse a prompt after an option.
    add("--system", metavar="TEXT", help="a system prompt")
    add_completion_options(parser, max_new_tokens=256)
    add("--stop", type=_stop, action="append", metavar="TEXT", help="end after TEXT; repeatable")
    add("--json-schema", metavar="SCHEMA", help="answer in JSON that fits it: a file, or the JSON")
    add_drafting_options(parser)
    add("--compare", action="store_true", help="decode plainly too, and compare text and speed")
    add("--json", action="store_true", help="print one JSON object")
    add_sampling_options(parser, seed=None)
    parser.set_defaults(run=run)


def _stop(text: str) -> str:
    if not text:
        raise argparse.ArgumentTypeError("expected some text")
    return text


def run(arguments: argparse.Namespace) -> None:
    generate_options(arguments)  # Flags that conflict are named before the model loads.
    prompt = _prompt(arguments.prompt)
    schema = None if arguments.json_schema is None else read_schema(arguments.json_schema)
    import_libraries(None if arguments.json else f"Loading {arguments.model}...")

    from mtp.cli.answer import Answer
    from mtp.cli.head import drafting_head
    from mtp.cli.models import prepare
    from mtp.generation.models import Models

    models = Models(prepare(arguments))
    # By now, a command that writes to the pipe has had time to start.
    if arguments.prompt not in (None, "-") and _has_waiting_input():
        warnings.warn(
            "Standard input is not read when PROMPT is given. To send both, give the instruction "
            "with --system, or pipe them together: { echo PROMPT; cat FILE; } | mtp generate MODEL",
            stacklevel=1,
        )
    answer = Answer(models, prompt, arguments, schema)
    head = drafting_head(models.ours, arguments)
    answer.show(head)


def _has_waiting_input() -> bool:
    """Ask without reading, which could wait for ever or take the lines of a shell's loop."""
    if sys.platform != "win32" and sys.stdin is not None:
        from fcntl import ioctl
        from termios import FIONREAD

        with suppress(OSError, ValueError):  # It is closed, or a device such as /dev/null.
            return not sys.stdin.isatty() and any(ioctl(sys.stdin, FIONREAD, bytes(4)))
    return False


def _prompt(argument: str | None) -> str:
    if argument is not None and argument != "-":
        return argument
    has_input = sys.stdin is not None and (argument == "-" or not sys.stdin.isatty())
    try:
        text = _read(sys.stdin.buffer) if has_input else ""
    except UnicodeDecodeError as error:
        raise ValueError("standard input is not valid UTF-8; convert it, with iconv say") from error
    if not text.strip():
        raise ValueError("there is no prompt; give one after the model, or on standard input")
    return text.replace("\r\n", "\n").removesuffix("\n")  # As `echo` and editors end a text.


def _read(stream: BinaryIO) -> str:
    data = stream.read(_CHUNK_BYTES)
    decoder = codecs.getincrementaldecoder(json.detect_encoding(data))()
    pieces: list[str] = []
    while data:
        pieces.append(decoder.decode(data))
        if sum(map(len, pieces)) > MAX_TEXT_CHARACTERS:
            raise ValueError(
                f"the prompt has over {MAX_TEXT_CHARACTERS:,} characters, which is the limit; "
                "send a part of it"
            )
        data = stream.read(_CHUNK_BYTES)
    return "".join(pieces) + decoder.decode(b"", final=True)
