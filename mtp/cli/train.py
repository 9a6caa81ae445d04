"""`mtp train`."""

import argparse
import shlex
from pathlib import Path

from mtp.cli.options import Commands, add_base_options, at_least, base_option_words


def add_parser(commands: Commands) -> None:
    summary = "train an MTP head on text that the model writes itself"
    parser = commands.add_parser("train", help=summary, description=summary)
    add_base_options(parser)
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="the head's folder; the same command resumes a run in it",
    )
    for flag, minimum, default, meaning in (
        ("--tokens", 1000, 500_000, "the size of the corpus"),
        ("--epochs", 1, 5, "passes over the corpus"),
        ("--seed", 0, 0, "for the corpus and the training"),
    ):
        parser.add_argument(
            flag,
            type=at_least(minimum),
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default})",
        )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    from mtp.cli.base_model import load_base
    from mtp.train.run import Settings, train

    base, tokenizer = load_base(arguments)
    settings = Settings(arguments.tokens, arguments.epochs, arguments.seed)
    words = ["mtp", "train", arguments.model, "--out", str(arguments.out)]
    for name in ("tokens", "epochs", "seed"):
        words += [f"--{name}", str(getattr(arguments, name))]
    options = base_option_words(arguments)
    words += options
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), speed_estimate_period=300) as progress:
        record = train(base, tokenizer, arguments.out, settings, shlex.join(words), progress)
    shares = ", ".join(f"{share:.0%}" for share in record["held_out_acceptance"])
    use = ["mtp", "generate", arguments.model, "Hello", "--head", str(arguments.out), *options]
    print(f"Saved the head in {arguments.out}. Drafts right on held-out text, in order: {shares}.")
    print(f"Try it: {shlex.join(use)}")
