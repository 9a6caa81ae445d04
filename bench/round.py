"""The whole round on random weights with a planted acceptance rate, beside transformers.

Speeds are of one greedy text, after its first token. Each line is printed once it is known.
The model is written to a temporary folder first, and loaded from there as a user's is.
"""

import argparse
import gc
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

import mtp
from bench import hardware
from bench.peaks import peak_bytes, reset_peak
from bench.planted import SHAPES, save_planted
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
    length, dtype = start + arguments.max_new_tokens, getattr(torch, arguments.dtype)
    prompt, text = list(range(start)), list(range(start, length))
    print(hardware.describe(device))
    print(
        f"{arguments.shape}, random {arguments.quantize or arguments.dtype} weights, a planted "
        f"acceptance of {arguments.acceptance:.0%}, {start} + {len(text)} tokens, medians of "
        f"{arguments.repeats}\n",
        flush=True,
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        save_planted(folder, arguments.shape, start, length, arguments.acceptance, dtype, device)
        (time_server if arguments.clients else time_methods)(
            arguments, folder, device, prompt, text
        )


def load(arguments, folder, device):
    if arguments.quantize:
        return mtp.load(folder, arguments.quantize, dtype=arguments.dtype, device=device)[0]
    # On a GPU this brings transformers' kernels from the hub, if it has any that it can reach.
    return AutoModelForCausalLM.from_pretrained(folder, device_map=str(device))


def time_server(arguments, folder, device, prompt, text):
    """Every client asks for the same text, and the server keeps no prompt."""
    from bench.serve_process import serving  # It needs the `serve` extra.

    words = ["-m", "mtp", "serve", folder / "model", "--head", folder / "head", "--no-lookup"]
    words += ["--device", device, "--dtype", arguments.dtype, "--prefix-cache-size", 0]
    words += ["--max-num-seqs", max(arguments.clients)]
    words += ["--quantize", arguments.quantize] if arguments.quantize else []
    with serving(sys.executable, *words) as server:

        def ask(_):
            request = {"prompt": prompt, "max_tokens": len(text), "temperature": 0}
            body = request | {"model": server.name}
            answer = server.client.post("/completions", body=body, cast_to=object)["choices"][0]
            if answer["text"].split() != list(map(str, text)):
                raise ValueError("the server didn't write the planted text")

        def seconds(clients):
            start = time.perf_counter()
            with ThreadPoolExecutor(clients) as pool:
                list(pool.map(ask, range(clients)))
            return time.perf_counter() - start

        print(server.log(), end="\n\n")  # It says what the model runs on, and has any warning.
        print("| Clients | Tokens/s of all, prompts included | Seconds |\n|---|---|---|")
        for clients in arguments.clients:
            runs = [seconds(clients) for _ in range(OUR_WARM_UPS + arguments.repeats)]
            taken = statistics.median_low(runs[OUR_WARM_UPS:])
            print(f"| {clients} | {clients * len(text) / taken:.1f} | {taken:.2f} |", flush=True)


def time_methods(arguments, folder, device, prompt, text):
    base = load(arguments, folder / "model", device)
    from_hub = sum("_kernel_repo" in vars(module) for module in base.modules())
    print(f"transformers runs {from_hub} of the model's modules on kernels from the hub.\n")

    def figures(method, warm_ups):
        return measure(method, warm_ups, prompt, text, arguments.repeats, device)

    # First, so that its peak holds nothing of ours.
    briefly = [min(PEER_WARM_UP_TOKENS, len(text))]
    eager = figures(with_transformers(MethodName("plain"), base), briefly)
    head = mtp.load_head(base, folder / "head")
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
    add("--quantize", choices=["int8", "int4"], help="load with mtp.load, rounding the weights")
    add("--clients", type=at_least(1), nargs="+", help="time `mtp serve` instead, with that many")
    try:
        run(parser.parse_args(words))
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
