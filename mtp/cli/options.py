"""Arguments that several commands share."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeAlias

from mtp.limits import MAX_DRAFT_TOKENS, MAX_TREE_SIZE, REPETITION_PENALTIES, TEMPERATURES

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
DTYPES = ("float32", "bfloat16", "float16")
NO_HEAD = "none"
HEAD_HELP = (
    "what drafts: a head folder, a model or bundle that has a head, a smaller model with the same "
    "tokens, a published drafter"
)
_MOST_THREADS = 1024


def at_least(minimum: int, most: int | None = None) -> Callable[[str], int]:
    """Return an argument type for whole numbers from `minimum` up, to `most` if there is one."""

    def parse(text: str) -> int:
        if not text.isdecimal() or not minimum <= int(text) <= (most or math.inf):
            end = f" to {most}" if most else ""
            raise argparse.ArgumentTypeError(
                f"expected a whole number from {minimum}{end}, got {text!r}"
            )
        return int(text)

    return parse


def add_model_options(parser: argparse.ArgumentParser, kinds: str) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help=kinds)
    _add_revision(parser)
    add("--trust-remote-code", action="store_true", help="run the model's own code, as MiMo needs")


def add_base_options(parser: argparse.ArgumentParser) -> None:
    add_model_options(
        parser, "a hub id, a folder, a PEFT adapter, a GGUF file, or OWNER/REPO:KIND for a GGUF"
    )
    parser.add_argument(
        "--quantize", choices=["int8", "int4"], help="round the weights as they load"
    )
    add_placement_options(parser)


def refuse_quantize_option(parser: argparse.ArgumentParser) -> None:
    """For a command that works on stored files: argparse would only call the option unknown."""

    def refuse(_: str) -> NoReturn:
        raise argparse.ArgumentTypeError(
            "this command works on a checkpoint as it is stored; leave the option out here, and "
            "give it to mtp generate, chat, eval or train"
        )

    parser.add_argument("--quantize", type=refuse, help=argparse.SUPPRESS)


def add_placement_options(parser: argparse.ArgumentParser) -> None:
    place = parser.add_mutually_exclusive_group().add_argument
    place("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    place(
        "--device-map",
        metavar="MAP",
        help="spread the model over devices, or offload it: auto, balanced, sequential, or JSON "
        "(inline, or a file) that maps modules to devices",
    )
    parser.add_argument(
        "--dtype",
        choices=DTYPES,
        help="the model's precision (default: float32's results on a CPU, the checkpoint's type on "
        "a GPU)",
    )
    parser.add_argument(
        "--load-in-4bit", action="store_true", help="quantise the model with bitsandbytes"
    )
    parser.add_argument(
        "--threads",
        type=at_least(1, _MOST_THREADS),
        metavar="N",
        help="CPU threads (default: OMP_NUM_THREADS, or one for each core that may be used)",
    )


def base_option_words(arguments: argparse.Namespace) -> list[str]:
    """Return the options of `add_base_options` as they were given, to repeat in a command."""
    words = []
    placing = "device", "device_map", "dtype", "load_in_4bit", "threads"
    for name in ("revision", "quantize", *placing, "trust_remote_code"):
        if value := getattr(arguments, name, None):
            words += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return words


def add_head_options(parser: argparse.ArgumentParser) -> None:
    add_head_option(parser, f", or {NO_HEAD}")
    parser.add_argument("--backend", choices=["auto", "triton", "cpu", "torch"], default="auto")


def add_head_option(parser: argparse.ArgumentParser, others: str = "") -> None:
    parser.add_argument(
        "--head",
        help=f"{HEAD_HELP}{others} (default: MODEL's own head, or one that we ship)",
    )


def add_draft_vocab_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--draft-vocab",
        type=at_least(1),
        metavar="N",
        help="let the head draft only the first N token ids and the special tokens, which is "
        "faster with a large vocabulary (32768 suits English and code)",
    )


def add_drafting_options(parser: argparse.ArgumentParser) -> None:
    add_head_options(parser)
    add_draft_vocab_option(parser)
    add_size = partial(
        parser.add_mutually_exclusive_group().add_argument, default="auto", metavar="N"
    )
    add_size(
        "--tree-size",
        type=_size(MAX_TREE_SIZE),
        help="the most drafts in a pass (default: auto, as many as pay)",
    )
    add_size(
        "--num-draft-tokens",
        type=_size(MAX_DRAFT_TOKENS),
        help="draft a chain of this length, and no tree",
    )
    parser.add_argument(
        "--no-lookup", action="store_true", help="draft with the head alone, if there is one"
    )


def drafting_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments for `mtp.generate` or `mtp.enable` that those options ask for."""
    sizes = {name: getattr(arguments, name) for name in ("num_draft_tokens", "tree_size")}
    return sizes | {"lookup": not arguments.no_lookup}


