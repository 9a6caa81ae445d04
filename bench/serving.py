"""Should I switch? One model in vLLM: plain, with n-grams, with its built-in head and with ours.

Every method answers the same prompts greedily, under vLLM's defaults, which include CUDA graphs.
The engines take turns of a few steps each, so that a machine's drift falls on all of them alike.

There is no prefix caching. Run it again with --engine-args '{"enforce_eager": true}' to check that
acceptance is the same without CUDA graphs.
"""

import argparse
import json
import os
import sys
import time
from collections import Counter, deque
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import get_context
from pathlib import Path

import torch

from mtp.checkpoint.files import Checkpoint
from mtp.checkpoint.settings import declared_layers
from mtp.cli.options import at_least
from mtp.data.chat import encode_prompt
from mtp.errors import CheckpointError
from mtp.evaluate.prompts import read_prompts
from mtp.files import write_text
from mtp.vllm_plugin import speculative_config

METHODS = ("ngram", "built-in", "ours", "no-lookup")
TURN = 16  # new tokens for each concurrent request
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
        owner, name = runner, "propose_draft_token_ids"  # the older model runner's
        if hasattr(runner, "speculator"):
            owner, name = runner.speculator, "propose"
        if owner is None:  # Only a pipeline's last stage drafts.
            return
        propose = getattr(owner, name)

        def timed(*arguments, **options):
            start = self._draft_mark()
            drafts = propose(*arguments, **options)
            self.draft_spans.append((start, self._draft_mark()))
            return drafts

        setattr(owner, name, timed)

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
    add("--methods", nargs="+", choices=METHODS, help="besides plain (default: the first three)")
    add("--concurrency", nargs="+", type=at_least(1), default=[1, 8, 64])
    add("--requests", type=at_least(1), default=16, help="at least this many at each concurrency")
    add("--max-new-tokens", type=at_least(1), default=128)
    add("--rounds", type=at_least(1), default=3, help="repeats, which give the spread")
    add("--num-draft-tokens", type=at_least(1), help="default: 3, but ours as `mtp vllm-config`")
    add("--config", type=json.loads, help="JSON: our speculative_config, as from --tune")
    add("--restart", action="store_true", help="one engine at a time, if all don't fit in memory")
    add("--prompts", type=Path, help="text, CSV or JSON lines (default: 64 built in)")
    add("--categories", nargs="+", help="only these of --prompts")
    add("--max-prompt-tokens", type=at_least(1), default=512, help="leave out longer prompts")
    add("--engine-args", type=json.loads, default={}, help="JSON: more arguments for vllm.LLM")
    add("--json", type=Path, help="write the figures to this file too")
    return parser.parse_args(argv)


def speculative_configs(arguments):
    """Map each method to its `speculative_config`, plain first."""
    drafts = {"num_speculative_tokens": arguments.num_draft_tokens or 3}
    has_head = declared_layers(Checkpoint(arguments.model).config)
    methods = arguments.methods or [m for m in METHODS[:3] if has_head or m != "built-in"]
    configs = {"plain": None}
    if "ngram" in methods:
        lookup = {"prompt_lookup_min": 2, "prompt_lookup_max": 4}
        configs["ngram"] = {"method": "ngram"} | lookup | drafts
    if "built-in" in methods:
        configs["built-in"] = {"method": "mtp"} | drafts
    for method in (m for m in METHODS[2:] if m in methods):
        configs[method] = arguments.config or speculative_config(
            arguments.model, arguments.head, arguments.num_draft_tokens
        )
    return configs


def encoded_prompts(arguments, tokenizer):
    if arguments.prompts:
        prompts = read_prompts(arguments.prompts)
        wanted = arguments.categories or {prompt.category for prompt in prompts}
        chats = [(p.messages, p.tools) for p in prompts if p.category in wanted]
    else:
        texts = [task.format(topic) for task in TASKS for topic in TOPICS]
        texts = [texts[index * 9 % len(texts)] for index in range(len(texts))]
        chats = [([{"role": "user", "content": text}], ()) for text in texts]
    encoded = (encode_prompt(tokenizer, *chat, limit=arguments.max_prompt_tokens) for chat in chats)
    short = [ids for ids in encoded if ids]
    if not short:
        raise SystemExit("no prompt is left; raise --max-prompt-tokens, or check --categories")
    return short


