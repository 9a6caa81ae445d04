"""`mtp vllm-config`."""

import argparse
import json
import sys
import warnings
from pathlib import Path
from typing import Any

from mtp.cli.options import HEAD_HELP, NO_HEAD, Commands, at_least, refuse_quantize_option
from mtp.limits import MAX_DRAFT_TOKENS
from mtp.vllm_plugin import speculative_config
from mtp.vllm_plugin.schedule import best_schedule, with_schedule

_MOST_PROMPTS = 1024
_MOST_NOISE = 0.1
_TUNING = (
    "It times 0 to 5 drafts at growing loads, up to max_num_seqs (by default 64 on a CPU and 256 "
    "on a GPU), and drafts nothing above that. A further draft must gain 3 percent. The gains "
    "compare with 0 drafts, where the head still runs, so plain vLLM is a little faster than that. "
    "A speculative_config in --engine-args is merged with ours. Tune without pipeline or data "
    "parallelism."
)


def add_parser(commands: Commands) -> None:
    summary = "print the JSON for vLLM's --speculative-config"
    parser = commands.add_parser("vllm-config", help=summary, description=summary)
    parser.add_argument("model", metavar="MODEL", help="the model to serve: hub id or folder")
    parser.add_argument(
        "--head", help=f"{HEAD_HELP} (default: MODEL's own head, or one that we ship)"
    )
    refuse_quantize_option(parser)
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument(
        "--num-draft-tokens",
        type=at_least(1, MAX_DRAFT_TOKENS),
        metavar="N",
        help="the same at any load (default: 3 on a GPU; on a CPU, fewer as the load grows)",
    )
    depth.add_argument(
        "--tune", action="store_true", help="start an engine, and measure the drafts for each load"
    )
    add = parser.add_argument_group("with --tune", _TUNING).add_argument
    add("--prompts", type=Path, metavar="FILE", help="text, CSV or JSON lines (default: built in)")
    add("--temperature", type=float, metavar="T", help="that of your requests (default: 0)")
    add("--engine-args", type=_json_object, metavar="JSON", help="your arguments for vllm.LLM")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    for name in ("prompts", "temperature", "engine_args"):
        if getattr(arguments, name) is not None and not arguments.tune:
            raise ValueError(f"--{name.replace('_', '-')} is only for tuning; add --tune")
    if not 0 <= (arguments.temperature or 0) <= 2:
        raise ValueError(f"vLLM takes a --temperature from 0 to 2, got {arguments.temperature}")
    if arguments.head == NO_HEAD:
        raise ValueError("without a head, vLLM needs no --speculative-config; leave that out")

    from mtp.checkpoint.gguf_names import names_a_gguf
    from mtp.draft.loading import require_a_model
    from mtp.model.spec import ModelSpec

    if names_a_gguf(arguments.model):
        raise ValueError("mtp vllm-config can't take a GGUF; give vLLM the original checkpoint")
    require_a_model(ModelSpec(arguments.model))
    if arguments.tune:
        config = _tuned(arguments)
    else:
        config = speculative_config(arguments.model, arguments.head, arguments.num_draft_tokens)
    print(json.dumps(config, ensure_ascii=False))


def _tuned(arguments: argparse.Namespace) -> dict[str, Any]:
    from mtp.evaluate.prompts import read_prompts, sample
    from mtp.vllm_plugin.tuning import measure

    prompts = sample(read_prompts(arguments.prompts), _MOST_PROMPTS)
    engine_args = arguments.engine_args or {}
    if not isinstance(more := engine_args.get("speculative_config") or {}, dict):
        raise ValueError(f"speculative_config in --engine-args must be an object, got {more!r}")
    config = speculative_config(arguments.model, arguments.head)
    if config["method"] != "mtp":
        raise ValueError(
            f"--tune is for an MTP head, and this drafter has vLLM's method {config['method']!r}; "
            "choose with --num-draft-tokens"
        )
    config |= more
    measured = measure(arguments.model, config, prompts, engine_args, arguments.temperature or 0.0)
    schedule = best_schedule(measured.seconds, measured.tokens_per_pass)
    lines = ["Requests  Drafts  Tokens per pass  Decoding, against no drafts"]
    for size, seconds in measured.seconds.items():
        drafts = next(drafts for low, high, drafts in schedule if low <= size <= high)
        tokens = measured.tokens_per_pass[drafts]
        lines.append(
            f"{size:8}{drafts:8}{tokens:17.2f}  {tokens * seconds[0] / seconds[drafts]:.2f}x"
        )
    print(*lines, sep="\n", file=sys.stderr)
    if measured.noise > _MOST_NOISE:
        warnings.warn(
            f"Repeated timings differed by {measured.noise:.0%}, so the schedule may be partly "
            "chance. Tune again while the machine is idle.",
            stacklevel=1,
        )
    if not any(drafts for *_, drafts in schedule):
        warnings.warn("Drafts didn't pay at any load; serve without a head.", stacklevel=1)
    return with_schedule(config, schedule)


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (RecursionError, ValueError):
        value = None
    if not isinstance(value, dict):
        example = '{"dtype": "bfloat16"}'
        raise argparse.ArgumentTypeError(f"expected a JSON object such as {example}, got {text!r}")
    return value