def _size(most: int) -> Callable[[str], int | Literal["auto"]]:
    def size(text: str) -> int | Literal["auto"]:
        return "auto" if text == "auto" else at_least(0, most)(text)

    return size


def add_prompt_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--prompts", type=Path, metavar="FILE", help="text, CSV or JSON lines (default: built in)")
    add(
        "--sample",
        type=at_least(1),
        default=48,
        metavar="N",
        help="the most prompts to use, shared equally among the categories (default: 48)",
    )
    add_completion_options(parser, max_new_tokens=64)


def add_completion_options(parser: argparse.ArgumentParser, max_new_tokens: int) -> None:
    add_length_option(parser, max_new_tokens)
    parser.add_argument("--raw", action="store_true", help="continue the text: no chat template")


def add_length_option(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument(
        "--max-new-tokens",
        type=at_least(1),
        default=default,
        metavar="N",
        help=f"default: {default}",
    )


def add_sampling_options(parser: argparse.ArgumentParser, seed: int | None) -> None:
    add = parser.add_argument_group(
        "sampling",
        "Decoding is greedy unless one of the first four is given. The model's generation config "
        "fills in the others.",
    ).add_argument
    share = _number(0, 1)
    add("--temperature", type=_number(*TEMPERATURES, or_zero=True), metavar="T", help="0 is greedy")
    add("--top-k", type=at_least(0), metavar="K", help="0 keeps every token")
    add("--top-p", type=share, metavar="P")
    add("--min-p", type=share, metavar="P")
    add("--repetition-penalty", type=_number(*REPETITION_PENALTIES), metavar="X")
    default = "a new one each time" if seed is None else seed
    add("--seed", type=_seed, default=seed, metavar="N", help=f"default: {default}")


def generate_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments for `generate` that the options of `add_sampling_options` ask for."""
    names = "temperature", "top_k", "top_p", "min_p"
    options = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if options.get("temperature") == 0:
        del options["temperature"]
        if options:
            flag = next(iter(options)).replace("_", "-")
            raise ValueError(f"--temperature 0 is greedy, so --{flag} does nothing; leave one out")
    options |= {"do_sample": bool(options), "num_beams": 1, "use_cache": True}
    if arguments.repetition_penalty is not None:
        options["repetition_penalty"] = arguments.repetition_penalty
    return options


def _number(least: float, most: float, or_zero: bool = False) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if least <= float(text) <= most or (or_zero and float(text) == 0):
                return float(text)
        expected = f"{'0, or ' * or_zero}a number from {least:g} to {most:g}"
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


def _seed(text: str) -> int:
    if (seed := at_least(0)(text)) >= 2**63:
        raise argparse.ArgumentTypeError(f"expected a seed below 2**63, got {text}")
    return seed


def add_checkpoint_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder, a file or a hub id")
    _add_revision(parser)
    refuse_quantize_option(parser)


def add_out_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new or empty folder"
    )


def _add_revision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
