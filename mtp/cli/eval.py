"""`mtp eval`."""

import argparse
from pathlib import Path

from mtp.cli.options import (
    HEAD_HELP,
    Commands,
    add_base_options,
    add_draft_vocab_option,
    add_prompt_options,
    add_sampling_options,
    at_least,
)
from mtp.cli.starting import import_libraries
from mtp.evaluate.names import FORMS, MethodName


def add_parser(commands: Commands) -> None:
    summary = "measure what a head gains on your prompts, beside plain decoding and its peers"
    parser = commands.add_parser("eval", help=summary, description=summary)
    add_options(parser)
    parser.set_defaults(run=run)


def add_options(parser: argparse.ArgumentParser) -> None:
    add_base_options(parser)
    add_prompt_options(parser)
    add = parser.add_argument
    add(
        "--head",
        action="append",
        default=[],
        dest="heads",
        metavar="HEAD",
        help=f"{HEAD_HELP}, or none (default: MODEL's own head, or one that we ship); "
        "repeat it to compare several",
    )
    add("--backend", choices=["auto", "triton", "cpu", "torch"], default="auto")
    add_draft_vocab_option(parser)
    add("--batch-size", type=at_least(1), default=1, metavar="N", help="default: 1")
    add(
        "--methods",
        type=_methods,
        metavar="A,B,...",
        help=f"out of {FORMS}. `head` is ours without lookup, and N is the number of drafts "
        "(default: plain,ours,ours:0,lookup:3,lookup:10, and use_mtp for a native head)",
    )
    add("--assistant", metavar="MODEL", help="a small model for transformers to draft with")
    add(
        "--conventions",
        action="store_true",
        help="compare the head's acceptance under its own convention and under three others",
    )
    add(
        "--json",
        type=Path,
        nargs="?",
        const=Path("-"),
        metavar="FILE",
        help="write the results to FILE as they come, or at the end to standard output",
    )
    add("--plot", type=Path, metavar="FILE", help="draw them in a .png, .svg or .pdf file")
    add_sampling_options(parser, seed=0)


def _methods(text: str) -> list[MethodName]:
    try:
        return [MethodName.parse(name.strip()) for name in text.split(",")]
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def run(arguments: argparse.Namespace) -> None:
    import_libraries(f"Loading {arguments.model}...")

    from mtp.cli.evaluation import Evaluation

    Evaluation(arguments).run()
