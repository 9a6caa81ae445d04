"""Arguments that several commands share."""

import argparse
import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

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
        help="the base's precision (default: float32's results on a CPU, the checkpoint's type on "
        "a GPU)",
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


def add_head_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--head", help="a head folder or checkpoint (default: the model's own, or one we ship)"
    )
    parser.add_argument("--backend", choices=["auto", "triton", "cpu", "torch"], default="auto")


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
    parser.add_argument(
        "--max-new-tokens",
        type=at_least(1),
        default=max_new_tokens,
        metavar="N",
        help=f"default: {max_new_tokens}",
    )
    parser.add_argument("--raw", action="store_true", help="continue the text: no chat template")


def add_sampling_options(parser: argparse.ArgumentParser, seed: int | None) -> None:
    add = parser.add_argument_group(
        "sampling",
        "Decoding is greedy unless one of the first four is given. The model's generation config "
        "fills in the others.",
    ).add_argument
    positive = _number("above 0", lambda x: 0 < x < math.inf)
    share = _number("from 0 to 1", lambda x: 0 <= x <= 1)
    temperature = _number("from 0", lambda x: 0 <= x < math.inf)
    add("--temperature", type=temperature, metavar="T", help="0 is greedy")
    add("--top-k", type=at_least(0), metavar="K", help="0 keeps every token")
    add("--top-p", type=share, metavar="P")
    add("--min-p", type=share, metavar="P")
    add("--repetition-penalty", type=positive, metavar="X")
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


def _number(expected: str, is_valid: Callable[[float], bool]) -> Callable[[str], float]:
    def parse(text: str) -> float:
        with suppress(ValueError):
            if is_valid(float(text)):
                return float(text)
        raise argparse.ArgumentTypeError(f"expected a number {expected}, got {text!r}")

    return parse


def _seed(text: str) -> int:
    if (seed := at_least(0)(text)) >= 2**63:
        raise argparse.ArgumentTypeError(f"expected a seed below 2**63, got {text}")
    return seed


def add_checkpoint_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CHECKPOINT", help="a folder, a file or a hub id")
    _add_revision(parser)


def add_out_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new or empty folder"
    )


def _add_revision(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
