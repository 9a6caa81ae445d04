"""`mtp vllm-config`."""

import argparse
import json

from mtp.cli.options import Commands, at_least
from mtp.vllm_plugin import speculative_config


def add_parser(commands: Commands) -> None:
    summary = "print the JSON for vLLM's --speculative-config"
    parser = commands.add_parser("vllm-config", help=summary, description=summary)
    parser.add_argument("model", metavar="MODEL", help="the model to serve: hub id or folder")
    parser.add_argument("--head", help="a head folder (default: the one we ship for MODEL)")
    parser.add_argument(
        "--num-draft-tokens", type=at_least(1), default=3, metavar="N", help="default: 3"
    )
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    settings = speculative_config(arguments.model, arguments.head, arguments.num_draft_tokens)
    print(json.dumps(settings, ensure_ascii=False))
