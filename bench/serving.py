"""Should I switch? One model in vLLM: plain, with n-grams, with its built-in head and with ours.

Every method answers the same prompts greedily, under vLLM's defaults, which include CUDA graphs.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.settings import declared_layers
from mtp.cli.main import main as mtp_command
from mtp.cli.options import at_least
from mtp.errors import CheckpointError
from mtp.evaluate.prompts import encode, read_prompts
from mtp.vllm_plugin import speculative_config

METHODS = ("ngram", "built-in", "ours")
TASKS = (
    "Explain {} to a beginner.",
    "Write a short story that involves {}.",
    "What are the advantages and drawbacks of {}?",
    "Write a Python class that models {}.",
    "Draft an email to my manager about {}.",
    "List five common mistakes that people make about {}.",
    "Outline a one-hour lesson on {}.",
    "How might {} change over the next twenty years?",
)
TOPICS = (
    *("public libraries", "compound interest", "solar power", "train timetables"),
    *("beekeeping", "online chess", "weather forecasts", "hospital waiting lists"),
)


class DraftClock:
    """Added to vLLM's worker, to time its drafter without making a GPU wait."""

    def start_draft_clock(self):
        runner, self.draft_spans = self.model_runner, []
        drafter = getattr(runner, "speculator", None) or getattr(runner, "drafter", None)
        if drafter is None:  # Only a pipeline's last stage drafts.
            return
        propose = drafter.propose

        def timed(*arguments, **options):
            start = self._draft_mark()
            drafts = propose(*arguments, **options)
            self.draft_spans.append((start, self._draft_mark()))
            return drafts

        drafter.propose = timed

    def take_draft_seconds(self):
        spans, self.draft_spans = self.draft_spans, []
        if self.device.type != "cuda":
            return sum(end - start for start, end in spans)
        torch.cuda.synchronize()
        return sum(start.elapsed_time(end) for start, end in spans) / 1000

    def _draft_mark(self):
        if self.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", metavar="MODEL")
    add("--head", help="a head folder (default: the model's own head, or the one we ship)")
    add("--methods", nargs="+", choices=METHODS, help="besides plain (default: all that apply)")
    add("--concurrency", nargs="+", type=at_least(1), default=[1, 8, 64])
    add("--requests", type=at_least(1), default=16, help="at least this many at each concurrency")
    add("--max-new-tokens", type=at_least(1), default=128)
    add("--num-draft-tokens", type=at_least(1), default=3)
    add("--prompts", type=Path, help="text, CSV or JSON lines (default: 64 built in)")
    add("--max-prompt-tokens", type=at_least(1), default=512, help="leave out longer prompts")
    add("--engine-args", type=json.loads, default={}, help="JSON: more arguments for vllm.LLM")
    add("--json", type=Path, help="write the figures to this file too")
    return parser.parse_args(argv)


def speculative_configs(arguments, scratch):
    """Map each method to its `speculative_config`, plain first."""
    drafts = {"num_speculative_tokens": arguments.num_draft_tokens}
    has_head = declared_layers(Checkpoint(arguments.model).config)
    methods = arguments.methods or [m for m in METHODS if has_head or m != "built-in"]
    configs = {"plain": None}
    if "ngram" in methods:
        lookup = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
        configs["ngram"] = {"method": "ngram"} | lookup | drafts
    if "built-in" in methods:
        configs["built-in"] = {"method": "mtp"} | drafts
    if "ours" in methods:
        head = arguments.head
        if head is None and has_head:
            head = scratch / "head"
            if mtp_command(["extract", arguments.model, "--out", str(head)]):
                raise CheckpointError("leave our head out with --methods ngram built-in")
        configs["ours"] = speculative_config(arguments.model, head, arguments.num_draft_tokens)
    return configs


def encoded_prompts(arguments, tokenizer):
    if arguments.prompts:
        chats = [prompt.messages for prompt in read_prompts(arguments.prompts)]
    else:
        texts = [task.format(topic) for task in TASKS for topic in TOPICS]
        texts = [texts[index * 9 % len(texts)] for index in range(len(texts))]
        chats = [[{"role": "user", "content": text}] for text in texts]
    encoded = [encode(tokenizer, chat) for chat in chats]
    short = [ids for ids in encoded if len(ids) <= arguments.max_prompt_tokens]
    if not short:
        raise SystemExit("no prompt is short enough; raise --max-prompt-tokens")
    return short


