"""`mtp extract`."""

import argparse
import json
import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mtp.cli.options import (
    Commands,
    add_checkpoint_options,
    add_out_option,
    add_placement_options,
    at_least,
)
from mtp.data.fields import TEXT_FIELDS

if TYPE_CHECKING:
    from mtp.head.config import HeadConfig
    from mtp.head.vocabulary import DraftVocab

_OWN_TOKENS = 16384
_LOGIT_ROWS = 128  # at a time: in fp32, a row of Qwen3.5's takes a megabyte


def add_parser(commands: Commands) -> None:
    summary = "write a checkpoint's head as a head folder"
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
        help="draft only the N most frequent tokens: those of --data, or else of text that the "
        "model is loaded to write (32768 suits a large vocabulary)",
    )
    sample = parser.add_mutually_exclusive_group()
    sample.add_argument(
        "--data",
        type=Path,
        metavar="FILE",
        help="a sample of what the model will write, which may be compressed: plain text, or JSON, "
        f"CSV or TSV with fields among {', '.join(TEXT_FIELDS)}",
    )
    sample.add_argument(
        "--tokens",
        type=at_least(1),
        metavar="N",
        help=f"how much the model writes without --data (default: {_OWN_TOKENS})",
    )
    parser.add_argument(
        "--int8",
        action=argparse.BooleanOptionalAction,
        help="draft with int8 copies of the weights",
    )
    parser.add_argument(
        "--trust-remote-code", action="store_true", help="run the model's code, for --draft-vocab"
    )
    add_placement_options(parser)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    if arguments.draft_vocab is None and (arguments.data or arguments.tokens):
        raise ValueError("--data and --tokens are for choosing tokens; give --draft-vocab N too")

    from mtp.checkpoint.finding import find_head
    from mtp.checkpoint.gguf.checkpoint import GgufCheckpoint
    from mtp.checkpoint.location import Repository
    from mtp.checkpoint.reading import read_layout
    from mtp.draft.loading import require_mtp_head
    from mtp.evaluate.text import printable
    from mtp.files import writing
    from mtp.head.folder import write_files
    from mtp.vllm_plugin import speculative_config

    require_mtp_head(arguments.checkpoint, arguments.revision, "mtp extract")
    with writing(arguments.out, "new folder") as folder:
        layout = find_head(arguments.checkpoint, arguments.revision)
        checkpoint, base = layout.checkpoint, layout.config.base_model
        is_hub_base = base == checkpoint.model and isinstance(checkpoint.folder, Repository)
        revision = arguments.revision if is_hub_base else None
        vocab = arguments.data and _count(arguments, base, revision, layout.config.vocab_size)
        head = read_layout(layout)
        if arguments.draft_vocab and not vocab:
            vocab = _from_own_text(arguments, head.config)
        int8 = head.config.draft_int8 if arguments.int8 is None else arguments.int8
        kept = None if arguments.no_draft_vocab else head.draft_vocab
        config = replace(head.config, draft_int8=int8)
        write_files(folder, config, head.state, vocab.token_ids if vocab else kept)

    print(f"Saved the head in {arguments.out}.")
    if vocab:
        text = "the data" if arguments.data else "what the model wrote in held-out texts"
        print(f"Its {len(vocab.token_ids)} draft tokens cover {vocab.coverage:.1%} of {text}.")
    words = ["vllm", "serve", base or "BASE", *(["--revision", revision] if revision else [])]
    if "auto_map" in checkpoint.config and _is_new_to_transformers(checkpoint.config):
        words.append("--trust-remote-code")
    if isinstance(checkpoint, GgufCheckpoint):
        words = ["mtp", *words[1:], "--head", str(arguments.out)]
    else:
        speculation = speculative_config(base, arguments.out)
        words += ["--speculative-config", json.dumps(speculation, ensure_ascii=False)]
    print(f"Serve it with:\n{printable(shlex.join(words))}")


def _is_new_to_transformers(config: dict[str, Any]) -> bool:
    from transformers import CONFIG_MAPPING

    return config.get("model_type") not in CONFIG_MAPPING


def _count(
    arguments: argparse.Namespace, base: str, revision: str | None, vocab_size: int
) -> "DraftVocab":
    from mtp.cli.models import prepare
    from mtp.data.files import read_texts
    from mtp.head.vocabulary import count_draft_vocab
    from mtp.model.loading import load_tokenizer

    rest = read_texts(arguments.data)
    texts = chain([next(rest)], rest)  # A bad file is named before any download.
    if not base:
        raise ValueError(f"{arguments.checkpoint} names no model to tokenise with; set base_model")
    tokenizer = load_tokenizer(replace(prepare(arguments), source=base, revision=revision))
    vocab = count_draft_vocab(tokenizer, texts, min(arguments.draft_vocab, vocab_size))
    if vocab.token_ids[-1] >= vocab_size:
        raise ValueError(
            f"the tokenizer of {base} gives token {int(vocab.token_ids[-1])}, but the head has a "
            f"vocabulary of {vocab_size}; put the model's own tokenizer beside it"
        )
    return vocab


def _from_own_text(arguments: argparse.Namespace, config: "HeadConfig") -> "DraftVocab":
    import torch

    from mtp.checkpoint.base import end_tokens, shared_matrices
    from mtp.checkpoint.files import Checkpoint
    from mtp.checkpoint.gguf.source import find_gguf
    from mtp.checkpoint.settings import folder_config
    from mtp.cli.models import prepare
    from mtp.generation.models import load_base
    from mtp.head.vocabulary import likeliest
    from mtp.train.corpus.jobs import own_text
    from mtp.train.corpus.shards import Text

    model, revision = arguments.checkpoint, arguments.revision
    is_file = Path(model).expanduser().is_file()
    if is_file or (not find_gguf(model, revision) and folder_config(Checkpoint(model, revision))):
        model, revision = config.base_model, None
    if not model:
        raise ValueError(f"{arguments.checkpoint} names no model to write text; set base_model")
    base, tokenizer = load_base(replace(prepare(arguments), source=model, revision=revision))
    output = shared_matrices(base)[1].detach()[: config.vocab_size]

    def logits(text: Text) -> Iterator[torch.Tensor]:
        assert text.hidden is not None
        choosing = text.hidden[:-1][torch.tensor(text.written[1:], dtype=torch.bool)]
        for states in choosing.split(_LOGIT_ROWS):
            yield config.scale_logits(states.to(output.device, output.dtype) @ output.T)

    tokens = arguments.tokens or _OWN_TOKENS
    print(f"The model is writing about {tokens:,} tokens to choose from.", file=sys.stderr)
    ends = [tokenizer.eos_token_id, *end_tokens(base)]
    always = [end for end in ends if isinstance(end, int) and end < len(output)]
    return likeliest(map(logits, own_text(base, tokenizer, tokens)), arguments.draft_vocab, always)
