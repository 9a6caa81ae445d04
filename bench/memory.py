"""What decoding with the head adds in time and peak memory, as the prompt grows tenfold (Linux).

Fails if either addition grows faster than the prompt.
"""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

import mtp
from bench import hardware
from bench.loading import resident
from mtp.cli.base_model import load_base
from mtp.cli.options import add_base_options, at_least

GROWTH = 10
DRAFTS = 3  # Fixed, so that both lengths do the same work for each pass.
MEMORY_NOISE = 10  # MB by which equal runs differ


class Run(NamedTuple):
    seconds: float
    own_seconds: float  # outside the base's passes
    megabytes: float
    hardware: str


def measure(arguments, length, with_head):
    base, _ = load_base(arguments)
    head = mtp.load_head(base, arguments.head) if with_head else None
    torch.manual_seed(0)
    prompt = torch.randint(len(base.get_input_embeddings().weight), (1, length)).to(base.device)
    count = arguments.max_new_tokens
    for ids in (prompt[:, :16], prompt):  # The first warms up.
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
        options["attention_mask"] = torch.ones_like(ids)
        Path("/proc/self/clear_refs").write_text("5")  # Loading's peak would hide decoding's.
        start, own = time.perf_counter(), 0.0
        if with_head:
            phases = mtp.generate(base, head, ids, DRAFTS, **options).stats.seconds
            own = phases["draft"] + phases["other"]
        else:
            base.generate(ids, **options).cpu()
        seconds = time.perf_counter() - start
    if base.device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(base.device)
    else:
        peak = resident("VmHWM")
    return Run(seconds, own, peak / 1e6, hardware.describe(base.device))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_base_options(parser)
    parser.add_argument("--head")
    parser.add_argument("--prompt-tokens", type=at_least(1), default=300, help="of the shorter")
    parser.add_argument("--max-new-tokens", type=at_least(1), default=32)
    arguments = parser.parse_args()
    print("| Prompt | Plain, s | Ours, s | Outside the base, s | Plain, MB | Ours, MB |")
    print("|---|---|---|---|---|---|")
    seconds, megabytes = [], []
    # A process for each run, as freed memory stays with a process.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for length in (arguments.prompt_tokens, GROWTH * arguments.prompt_tokens):
            plain, ours = pool.map(measure, [arguments] * 2, [length] * 2, [False, True])
            print(
                f"| {length} | {plain.seconds:.2f} | {ours.seconds:.2f} | {ours.own_seconds:.2f} "
                f"| {plain.megabytes:.0f} | {ours.megabytes:.0f} |"
            )
            # A gain from accepted drafts must not hide our own work.
            seconds.append(max(ours.seconds - plain.seconds, ours.own_seconds))
            megabytes.append(max(ours.megabytes - plain.megabytes, MEMORY_NOISE))
    time_growth, memory_growth = (long / short for short, long in (seconds, megabytes))
    print(
        f"\n{ours.hardware}\nFor {GROWTH} times the prompt, the added time grows {time_growth:.1f} "
        f"times, and the added memory (taken as {MEMORY_NOISE} MB at least) {memory_growth:.1f}."
    )
    if max(time_growth, memory_growth) > GROWTH:
        sys.exit("That is more than linear.")


if __name__ == "__main__":
    main()
