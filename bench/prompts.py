"""Prompts and a model for the benchmarks that decode real text."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from mtp.cli.answer import encode_prompt
from mtp.cli.options import add_base_options, at_least

# Spec-Bench counts these categories as one task.
CONVERSATION = {
    *("writing", "roleplay", "reasoning", "math"),
    *("coding", "extraction", "stem", "humanities"),
}


def parser(description):
    parser = argparse.ArgumentParser(description=description)
    add_base_options(parser)
    parser.add_argument("--head")
    parser.add_argument(
        "--prompts",
        type=Path,
        required=True,
        help='JSONL with "category" and "turns", as Spec-Bench has it',
    )
    parser.add_argument("--per-task", type=at_least(1), default=8, help="prompts, evenly spaced")
    parser.add_argument("--max-new-tokens", type=at_least(1), default=64)
    return parser


def sample(arguments, tokenizer, device):
    """Return the task and token ids of a fixed sample of first turns, the tasks taking turns."""
    tasks = defaultdict(list)
    for line in filter(str.strip, arguments.prompts.read_text(encoding="utf-8").split("\n")):
        entry = json.loads(line)
        task = "conversation" if entry["category"] in CONVERSATION else entry["category"]
        tasks[task].append(entry["turns"][0])
    chosen = []
    for index in range(arguments.per_task):
        for task, prompts in tasks.items():
            count = min(arguments.per_task, len(prompts))
            if index < count:
                prompt = prompts[index * len(prompts) // count]
                chosen.append((task, encode_prompt(tokenizer, prompt).to(device)))
    return chosen
