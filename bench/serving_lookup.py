"""What lookup adds to the head in vLLM 0.35, in tokens per pass.

Greedy text doesn't depend on the drafts. So each text is written once, and then replayed through
the head and the speculator's own kernel. Without a GPU, set TRITON_INTERPRET=1.
"""

import argparse
from collections import Counter, defaultdict

import torch
from acceptance import states_of

import mtp
from mtp.cli.models import prepare
from mtp.cli.options import add_base_options, add_head_options, add_prompt_options
from mtp.data.chat import encode_prompt
from mtp.draft.step import FusedStep, backend_of
from mtp.evaluate.prompts import read_prompts, sample
from mtp.generation.models import load_base
from mtp.target.selection import Targets
from mtp.vllm_plugin.lookup import choose_drafts
from mtp.vllm_plugin.speculation import DEFAULT_DRAFTS
from mtp_kernels.settings import AttentionMetadata


def count_passes(head, text, hidden, prompt_length, lookup):
    """Count the passes that vLLM would take for `text` [1, seq], the prompt's included."""
    step, length = FusedStep(head.draft_weights(), backend_of(head), 1), text.shape[1]
    step.reserve(length)
    places, hidden = torch.arange(length + 1, device=text.device), step.inputs(hidden)

    def pick(start, states):
        stop = start + states.shape[1]
        metadata = AttentionMetadata.of_text(places[None, start:stop])
        x = step.forward(0, text[:, start + 1 : stop + 1], states, metadata)
        return step.pick(x[:, -1:], 1, 1.0, None)

    appended, known, passes = 0, prompt_length + 1, 1
    while known < length:
        start, states, accepted = appended, hidden[:, appended : known - 1], 0
        while accepted < min(DEFAULT_DRAFTS, length - known):
            states, draft, probability = pick(start, states)
            if lookup:  # The drafts so far were right, so they are the text's next tokens.
                row = text.int(), places[known, None].int(), places[:1], text[:, known:]
                guess = draft.flatten(), probability.flatten()
                draft = choose_drafts(*guess, *row, places[accepted], head.config.vocab_size)
            if draft.item() != text[0, known + accepted]:
                break
            start, accepted = known - 1 + accepted, accepted + 1
        appended, known, passes = known - 1, known + accepted + 1, passes + 1
    return passes


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for add_options in (add_base_options, add_head_options, add_prompt_options):
        add_options(parser)
    parser.add_argument("--categories", nargs="+", help="only these of --prompts")
    arguments = parser.parse_args()
    prompts = read_prompts(arguments.prompts)
    known = {prompt.category for prompt in prompts}
    wanted = set(arguments.categories or known)
    if not wanted <= known:
        parser.error(f"--categories must be among {', '.join(sorted(known))}")
    base, tokenizer = load_base(prepare(arguments))
    head = mtp.load_head(base, arguments.head, arguments.backend)
    totals, targets = defaultdict(Counter), Targets()
    for prompt in sample((p for p in prompts if p.category in wanted), arguments.sample):
        ids = encode_prompt(tokenizer, prompt.messages, prompt.tools, arguments.raw)
        ids = torch.tensor([ids], device=base.device)
        options = {"max_new_tokens": arguments.max_new_tokens, "do_sample": False}
        out = mtp.generate(base, head, ids, attention_mask=torch.ones_like(ids), **options)
        text, length = out.sequences, ids.shape[1]
        replay = head, text, states_of(base, targets, text).to(head.output), length
        counts = {"alone": count_passes(*replay, False), "lookup": count_passes(*replay, True)}
        for task in (prompt.category, "all"):
            totals[task].update(counts, tokens=text.shape[1] - length, prompts=1)
    print("| Task | Prompts | The head alone | With lookup | Gain |", "|---" * 5 + "|", sep="\n")
    for task, sums in sorted(totals.items(), key=lambda item: item[0] == "all"):
        alone, both = (sums["tokens"] / sums[name] for name in ("alone", "lookup"))
        print(f"| {task} | {sums['prompts']} | {alone:.2f} | {both:.2f} | {both / alone - 1:.0%} |")


if __name__ == "__main__":
    main()
