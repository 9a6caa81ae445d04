"""`mtp generate`."""

import argparse
from typing import Literal

from mtp.cli.options import Commands, add_base_options, at_least


def add_parser(commands: Commands) -> None:
    summary = "answer a prompt greedily, drafting with an MTP head"
    parser = commands.add_parser("generate", help=summary, description=summary)
    add_base_options(parser)
    parser.add_argument("prompt", metavar="PROMPT", help="sent as a user's turn to a chat model")
    parser.add_argument(
        "--head", help="a head folder or checkpoint (default: the model's own, or one we ship)"
    )
    parser.add_argument(
        "--max-new-tokens", type=at_least(1), default=256, metavar="N", help="default: 256"
    )
    parser.add_argument(
        "--num-draft-tokens",
        type=_depth,
        default="auto",
        metavar="N",
        help="drafts per pass (default: auto, from their measured cost)",
    )
    parser.add_argument("--no-lookup", action="store_true", help="draft with the head alone")
    parser.add_argument("--backend", choices=["auto", "triton", "torch"], default="auto")
    parser.add_argument(
        "--compare", action="store_true", help="decode plainly too, and compare text and speed"
    )
    parser.set_defaults(run=run)


def _depth(text: str) -> int | Literal["auto"]:
    return "auto" if text == "auto" else at_least(0)(text)


def run(arguments: argparse.Namespace) -> None:
    from mtp.checkpoint.loading import load_head
    from mtp.cli.answer import Answer
    from mtp.cli.base_model import load_base

    base, tokenizer = load_base(arguments)
    head = load_head(base, arguments.head, arguments.backend)
    answer = Answer(base, tokenizer, arguments.prompt, arguments.max_new_tokens)
    show = answer.compare if arguments.compare else answer.show
    show(head, arguments.num_draft_tokens, not arguments.no_lookup)