class Engine:
    """An engine that answers some prompts a turn at a time, and stands still in between."""

    def __init__(self, arguments, method, config, sharers):
        # With its scheduler in another process, it would run on during the others' turns.
        has_workers = os.environ.get("VLLM_ENABLE_V1_MULTIPROCESSING") != "0"
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        from vllm import LLM
        from vllm.platforms import current_platform

        options = {"max_num_seqs": max(arguments.concurrency), "disable_log_stats": False}
        # Prompts come again, and must cost the same each time.
        options |= {"enable_prefix_caching": False, "speculative_config": config}
        options |= {"gpu_memory_utilization": 0.85 / sharers}
        options |= {
            "worker_extension_cls": f"{__spec__.name if __spec__ else 'serving'}.DraftClock"
        }
        extra = {"fused_mtp_lookup": method != "no-lookup"}
        if current_platform.is_cpu() and has_workers:
            # As in serving: only such workers get their threads bound.
            options["distributed_executor_backend"] = "mp"
        options |= arguments.engine_args
        options["additional_config"] = extra | options.get("additional_config", {})
        self.llm, self.arguments, self.drafts = LLM(arguments.model, **options), arguments, config
        self.pool = encoded_prompts(arguments, self.llm.get_tokenizer())
        if config:
            self.llm.collective_rpc("start_draft_clock")

    def begin(self, concurrency):
        count = max(concurrency, self.arguments.requests)
        prompts = [self.pool[index * len(self.pool) // count] for index in range(count)]
        self._load([ids[-4:] for ids in prompts[:concurrency]], concurrency, 4)
        while self.turn():  # warms up
            pass
        self._draft_seconds()
        self.before = self._draft_counts()
        self._load(prompts, concurrency, self.arguments.max_new_tokens)

    def turn(self):
        """Answer on, `concurrency` prompts at a time. Say whether any are left."""
        engine, sums, start = self.llm.llm_engine, self.sums, time.perf_counter()
        self.goal += TURN * self.concurrency
        while sums["tokens"] < self.goal and (self.waiting or engine.has_unfinished_requests()):
            while self.waiting and engine.get_num_unfinished_requests() < self.concurrency:
                index, ids = self.waiting.popleft()
                engine.add_request(str(index), {"prompt_token_ids": ids}, self.greedy)
            outputs = engine.step()
            sums.update(steps=bool(outputs), passes=len(outputs))
            for output in outputs:
                self.texts[int(output.request_id)] += output.outputs[0].token_ids
                sums["tokens"] += len(output.outputs[0].token_ids)
        if torch.cuda.is_initialized():  # or a step in flight would end in another's time
            torch.cuda.synchronize()
        sums["seconds"] += time.perf_counter() - start
        return bool(self.waiting or engine.has_unfinished_requests())

    def end(self):
        drafted, *accepted = (self._draft_counts() - self.before).tolist()
        drafts = {"drafting": self._draft_seconds(), "drafted": drafted, "accepted": accepted}
        return {**self.sums, **drafts, "texts": self.texts}

    def _load(self, prompts, concurrency, max_tokens):
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        kind = RequestOutputKind.DELTA
        self.greedy = SamplingParams(temperature=0, max_tokens=max_tokens, output_kind=kind)
        self.waiting, self.texts = deque(enumerate(prompts)), [[] for _ in prompts]
        self.concurrency, self.goal, self.sums = concurrency, 0, Counter()

    def _draft_seconds(self):
        return max(self.llm.collective_rpc("take_draft_seconds")) if self.drafts else 0.0

    def _draft_counts(self):
        """Return the passes that had drafts, and then the accepted drafts at each position."""
        metrics, prefix = self.llm.get_metrics(), "vllm:spec_decode_num_"
        passes = sum(m.value for m in metrics if m.name == f"{prefix}drafts")
        rows = [m.values for m in metrics if m.name == f"{prefix}accepted_tokens_per_pos"]
        return torch.tensor([passes, *map(sum, zip(*rows, strict=True))])


def obey(pipe, *settings):
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to where the table goes.
    engine = Engine(*settings)
    pipe.send(None)
    with suppress(EOFError):
        while True:
            name, *values = pipe.recv()
            pipe.send(getattr(engine, name)(*values))
    engine.llm.llm_engine.engine_core.shutdown()


@contextmanager
def started(arguments, method, config, sharers):
    """Give a function that calls an `Engine`'s methods, in a process of its own."""
    context = get_context("spawn")
    pipe, theirs = context.Pipe()
    process = context.Process(target=obey, args=(theirs, arguments, method, config, sharers))
    process.start()
    theirs.close()

    def call(*message):
        if message:
            pipe.send(message)
        try:
            return pipe.recv()
        except EOFError:
            sys.exit(f"error: the engine for {method} failed; see its log above")

    try:
        call()
        yield call
    finally:
        pipe.close()
        process.join()


def race(engines, concurrency):
    """Return each engine's results for one round."""
    for call in engines.values():
        call("begin", concurrency)
    running = list(engines.values())
    while running:
        running = [call for call in running if call("turn")]
    return {method: call("end") for method, call in engines.items()}


def measure(arguments, configs):
    """Map each concurrency and method to the results of its rounds."""
    results = {(c, method): [] for c in arguments.concurrency for method in configs}
    sessions = [(list(configs), arguments.rounds)]
    if arguments.restart:
        sessions = [([method], 1) for method in configs] * arguments.rounds
    for methods, rounds in sessions:
        with ExitStack() as stack:
            engines = {
                method: stack.enter_context(
                    started(arguments, method, configs[method], len(methods))
                )
                for method in methods
            }
            for concurrency in arguments.concurrency * rounds:
                for method, result in race(engines, concurrency).items():
                    results[concurrency, method].append(result)
                    rate = result["tokens"] / result["seconds"]
                    print(f"{method} at {concurrency}: {rate:.1f} tokens/s", file=sys.stderr)
    return results


def summary(rounds, plain):
    """Return one method's figures at one concurrency, beside plain vLLM's rounds."""
    names = "tokens", "seconds", "steps", "passes", "drafting", "drafted"
    tokens, seconds, steps, passes, drafting, drafted = (sum(r[n] for r in rounds) for n in names)

    def rate(*results):
        return sum(r["tokens"] for r in results) / sum(r["seconds"] for r in results)

    ratios = [rate(own) / rate(theirs) for own, theirs in zip(rounds, plain, strict=True)]
    accepted = map(sum, zip(*(r["accepted"] for r in rounds), strict=True))
    texts = zip(plain[0]["texts"], *(r["texts"] for r in rounds), strict=True)
    same = [all(text == theirs for text in own) for theirs, *own in texts]
    return {
        "tokens_per_second": tokens / seconds,
        "ratio": rate(*rounds) / rate(*plain),
        "ratio_spread": [min(ratios), max(ratios)],
        "tokens_per_pass": tokens / passes,
        "accepted_by_position": [hits / drafted for hits in accepted if drafted],
        "draft_ms_per_step": 1000 * drafting / steps,
        "verify_ms_per_step": 1000 * (seconds - drafting) / steps,
        "same_text": sum(same),
        "requests": len(same),
    }


def table(rows):
    lines = [
        "| Concurrency | Method | Tokens/s | Against plain | Spread | Tokens per pass"
        " | Accepted by position | Draft ms | Verify ms | Same text |",
        "|---" * 10 + "|",
    ]
    for row in rows:
        cells = (
            row["concurrency"],
            row["method"],
            f"{row['tokens_per_second']:.1f}",
            f"{row['ratio']:.2f}x" + (" (slower)" if round(row["ratio"], 2) < 1 else ""),
            "" if row["method"] == "plain" else "{:.2f} to {:.2f}".format(*row["ratio_spread"]),
            f"{row['tokens_per_pass']:.2f}",
            " ".join(f"{share:.0%}" for share in row["accepted_by_position"]),
            f"{row['draft_ms_per_step']:.1f}",
            f"{row['verify_ms_per_step']:.1f}",
            f"{row['same_text']}/{row['requests']}",
        )
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def main(argv=None):
    arguments = parse_arguments(argv)
    try:
        configs = speculative_configs(arguments)
    except CheckpointError as error:
        sys.exit(f"error: {error}")
    results = measure(arguments, configs)
    rows = [
        {"method": method, "concurrency": count} | summary(rounds, results[count, "plain"])
        for (count, method), rounds in results.items()
    ]
    if arguments.json:
        write_text(arguments.json, json.dumps(rows, indent=2) + "\n")
    print(table(rows))


if __name__ == "__main__":
    main()