def serve(llm, prompts, concurrency, max_tokens):
    """Answer the prompts, `concurrency` at a time. Return texts, seconds, steps and passes."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    engine, waiting, texts, steps = llm.llm_engine, deque(enumerate(prompts)), {}, 0
    greedy = SamplingParams(
        temperature=0, max_tokens=max_tokens, output_kind=RequestOutputKind.DELTA
    )
    passes, start = 0, time.perf_counter()
    while waiting or engine.has_unfinished_requests():
        while waiting and engine.get_num_unfinished_requests() < concurrency:
            index, ids = waiting.popleft()
            texts[index] = []
            engine.add_request(str(index), {"prompt_token_ids": ids}, greedy)
        outputs = engine.step()
        steps, passes = steps + bool(outputs), passes + len(outputs)
        for output in outputs:
            texts[int(output.request_id)] += output.outputs[0].token_ids
    return list(texts.values()), time.perf_counter() - start, steps, passes


def draft_counts(llm):
    """Return the passes that had drafts, and then the accepted drafts at each position."""
    metrics = llm.get_metrics()
    passes = sum(m.value for m in metrics if m.name == "vllm:spec_decode_num_drafts")
    rows = [m.values for m in metrics if m.name == "vllm:spec_decode_num_accepted_tokens_per_pos"]
    return torch.tensor([passes, *map(sum, zip(*rows, strict=True))])


def measure(arguments, config):
    """Start an engine, and return its figures at each concurrency."""
    from vllm import LLM

    options = {"max_num_seqs": max(arguments.concurrency), "disable_log_stats": False}
    # Prompts come again at each concurrency, and must cost the same each time.
    options |= {"enable_prefix_caching": False, "speculative_config": config}
    options |= {"worker_extension_cls": f"{__spec__.name if __spec__ else 'serving'}.DraftClock"}
    llm = LLM(arguments.model, **(options | arguments.engine_args))
    pool, rows = encoded_prompts(arguments, llm.get_tokenizer()), []
    if config:
        llm.collective_rpc("start_draft_clock")

    def draft_seconds():
        return max(llm.collective_rpc("take_draft_seconds")) if config else 0.0

    for concurrency in arguments.concurrency:
        count = max(concurrency, arguments.requests)
        prompts = [pool[index * len(pool) // count] for index in range(count)]
        serve(llm, [ids[-4:] for ids in prompts[:concurrency]], concurrency, 4)  # warms up
        draft_seconds()
        before = draft_counts(llm)
        texts, seconds, steps, passes = serve(llm, prompts, concurrency, arguments.max_new_tokens)
        drafting, (drafted, *accepted) = draft_seconds(), (draft_counts(llm) - before).tolist()
        tokens = sum(map(len, texts))
        rows.append(
            {
                "concurrency": concurrency,
                "tokens_per_second": tokens / seconds,
                "tokens_per_pass": tokens / passes,
                "accepted_by_position": [hits / drafted for hits in accepted if drafted],
                "draft_ms_per_step": 1000 * drafting / steps,
                "verify_ms_per_step": 1000 * (seconds - drafting) / steps,
                "texts": texts,
            }
        )
    llm.llm_engine.engine_core.shutdown()
    return rows


def compared(measured):
    """Return one row for each concurrency and method, with its ratio to plain vLLM."""
    rows = []
    for index, plain in enumerate(measured["plain"]):
        for method, figures in measured.items():
            row = {"method": method} | figures[index]
            same = [a == b for a, b in zip(row.pop("texts"), plain["texts"], strict=True)]
            ratio = row["tokens_per_second"] / plain["tokens_per_second"]
            rows.append(row | {"ratio": ratio, "same_text": sum(same), "requests": len(same)})
    return rows


def table(rows):
    lines = [
        "| Concurrency | Method | Tokens/s | Against plain | Tokens per pass | Accepted by position"
        " | Draft ms | Verify ms | Same text |",
        "|---" * 9 + "|",
    ]
    for row in rows:
        cells = (
            row["concurrency"],
            row["method"],
            f"{row['tokens_per_second']:.1f}",
            f"{row['ratio']:.2f}x" + (" (slower)" if row["ratio"] < 1 else ""),
            f"{row['tokens_per_pass']:.2f}",
            " ".join(f"{share:.0%}" for share in row["accepted_by_position"]),
            f"{row['draft_ms_per_step']:.1f}",
            f"{row['verify_ms_per_step']:.1f}",
            f"{row['same_text']}/{row['requests']}",
        )
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def main(argv=None):
    arguments, measured = parse_arguments(argv), {}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            configs = speculative_configs(arguments, Path(scratch))
        except CheckpointError as error:
            sys.exit(f"error: {error}")
        for method, config in configs.items():
            # A process each, so that no engine inherits another's memory or warmth.
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                measured[method] = process.submit(measure, arguments, config).result()
    rows = compared(measured)
    print(table(rows))
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=2) + "\n")


if __name__ == "__main__":
    main()
