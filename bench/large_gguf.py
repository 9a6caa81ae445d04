"""A GGUF file beside llama-bench, each side in a process of its own, as both may not fit at once.

Both sides read and write random tokens, so the weights may be random too. A head then guesses
nothing, so its acceptance is planted: it runs as usual, and its first guess is replaced.
"""

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import torch

import mtp
from bench import hardware, llama_bench
from bench.loading import resident
from mtp.cli.options import add_draft_vocab_option, at_least
from mtp.draft.model import ModelProposer
from mtp.draft.tree import Drafting
from mtp.engine.engine import Engine
from mtp.engine.request import Request
from mtp.engine.sampler import Sampler, SamplingParams
from mtp.train.start import head_config

PROMPT, PLAIN, DRAFTED = "Reading a prompt", "Without drafts", "With planted drafts"
SHORT_PROMPT = 8
WARM_UP_TOKENS = 48  # for the budget to learn what a draft costs


class Scripted(Sampler):
    def __init__(self, script):
        super().__init__(SamplingParams(len(script)))
        self.script = script

    def _choose(self, logits, best):
        return self.script[len(self.tokens)]


def planted(sampler, acceptance):
    """Make the head's first guess right that often, and as sure as that. Its others are wrong."""
    rng, note = random.Random(0), ModelProposer.note
    places = range(len(sampler.script))
    easy = set(rng.sample(places, round(acceptance * len(places))))

    def replace(proposer, row, branch, tokens, chances):
        if (place := len(sampler.tokens) + len(branch)) in easy:
            tokens = [sampler.script[place], *tokens[1:]]
        note(proposer, row, branch, tokens, [acceptance, *[1e-4] * (len(tokens) - 1)])

    return patch.object(ModelProposer, "note", replace)


def answer(base, drafting, prompt_tokens, new_tokens, acceptance):
    """Return the tokens per second of the prompt and after the first token, and those per pass."""
    ids = torch.randint(base.config.vocab_size, (prompt_tokens + new_tokens,)).tolist()
    sampler, engine = Scripted(ids[prompt_tokens:]), Engine(base, drafting)
    engine.add(request := Request.of_tokens(ids[:prompt_tokens], [sampler]))
    with planted(sampler, acceptance):
        start = time.perf_counter()
        while not sampler.tokens and engine.has_work:
            engine.step()
        first = time.perf_counter()
        while engine.has_work:
            engine.step()
        rest = time.perf_counter() - first
    if request.error or request.stats.target != "fused":
        raise ValueError(request.error or request.stats.target_reason)
    later = new_tokens - 1
    return prompt_tokens / (first - start), later / rest, later / max(request.stats.passes - 1, 1)


def load_head(base, arguments):
    """A random one is of ERNIE's kind: a dense block of the base's sizes, stored in bf16."""
    with tempfile.TemporaryDirectory() as folder:
        if is_random := arguments.head == "random":
            shape = base.config.vocab_size, base.config.hidden_size
            config = head_config(base.config, *shape)
            matrix = torch.zeros((), dtype=torch.bfloat16).expand(shape)
            mtp.Head(config, matrix, matrix).save_pretrained(folder)
        source = folder if is_random else arguments.head
        return mtp.load_head(base, source, draft_vocab=arguments.draft_vocab)


def ours(arguments):
    torch.manual_seed(0)
    base, _ = mtp.load(arguments.file, device="cpu")
    plain, speeds, notes = Drafting(None, 0), {}, {}
    lengths = SHORT_PROMPT, arguments.new_tokens, arguments.acceptance
    if arguments.head != "none":
        drafting = Drafting(load_head(base, arguments), lookup=False)
        answer(base, drafting, SHORT_PROMPT, WARM_UP_TOKENS, arguments.acceptance)
        _, speeds[DRAFTED], notes["Tokens per pass"] = answer(
            base, drafting, SHORT_PROMPT, 3 * arguments.new_tokens, arguments.acceptance
        )
    answer(base, plain, SHORT_PROMPT, 2, 0)
    speeds[PLAIN] = answer(base, plain, *lengths)[1]
    speeds[PROMPT] = answer(base, plain, arguments.prompt_tokens, 1, 0)[0]
    notes["Peak memory less the file's size, in GB"] = (
        resident("VmHWM") - arguments.file.stat().st_size
    ) / 1e9
    return speeds, notes


def peer(words, arguments):
    """Return a llama-bench's speeds, at the best of any settings that `words` list."""
    sizes = ["-p", str(arguments.prompt_tokens), "-n", str(arguments.new_tokens), "-r", "1"]
    speeds = defaultdict(float)
    for test in llama_bench.results([*words, *sizes], arguments.file):
        name = PLAIN if test["n_gen"] else PROMPT
        speeds[name] = max(speeds[name], test["avg_ts"])
    return speeds


def run(arguments):
    rates, notes = defaultdict(list), defaultdict(list)
    for _ in range(arguments.repeats):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            speeds, others = apart.submit(ours, arguments).result()
        sides = {"Ours": speeds} | {name: peer(words, arguments) for name, words in arguments.peer}
        for side, speeds in sides.items():
            for name, speed in speeds.items():
                rates[name, side].append(speed)
        for name, value in others.items():
            notes[name].append(value)
    print(hardware.describe("cpu"))
    print(f"Tokens per second, medians of {arguments.repeats}\n")
    print("| What | Side | Each run | Median | Ours over it |\n|---|---|---|---|---|")
    for name in (PROMPT, PLAIN, DRAFTED):
        for side in sides if (name, "Ours") in rates else ():
            runs = rates[name if side == "Ours" or name == PROMPT else PLAIN, side]
            ratio = statistics.median(rates[name, "Ours"]) / statistics.median(runs)
            each = ", ".join(f"{speed:.1f}" for speed in runs)
            print(f"| {name} | {side} | {each} | {statistics.median(runs):.1f} | {ratio:.2f} |")
    print("\nThe peers never draft.")
    for name, values in notes.items():
        print(f"{name}: {statistics.median(values):.2f}")


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", type=Path)
    add("--head", help="a head, `random` for a new one, or `none` (default: the file's)")
    add_draft_vocab_option(parser)
    add("--acceptance", type=float, default=0.8, help="default: %(default)s")
    add("--prompt-tokens", type=at_least(1), default=256, help="default: %(default)s")
    add(
        "--new-tokens",
        type=at_least(2),
        default=32,
        help="thrice as many with drafts (default: 32)",
    )
    add("--repeats", type=at_least(1), default=3, help="default: %(default)s")
    llama_bench.add_peer_option(parser, "a llama-bench with its settings, such as `-fa 0,1`")
    run(parser.parse_args(words))


if __name__ == "__main__":
    main()
