"""`mtp extract`."""

import argparse
import json
import shlex
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtp.cli.options import Commands, add_checkpoint_options, add_out_option, at_least

if TYPE_CHECKING:
    from mtp.head.vocabulary import DraftVocab


def add_parser(commands: Commands) -> None:
    summary = "write a checkpoint's head as a head folder, without loading the base"
    parser = commands.add_parser("extract", help=summary, description=summary)
    add_checkpoint_options(parser)
    add_out_option(parser)
    vocabulary = parser.add_mutually_exclusive_group()
    vocabulary.add_argument(
        "--no-draft-vocab", action="store_true", help="drop a head folder's draft vocabulary"
    )
    vocabulary.add_argument(
        "--draft-vocab",
        type=at_least(1),
        metavar="N",
        help="draft only the N most frequent tokens of --data",
    )
    parser.add_argument(
        "--data",
        type=Path,
        metavar="FILE",
        help="a sample of what the model will write: plain text, .csv, .jsonl or .json",
    )
    parser.add_argument(
        "--int8",
        action=argparse.BooleanOptionalAction,
        help="draft with int8 copies of the weights",
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the tokenizer's own code, for --data"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if (arguments.draft_vocab is None) != (arguments.data is None):
        raise ValueError("give --draft-vocab and --data together")

    from mtp.checkpoint.finding import find_head
    from mtp.checkpoint.location import Repository
    from mtp.checkpoint.reading import read_layout
    from mtp.evaluate.text import printable
    from mtp.files import writing
    from mtp.head.folder import write_files
    from mtp.vllm_plugin import speculative_config

    with writing(arguments.out, "new folder") as folder:
        layout = find_head(arguments.checkpoint, arguments.revision)
        checkpoint, base = layout.checkpoint, layout.config.base_model
        is_hub_base = base == checkpoint.model and isinstance(checkpoint.folder, Repository)
        revision = arguments.revision if is_hub_base else None
        vocab = arguments.data and _count(arguments, base, revision, layout.config.vocab_size)
        head = read_layout(layout)
        int8 = head.config.draft_int8 if arguments.int8 is None else arguments.int8
        kept = None if arguments.no_draft_vocab else head.draft_vocab
        config = replace(head.config, draft_int8=int8)
        write_files(folder, config, head.state, vocab.token_ids if vocab else kept)

    print(f"Saved the head in {arguments.out}.")
    if vocab:
        print(f"Its {len(vocab.token_ids)} draft tokens cover {vocab.coverage:.1%} of the data.")
    words = ["vllm", "serve", base or "BASE", *(["--revision", revision] if revision else [])]
    if "auto_map" in checkpoint.config and _is_new_to_transformers(checkpoint.config):
        words.append("--trust-remote-code")
    speculation = speculative_config(base, arguments.out)
    words += ["--speculative-config", json.dumps(speculation, ensure_ascii=False)]
    print(f"Serve it with:\n{printable(shlex.join(words))}")


def _is_new_to_transformers(config: dict[str, Any]) -> bool:
    from transformers import CONFIG_MAPPING

    return config.get("model_type") not in CONFIG_MAPPING


def _count(
    arguments: argparse.Namespace, base: str, revision: str | None, vocab_size: int
) -> "DraftVocab":
    from mtp.cli.base_model import load_tokenizer
    from mtp.data.files import read_texts
    from mtp.head.vocabulary import count_draft_vocab

    rest = read_texts(arguments.data)
    texts = chain([next(rest)], rest)  # A bad file is named before any download.
    if not base:
        raise ValueError(f"{arguments.checkpoint} names no base to tokenise with; set base_model")
    tokenizer = load_tokenizer(base, revision, arguments.trust_remote_code)
    vocab = count_draft_vocab(tokenizer, texts, min(arguments.draft_vocab, vocab_size))
    if vocab.token_ids[-1] >= vocab_size:
        raise ValueError(
            f"the tokenizer of {base} gives token {int(vocab.token_ids[-1])}, but the head has a "
            f"vocabulary of {vocab_size}; put the model's own tokenizer beside it"
        )
    return vocab
