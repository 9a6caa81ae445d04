"""Time and peak memory beside plain decoding's, as the prompt grows tenfold (Linux).

Fails if our peak is over plain decoding's by more than the head's weights and 300 MB, or if
anything grows faster than the prompt, attention's own arithmetic aside.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import torch

import mtp
from bench import hardware
from bench.peaks import peak_bytes, reset_peak
from bench.timing import timed
from mtp.cli.models import prepare
from mtp.cli.options import add_base_options, at_least
from mtp.generation.models import load_base
from mtp.target.runner import attention_windows
from mtp_kernels.backend import resolve_backend

GROWTH = 10
DRAFTS = 3  # Fixed, so that both lengths do the same work for each pass.
MEMORY_ALLOWANCE = 300  # MB
MEMORY_NOISE = 10  # MB by which equal runs differ
TIME_NOISE = 1.2  # the factor by which the best of a few equal runs differs
PROMPT_REPEATS = 3


class Run(NamedTuple):
    seconds: float
    megabytes: float  # at the peak
    call_megabytes: float  # of those, what the call took
    # The rest is only for ours.
    own_seconds: float = 0.0  # outside the base's passes
    prompt_seconds: float = 0.0
    later_seconds: float = 0.0
    prompt_products: float = 0.0
    head_megabytes: float = 0.0
    setting: str = ""


def prompt_products(base, length):
    """Count a prompt's multiplications: in the layers' matrices, and in attention."""
    config = base.config.get_text_config()
    outer = base.get_input_embeddings().weight, base.get_output_embeddings().weight
    matrices = sum(p.numel() for p in base.parameters() if all(p is not other for other in outer))
    heads = config.num_attention_heads
    width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
    seen = torch.arange(1, length + 1)
    pairs = sum(int(seen.clamp_max(window).sum()) for window in attention_windows(base))
    return length * matrices + 2 * width * pairs


def measure(arguments, length, with_head):
    base, _ = load_base(prepare(arguments))
    head = mtp.load_head(base, arguments.head) if with_head else None
    torch.manual_seed(0)
    prompt = torch.randint(len(base.get_input_embeddings().weight), (1, length)).to(base.device)

    def generate(ids, count=arguments.max_new_tokens):
        options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
        options["attention_mask"] = torch.ones_like(ids)
        if with_head:
            return mtp.generate(base, head, ids, DRAFTS, **options)
        return base.generate(ids, **options)

    generate(prompt[:, :16])
    before = reset_peak(base.device)  # Loading's peak would hide decoding's.
    seconds, out = timed(partial(generate, prompt), base.device)
    peak = peak_bytes(base.device)
    run = Run(seconds, peak / 1e6, (peak - before) / 1e6)
    if not with_head:
        return run
    phases = out.stats.seconds
    again = [generate(prompt, 1).stats.seconds for _ in range(PROMPT_REPEATS - 1)]
    dtype = str(base.dtype).removeprefix("torch.")
    return run._replace(
        own_seconds=phases["draft"] + phases["other"],
        prompt_seconds=min(each["prompt"] for each in (phases, *again)),
        later_seconds=seconds - phases["prompt"],
        prompt_products=prompt_products(base, length),
        head_megabytes=sum(weight.nbytes for weight in head.parameters()) / 1e6,
        setting=f"{hardware.describe(base.device)}; {dtype} on both sides; the "
        f"{out.stats.target} target",
    )


def checks(short, long):
    """Take each length's plain run and ours, and yield what is checked, its value and its limit."""
    for name, (plain, ours) in (("shorter", short), ("longer", long)):
        limit = ours.head_megabytes + MEMORY_ALLOWANCE
        yield f"MB over plain decoding, {name} prompt", ours.megabytes - plain.megabytes, limit

    def growth(quantity):
        return quantity(*long) / quantity(*short)

    # A gain from accepted drafts must not hide our own work.
    added = growth(lambda plain, ours: max(ours.seconds - plain.seconds, ours.own_seconds))
    yield "Growth of the time that we add", added, GROWTH
    added = growth(lambda plain, ours: max(ours.megabytes - plain.megabytes, MEMORY_NOISE))
    yield "Growth of the memory that we add", added, GROWTH
    taken = long[1].call_megabytes / (short[1].call_megabytes + MEMORY_NOISE)
    yield "Growth of the memory that our call takes", taken, GROWTH
    explained = TIME_NOISE * growth(lambda _, ours: ours.prompt_products) / GROWTH
    per_token = growth(lambda _, ours: ours.prompt_seconds) / GROWTH
    yield "Growth of the prompt's time per token", per_token, explained
    yield "Growth of the time after the prompt", growth(lambda _, ours: ours.later_seconds), GROWTH


def build_kernels():
    resolve_backend("auto", torch.zeros(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_base_options(parser)
    parser.add_argument("--head")
    parser.add_argument("--prompt-tokens", type=at_least(1), default=300, help="of the shorter")
    parser.add_argument("--max-new-tokens", type=at_least(1), default=32)
    arguments = parser.parse_args()
    print("| Prompt | Plain, s | Ours, s | Our prompt, s | Outside the base, s ", end="")
    print("| Plain, MB | Ours, MB |\n|---|---|---|---|---|---|---|")
    runs = []
    # A process for each run, as freed memory stays with a process.
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        pool.submit(build_kernels).result()  # Or a first run would hold the compiler's memory.
        for length in (arguments.prompt_tokens, GROWTH * arguments.prompt_tokens):
            plain, ours = pool.map(measure, [arguments] * 2, [length] * 2, [False, True])
            print(
                f"| {length} | {plain.seconds:.2f} | {ours.seconds:.2f} "
                f"| {ours.prompt_seconds:.2f} | {ours.own_seconds:.2f} "
                f"| {plain.megabytes:.0f} | {ours.megabytes:.0f} |",
                flush=True,
            )
            runs.append((plain, ours))
    print(f"\n{ours.setting}\n\n| Check | Value | Limit |\n|---|---|---|")
    results = list(checks(*runs))
    for name, value, limit in results:
        print(f"| {name} | {value:.2f} | {limit:.2f} |")
    if failed := [name for name, value, limit in results if value > limit]:
        sys.exit(f"Over the limit: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
