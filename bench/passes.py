"""What a pass of the fused target costs, beside just reading its weights.

All measurements take turns in one run, so that a change in load moves them alike.
"""

import argparse
import statistics
import sys
from collections import defaultdict
from functools import partial

import torch

import mtp
from bench import hardware, llama_bench
from bench.base_passes import FusedPasses, plain_pass, weights_read
from bench.timing import timed
from mtp.cli.models import prepare
from mtp.cli.options import add_base_options, add_prompt_options, at_least
from mtp.evaluate.prompts import encoded_sample
from mtp.generation.models import Models
from mtp.model.linear import format_shares, is_quantized

WIDTHS = (1, 2, 4, 6, 8, 12, 16)
WARM_UPS = 2
IN_PLACE, FLAT = "Reading the weights where they lie", "Reading one flat buffer"
PROMPT, PLAIN = "Fused, the prompt", "transformers, 1 row"


def fused_name(width):
    return f"Fused, {width} row{'s' * (width > 1)}"


def reader(tensors):
    """Return a function that sums the bytes as 32-bit floats, which only memory holds back."""
    raw = [tensor.flatten().view(torch.uint8) for tensor in tensors]
    words = [data[: len(data) // 4 * 4].view(torch.float32) for data in raw]
    return lambda: [piece.sum() for piece in words]


@torch.inference_mode()
def median_seconds(base, arguments):
    """Return the seconds of each measurement of ours, and of each peer's of the same."""
    context = arguments.context
    torch.manual_seed(0)
    ids = torch.randint(base.config.vocab_size, (1, context + max(WIDTHS)), device=base.device)
    prompt, tokens = ids[:, :context], ids[0, context:].tolist()
    fused, weights = FusedPasses(base, prompt, max(WIDTHS)), weights_read(base)
    with fused.after_prompt() as verify:
        # Written, since untouched pages would all be one page of zeros.
        flat = torch.cat([weight.flatten().view(torch.uint8) for weight in weights])
        functions = {IN_PLACE: reader(weights), FLAT: reader([flat])}
        functions |= {fused_name(width): partial(verify, tokens[:width]) for width in WIDTHS}
        functions |= {PROMPT: fused.read_prompt, PLAIN: plain_pass(base, prompt, tokens[0])}
        if arguments.rows_only:
            del functions[PROMPT], functions[PLAIN]
        seconds, peers = {name: [] for name in functions}, defaultdict(list)
        for turn in range(WARM_UPS + arguments.repeats):
            for name, function in functions.items():
                seconds[name].append(timed(function, base.device)[0])
            for peer, words in arguments.peer * (turn >= WARM_UPS):
                for name, took in peer_seconds(words, arguments.model, context).items():
                    peers[peer, name].append(took)
    ours = {name: statistics.median(times[WARM_UPS:]) for name, times in seconds.items()}
    return ours, {key: statistics.median(times) for key, times in peers.items()}


def peer_seconds(words, file, context):
    """Return each test's seconds at its best setting, under the name of ours that matches it."""
    seconds = defaultdict(list)
    for test in llama_bench.results(words, file):
        rows, tokens = test["n_prompt"], test["n_gen"]
        name = fused_name(1) if tokens else PROMPT if rows == context else fused_name(rows)
        seconds[name].append(min(test["samples_ns"]) / 1e9 / (tokens or 1))
    return {name: min(times) for name, times in seconds.items()}


def report(seconds, peers, size, context):
    one = seconds[fused_name(1)]
    notes = {
        name: f"{size / seconds[name] / 1e9:.1f} GB/s; one row has {seconds[name] / one:.0%} of it"
        for name in (IN_PLACE, FLAT)
    }
    if PROMPT in seconds:
        notes[PROMPT] = f"{context / seconds[PROMPT]:,.0f} tokens/s"
    print("| What | ms | Over one row | |\n|---|---|---|---|")
    for name, took in seconds.items():
        print(f"| {name} | {took * 1e3:.2f} | {took / one:.2f} | {notes.get(name, '')} |")
    if peers:
        print("\n| Peer | What | ms | Our speed over theirs |\n|---|---|---|---|")
    for (peer, name), took in peers.items():
        ratio = f"{took / seconds[name]:.2f}" if name in seconds else ""
        print(f"| {peer} | {name.removeprefix('Fused, ')} | {took * 1e3:.2f} | {ratio} |")


def unequal_texts(base, prompts, max_new_tokens):
    """List the prompts whose texts differ. Widens `base` in place, to hold no second model."""

    def texts(generate):
        options = {"max_new_tokens": max_new_tokens, "do_sample": False}
        inputs = (torch.tensor([prompt], device=base.device) for prompt in prompts)
        return [generate(ids, attention_mask=torch.ones_like(ids), **options) for ids in inputs]

    ours = texts(partial(mtp.generate, base, None))
    if reason := next((out.stats.target_reason for out in ours if out.stats.target_reason), ""):
        raise ValueError(f"the fused target didn't decode, as {reason}")
    pairs = enumerate(zip(ours, texts(base.float().generate), strict=True), start=1)
    return [number for number, (out, plain) in pairs if not torch.equal(out.sequences, plain)]


def run(arguments):
    models = Models(prepare(arguments))
    base, tokenizer = models.ours, models.tokenizer
    if arguments.check and is_quantized(base):
        raise ValueError("--check is for float weights; `mtp eval` compares a quantised model's")
    seconds, peers = median_seconds(base, arguments)
    size = sum(weight.nbytes for weight in weights_read(base))
    dtype = "+".join(format_shares(base)) or str(base.dtype).removeprefix("torch.")
    print(hardware.describe(base.device))
    print(
        f"{size / 1e6:,.0f} MB of {dtype} weights, a context of {arguments.context}, "
        f"medians of {arguments.repeats}\n"
    )
    report(seconds, peers, size, arguments.context)
    if arguments.check:
        sample = encoded_sample(arguments.prompts, arguments.sample, tokenizer, arguments.raw)
        unequal = unequal_texts(base, [ids for _, ids in sample], arguments.max_new_tokens)
        print(f"\n{len(sample) - len(unequal)} of {len(sample)} texts equal plain fp32 decoding's.")
        if unequal:
            sys.exit(f"These prompts of the sample differ: {', '.join(map(str, unequal))}.")


def main(words=None):
    parser = argparse.ArgumentParser(description=__doc__)
    add_base_options(parser)
    add_prompt_options(parser)
    add = parser.add_argument
    add("--context", type=at_least(1), default=100, help="the prompt's tokens (default: 100)")
    add("--repeats", type=at_least(1), default=15, help="default: 15")
    add("--check", action="store_true", help="compare texts with plain fp32 decoding's")
    add("--rows-only", action="store_true", help="time neither the prompt nor transformers")
    llama_bench.add_peer_option(
        parser,
        "a llama-bench with its tests, such as `-n 8 -p 4,100`, to run on the same GGUF file",
    )
    try:
        run(parser.parse_args(words))
    except ValueError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
