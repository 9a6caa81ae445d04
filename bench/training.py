"""What `mtp train` costs.

python -m bench.training speed MODEL             corpus and training tokens per second
python -m bench.training beside MODEL CHECKOUT   those rates, over another checkout's
python -m bench.training steps                   training steps at a 7B shape, on random weights
python -m bench.training memory                  peak memory as the corpus grows tenfold (Linux)
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import replace
from itertools import islice
from pathlib import Path

import torch
from rich.progress import Progress
from transformers import Qwen2Config

from bench import hardware
from bench.loading import resident
from bench.timing import timed
from mtp.cli.models import prepare
from mtp.cli.options import add_base_options, at_least, base_option_words
from mtp.generation.models import Models
from mtp.train.corpus.dialogue import Dialogues
from mtp.train.corpus.jobs import SHARD_SHAPES, plan_shards, scripted_jobs
from mtp.train.corpus.loader import Loader
from mtp.train.corpus.local import LocalGenerator
from mtp.train.corpus.shards import STATE_DTYPE, Shard, Text, write_shard
from mtp.train.distributed import World
from mtp.train.objective.held_out import quick_acceptance
from mtp.train.recipe import Recipe
from mtp.train.run.pipeline import train
from mtp.train.run.report import Invocation
from mtp.train.run.trainer import Trainer
from mtp.train.settings import Settings
from mtp.train.start import head_config, new_head, trainable_head
from tests import tiny

SHAPES = {
    "7b": {  # Qwen2.5-7B's
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    },
    "tiny": tiny.SHAPE,
}
MAX_GROWTH = 1.1
RATE = re.compile(r"^(Training|[^:\n]+).*: ([\d,]+) tokens/s", re.MULTILINE)


def time_steps(head, batches, steps):
    device = head.output.device
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(index)) for index in range(len(batches))]
        for path, texts in zip(paths, batches, strict=True):
            texts[0] = replace(texts[0], is_held_out=True)
            write_shard(path, texts, with_states=True)
        loader = Loader([Shard(path) for path in paths], Recipe(), 0, device)
        trainer = Trainer(head, loader, Recipe(), 1000, 0, World())
        starting, _ = timed(trainer.start, device)
        trainer.step(trainer.steps_left)  # It allocates the optimiser's state.
        before = trainer.tokens_done
        seconds = [timed(lambda: trainer.step(trainer.steps_left), device)[0] for _ in range(steps)]
        held_out = loader.held_out()
        check, _ = timed(lambda: quick_acceptance(head, held_out, trainer.frequent), device)
    rate = (trainer.tokens_done - before) / sum(seconds)
    parameters = sum(parameter.numel() for parameter in head.parameters())
    print(f"Training {parameters:,} parameters in {trainer.dtype}: {rate:,.0f} tokens/s")
    print(f"Seconds: a step {statistics.median(seconds):.3f}, the start {starting:.2f}, ", end="")
    print(f"a held-out check {check:.2f}")
    if device.type == "cuda":
        print(f"Peak memory: {torch.cuda.max_memory_allocated(device) / 1e9:.1f} GB")


def speed(arguments):
    models = Models(prepare(arguments))
    base, tokenizer = models.ours, models.tokenizer
    print(hardware.describe(base.device))
    head, generator = new_head(base), LocalGenerator(base)
    generator.signature()  # The first pass loads the kernels.
    plan = islice(plan_shards(None, head.config.max_position_embeddings), arguments.shards)
    batches = []
    for job in scripted_jobs(generator, Dialogues(tokenizer, generator.end_ids), plan, 0):
        seconds, texts = timed(lambda job=job: job.write(math.inf), base.device)
        shape = f"{len(texts)} rows of {len(texts[0].tokens)}"
        print(f"Corpus, {shape}: {job.tokens / seconds:,.0f} tokens/s", flush=True)
        batches.append(texts)
    tokens = torch.tensor([text.tokens for text in batches[0][:8]])
    seconds, _ = timed(lambda: generator.passes.prefill(tokens.tolist()), base.device)
    print(f"States of given text: {tokens.numel() / seconds:,.0f} tokens/s")
    time_steps(head, batches, arguments.steps)


def beside(arguments):
    """Run `speed` in this checkout and in another, in turns, and divide their best rates."""
    model = Path(arguments.model)
    words = [str(model.resolve()) if model.exists() else arguments.model]
    words += [*base_option_words(arguments), f"--shards={arguments.shards}"]
    words += [f"--steps={arguments.steps}"]
    roots = [Path(__file__).resolve().parents[1], arguments.checkout.resolve()]
    best = [{}, {}]
    for turn in range(arguments.repeats):
        for side in (turn % 2, 1 - turn % 2):
            root = roots[side]
            paths = {"PYTHONPATH": os.pathsep.join(map(str, (root, root / "kernels")))}
            command = [sys.executable, "-m", "bench.training", "speed", *words]
            printed = subprocess.check_output(command, cwd=root, env=os.environ | paths, text=True)
            for name, rate in RATE.findall(printed):
                best[side][name] = max(best[side].get(name, 0), int(rate.replace(",", "")))
    print(printed.splitlines()[0])
    for name, ours in best[0].items():
        theirs = best[1][name]
        print(f"{name}: {ours:,} against {theirs:,} tokens/s, {ours / theirs:.2f} times")


def steps(arguments):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(hardware.describe(device))
    base = Qwen2Config(**SHAPES[arguments.shape])
    vocab, hidden = base.vocab_size, base.hidden_size
    torch.manual_seed(0)
    embeddings, output = (
        torch.randn(vocab, hidden, device=device).mul(0.02).bfloat16() for _ in range(2)
    )

    def text(length):
        states = torch.randn(length, hidden, dtype=STATE_DTYPE)
        return Text(torch.randint(vocab, [length]).tolist(), [True] * length, states)

    batches = [[text(length) for _ in range(12)] for _, length in SHARD_SHAPES]
    head = trainable_head(head_config(base, vocab, hidden), embeddings, output)
    time_steps(head, batches, arguments.steps)


def peak_of_a_run(tokens):
    with tempfile.TemporaryDirectory() as folder:
        data, rng = Path(folder, "data.jsonl"), random.Random(0)
        with data.open("w") as file:
            for _ in range(tokens // 200):
                print(json.dumps({"text": rng.randbytes(100).hex()}), file=file)
        base, settings = tiny.guessable_model()[0], Settings(None, 1, 0, (str(data),))
        quietly = Invocation("", ""), Progress(disable=True)
        train(base, tiny.byte_tokenizer(), Path(folder, "head"), settings, *quietly)
        disk = sum(path.stat().st_size for path in Path(folder).rglob("*.safetensors"))
    return resident("VmHWM"), disk


def memory(arguments):
    peaks = []
    for tokens in (arguments.tokens, 10 * arguments.tokens):
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            peak, disk = fresh.apply(peak_of_a_run, [tokens])
        peaks.append(peak)
        print(f"{tokens:,} tokens, {disk / 1e6:.0f} MB on disk: peak memory {peak / 1e6:.0f} MB")
    if peaks[1] > MAX_GROWTH * peaks[0]:
        raise SystemExit(f"The peak grew more than {MAX_GROWTH} times.")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    parsers = {run: commands.add_parser(run.__name__) for run in (speed, beside, steps, memory)}
    for run, command in parsers.items():
        command.set_defaults(run=run)
    for run in (speed, beside):
        add_base_options(parsers[run])
        parsers[run].add_argument("--shards", type=at_least(1), default=len(SHARD_SHAPES))
    parsers[beside].add_argument("checkout", type=Path, metavar="CHECKOUT")
    parsers[beside].add_argument("--repeats", type=at_least(1), default=2)
    parsers[steps].add_argument("--shape", choices=SHAPES, default="7b")
    for run in (speed, beside, steps):
        parsers[run].add_argument("--steps", type=at_least(1), default=8)
    parsers[memory].add_argument("--tokens", type=at_least(1000), default=100_000)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
