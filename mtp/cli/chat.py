"""`mtp chat`."""

import argparse
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module

from mtp.cli.options import (
    Commands,
    add_base_options,
    add_drafting_options,
    add_length_option,
    add_sampling_options,
    generate_options,
)
from mtp.cli.starting import import_libraries
from mtp.evaluate.text import printable
from mtp.limits import MAX_TEXT_CHARACTERS

_HELP = "End a line with \\ to go on. Ctrl-C stops an answer, /clear starts afresh, /exit leaves."


def add_parser(commands: Commands) -> None:
    summary = "hold a conversation in the terminal"
    parser = commands.add_parser("chat", help=summary, description=summary, epilog=_HELP)
    add_base_options(parser)
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    add_length_option(parser, 1024)
    add_drafting_options(parser)
    add_sampling_options(parser, seed=None)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    generate_options(arguments)  # Flags that conflict are named before the model loads.
    if sys.stdin is None:
        raise ValueError("standard input is closed; run this in a terminal, or pipe the turns in")
    import_libraries(f"Loading {arguments.model}...")

    from mtp.cli.conversation import Conversation

    conversation, is_typed = Conversation(arguments), sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):  # It gives `input` editing and history. Windows has its own.
            import_module("readline")
        print(_HELP, file=sys.stderr)
    for turn in _turns(is_typed):
        if turn.strip() == "/exit":
            break
        try:
            if turn.strip() == "/clear":
                conversation.clear()
            elif is_typed and re.fullmatch("/[a-z]+", turn.strip()):
                print(_HELP, file=sys.stderr)
            elif turn.strip():
                conversation.answer(turn, is_typed)
        except ValueError as error:
            if not is_typed:  # A script's later turns would build on this one.
                raise
            print(printable(f"mtp: error: {error}"), file=sys.stderr)


def _turns(is_typed: bool) -> Iterator[str]:
    lines: list[str] = []
    size = 0
    while True:
        try:
            line = _line(is_typed, "... " if lines else "\n> ")
        except KeyboardInterrupt:
            if not is_typed:
                raise
            lines, size = [], 0  # As in a shell, it drops what was typed and not the conversation.
            continue
        if line is None:
            break
        if (size := size + len(line)) > MAX_TEXT_CHARACTERS:
            raise ValueError(
                f"a turn has over {MAX_TEXT_CHARACTERS:,} characters, which is the limit; send a "
                "part of it"
            )
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            yield "\n".join(lines)
            lines, size = [], 0
    if lines:
        yield "\n".join(lines)


def _line(is_typed: bool, prompt: str) -> str | None:
    try:
        if is_typed:
            return input(prompt)
        line = sys.stdin.readline(MAX_TEXT_CHARACTERS + 3)
    except EOFError:
        print(file=sys.stderr)
        return None
    except UnicodeDecodeError as error:
        raise ValueError("standard input is not valid UTF-8; convert it, with iconv say") from error
    return line.removeprefix("\ufeff").rstrip("\r\n") if line else None
