"""Tokens per pass against the size of the corpus, for heads that are trained already."""

import argparse
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

import mtp
from bench.answers import answers
from mtp.cli.models import prepare
from mtp.cli.options import add_base_options, add_prompt_options
from mtp.evaluate.prompts import encoded_sample
from mtp.generation.models import load_base
from mtp.train.objective.held_out import Score, measure


def rates_by_task(heads, tasks, texts):
    groups = defaultdict(list)
    for task, text in zip(tasks, texts, strict=True):
        groups[task].append(text)
    scores = {task: measure(heads, group) for task, group in sorted(groups.items())}
    scores["all"] = [
        Score(tokens=sum(s.tokens for s in own), passes=[sum(s.passes) for s in own])
        for own in zip(*scores.values(), strict=True)
    ]
    return {task: [score.tokens_per_pass for score in row] for task, row in scores.items()}


def plot(sizes, rates, path):
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for task, row in rates.items():
        style = {"color": "black", "linewidth": 2.5} if task == "all" else {"linewidth": 1}
        axes.plot(sizes, row, "o-", markersize=4, label=task.replace("_", " "), **style)
    axes.set(xscale="log", xlabel="Tokens in the corpus", ylabel="Tokens per pass, 3 drafts")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add_base_options(parser)
    add_prompt_options(parser)
    parser.add_argument(
        "--head", nargs=2, action="append", required=True, metavar=("TOKENS", "HEAD")
    )
    parser.add_argument("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args(argv)
    sizes, sources = zip(*sorted((int(n), head) for n, head in arguments.head), strict=True)
    base, tokenizer = load_base(prepare(arguments))
    heads = [mtp.load_head(base, source, "torch") for source in sources]
    sample = encoded_sample(arguments.prompts, arguments.sample, tokenizer, arguments.raw)
    tasks, prompts = zip(*sample, strict=True)
    rates = rates_by_task(heads, tasks, answers(base, prompts, arguments.max_new_tokens))
    print(f"{'':16}" + "".join(f"{size:>12,}" for size in sizes))
    for task, row in rates.items():
        print(f"{task:16}" + "".join(f"{rate:12.3f}" for rate in row))
    if arguments.plot:
        plot(sizes, rates, arguments.plot)


if __name__ == "__main__":
    main()
