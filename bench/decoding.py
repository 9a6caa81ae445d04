"""Greedy decoding with and without the head, taking turns on each prompt."""

import time
from collections import Counter, defaultdict

import torch
from rich.progress import track

import mtp
from bench import hardware, prompts
from mtp.cli.base_model import load_base

SHORT_PROMPT = 256
METHODS = {"default": {}, "no drafts": {"num_draft_tokens": 0}}


def main():
    arguments = prompts.parser(__doc__).parse_args()
    base, tokenizer = load_base(arguments)
    head = mtp.load_head(base, arguments.head)

    def decode(method, ids):
        options = {"max_new_tokens": arguments.max_new_tokens, "do_sample": False}
        options["attention_mask"] = torch.ones_like(ids)
        start = time.perf_counter()
        if method == "plain":
            text = base.generate(ids, **options).cpu()
            passes = text.shape[1] - ids.shape[1]
        else:
            out = mtp.generate(base, head, ids, **METHODS[method], **options)
            text, passes = out.sequences.cpu(), out.stats.passes
        seconds = time.perf_counter() - start
        return text, Counter(seconds=seconds, passes=passes, tokens=text.shape[1] - ids.shape[1])

    sample = prompts.sample(arguments, tokenizer, base.device)
    order = ["plain", *METHODS]
    for method in order:  # Pages the weights in and compiles kernels.
        decode(method, sample[0][1][:, -8:])
    totals, equal = defaultdict(lambda: defaultdict(Counter)), 0
    for task, ids in track(sample, "Decoding", refresh_per_second=0.2):
        order.append(order.pop(0))
        runs = {method: decode(method, ids) for method in order}
        equal += all(torch.equal(text, runs["plain"][0]) for text, _ in runs.values())
        for group in (task, "~short" if ids.shape[1] <= SHORT_PROMPT else "~long", "~~all"):
            for method, (_, counts) in runs.items():
                totals[group][method] += counts

    print(f"{hardware.describe(base.device)}, {base.dtype}")
    print(f"{equal} of {len(sample)} texts equal; short means up to {SHORT_PROMPT} tokens")
    line = "{:16}{:>16}{:>16}{:>10}{:>17}{:>20}".format
    print(
        line("", "plain tokens/s", "ours tokens/s", "speed-up", "tokens per pass", "without drafts")
    )
    for group, counts in sorted(totals.items()):
        rate = {method: c["tokens"] / c["seconds"] for method, c in counts.items()}
        ours, idle = (f"{rate[method] / rate['plain']:.2f}x" for method in METHODS)
        per_pass = f"{counts['default']['tokens'] / counts['default']['passes']:.2f}"
        rates = f"{rate['plain']:.1f}", f"{rate['default']:.1f}"
        print(line(group.lstrip("~"), *rates, ours, per_pass, idle))


if __name__ == "__main__":
    main()
