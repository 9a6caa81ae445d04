"""Tokens per pass of the head alone with 3 drafts, and what reading fewer bytes costs in them.

Greedy text doesn't depend on the drafts, so each text is written once and then replayed.
"""

import argparse
from collections import Counter, defaultdict

import torch
from rich.progress import track

import mtp
from mtp.cli.models import prepare
from mtp.cli.options import add_base_options, add_head_options, add_prompt_options
from mtp.evaluate.prompts import encoded_sample
from mtp.generation.models import load_base
from mtp.target.interface import prefill
from mtp.target.prompts import PromptBatch
from mtp.target.selection import Targets

DRAFTS = 3


def count_passes(head, text, hidden, prompt_length):
    """Count the passes that `mtp.generate` would take for `text`."""
    drafter, appended, known, passes = mtp.Drafter(head), 0, prompt_length + 1, 1
    while known < text.shape[1]:
        draft = drafter.propose(
            text[:, appended + 1 : known], hidden[:, appended : known - 1], DRAFTS
        )
        truth = text[:, known : known + DRAFTS]
        accepted = int((draft.tokens[:, : truth.shape[1]] == truth).cumprod(-1).sum())
        appended, known, passes = known - 1, known + accepted + 1, passes + 1
    return passes


def states_of(base, targets, text):
    prompt = PromptBatch.of_tokens(text.tolist())
    target, _ = targets.open(base, prompt, 0)
    target.add(prompt, 0)
    return prefill(target)[0].states[None].clone()


def variants(base, source, backend):
    heads = {}
    for vocabulary in ("whole", "draft"):
        for precision in ("float", "int8"):
            head = heads[f"{vocabulary}, {precision}"] = mtp.load_head(base, source, backend)
            head.set_draft_int8(precision == "int8")
            if vocabulary == "whole":
                head.set_draft_vocab(None)
    return heads


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for add_options in (add_base_options, add_head_options, add_prompt_options):
        add_options(parser)
    arguments = parser.parse_args()
    base, tokenizer = load_base(prepare(arguments))
    source = arguments.head, arguments.backend
    head, heads = mtp.load_head(base, *source), variants(base, *source)
    totals, targets = defaultdict(Counter), Targets()
    sample = encoded_sample(arguments.prompts, arguments.sample, tokenizer, arguments.raw)
    for task, prompt in track(sample, "Decoding"):
        ids = torch.tensor([prompt], device=base.device)
        options = {"max_new_tokens": arguments.max_new_tokens, "do_sample": False}
        options["attention_mask"] = torch.ones_like(ids)
        out = mtp.generate(base, head, ids, DRAFTS, lookup=False, **options)
        text = out.sequences
        hidden = states_of(base, targets, text).to(head.output)
        counts = Counter({n: count_passes(h, text, hidden, ids.shape[1]) for n, h in heads.items()})
        counts.update(tokens=out.stats.new_tokens, generate=out.stats.passes)
        for group in (task, "~all"):
            totals[group] += counts

    columns = ["generate", *heads]
    print(
        "generate: mtp.generate with the head as saved. Others: replayed, by vocabulary and weights"
    )
    print(f"{'':16}" + "".join(f"{name:>14}" for name in columns))
    for group, counts in sorted(totals.items()):
        figures = "".join(f"{counts['tokens'] / counts[name]:14.3f}" for name in columns)
        print(f"{group.lstrip('~'):16}{figures}")


if __name__ == "__main__":
    main()
