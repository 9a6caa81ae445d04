"""The whole round on random weights with a planted acceptance rate, beside transformers.

Speeds are of one greedy text, after its first token. Each line is printed once it is known.
"""

import argparse
import gc
import statistics
import sys
from typing import NamedTuple

import torch

from bench import hardware
from bench.peaks import peak_bytes, reset_peak
from bench.planted import SHAPES, planted_base, planted_head
from mtp.cli.options import at_least
from mtp.evaluate.compiled import with_compilation
from mtp.evaluate.methods import with_head, with_transformers
from mtp.evaluate.names import MethodName
from mtp.model.placement import chosen_device

OUR_WARM_UPS = 3  # Whole texts, in which we capture graphs and learn what each size costs.
PEER_WARM_UP_TOKENS = 4


class Figures(NamedTuple):
    speed: float
    round_seconds: float
    tokens_per_pass: float
    peak: int
    target: str


def check(name, trial, text):
    stats = trial.stats
    if trial.texts != [text]:
        raise ValueError(f"{name} didn't write the planted text")
    if stats and (stats["target"] != "fused" or stats["plain_reason"]):
        reason = stats["plain_reason"] or stats["target_reason"]
        raise ValueError(f"the fused target didn't run, as {reason}")


def measure(method, warm_ups, prompt, text, repeats, device):
    """`warm_ups` are lengths. They count for the peak, but not for the speed."""
    gc.collect()
    reset_peak(device)
    trials = []
    for count in (*warm_ups, *[len(text)] * repeats):
        trials.append(method.decode([prompt], {"max_new_tokens": count, "do_sample": False}))
        check(method.name, trials[-1], text[:count])
    tokens = len(text) - 1
    runs = [(t.seconds - t.first_token_seconds, t.passes - 1) for t in trials[-repeats:]]
    seconds, rounds = statistics.median_low(runs)
    target = "fused" if trials[-1].stats else "-"
    return Figures(tokens / seconds, seconds / rounds, tokens / rounds, peak_bytes(device), target)


def show(label, figures, ours):
    print(
        f"| {label} | {figures.speed:.1f} | {figures.round_seconds * 1e3:.2f} "
        f"| {figures.tokens_per_pass:.2f} | {ours.speed / figures.speed:.2f} "
        f"| {figures.peak / 1e6:,.0f} | {figures.target} |",
        flush=True,
    )


def run(arguments):
    device, start = chosen_device(arguments.device), arguments.prompt_tokens
    length = start + arguments.max_new_tokens
    base = planted_base(arguments.shape, length, getattr(torch, arguments.dtype), device)
    prompt, text = list(range(start)), list(range(start, length))
    print(hardware.describe(device))
    print(
        f"{arguments.shape}, random {arguments.dtype} weights, a planted acceptance of "
        f"{arguments.acceptance:.0%}, {start} + {len(text)} tokens, medians of "
        f"{arguments.repeats}\n",
        flush=True,
    )

    def figures(method, warm_ups):
        return measure(method, warm_ups, prompt, text, arguments.repeats, device)

    # First, so that its peak holds nothing of ours.
    briefly = [min(PEER_WARM_UP_TOKENS, len(text))]
    eager = figures(with_transformers(MethodName("plain"), base), briefly)
    head = planted_head(base, start, length, arguments.acceptance)
    # Without lookup, which would learn to count from the base's answers to rejected drafts.
    ours = figures(with_head(MethodName("head"), base, head), [len(text)] * OUR_WARM_UPS)
    print("| Method | Tokens/s | ms per round | Tokens per pass | Ours over it ", end="")
    print("| Peak MB | Target |\n|---|---|---|---|---|---|---|")
    show("Ours", ours, ours)
    show("Eager transformers", eager, ours)
    del head
    alone = figures(with_head(MethodName("ours", (0,)), base, None), [len(text)])
    show("Ours without drafts", alone, ours)
    if not arguments.no_compiled:
        compiled = figures(with_compilation(MethodName("compiled"), base), [len(text)])
        show("Compiled transformers", compiled, ours)


def share(text):
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"expected a number from 0 to 1, got {text!r}")
    return float(text)


def main(words=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--shape", choices=SHAPES, default="mistral-7b", help="the base's sizes")
    add("--device", help="a GPU if there is one, unless given")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="bfloat16", help="weights")
    add("--acceptance", type=share, default=0.7, help="the share of tokens that the head knows")
    add("--prompt-tokens", type=at_least(1), default=256, help="the prompt's length")
    add("--max-new-tokens", type=at_least(2), default=128, help="the text's length")
    add("--repeats", type=at_least(1), default=3, help="timed texts for each method")
    add("--no-compiled", action="store_true", help="leave out compiled transformers")
    try:
        run(parser.parse_args(words))
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
