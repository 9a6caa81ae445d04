"""`mtp inspect`."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from mtp.cli.options import Commands, add_checkpoint_options

if TYPE_CHECKING:
    from mtp.checkpoint.report import Report


def add_parser(commands: Commands) -> None:
    summary = "describe the head in a checkpoint, from its headers alone"
    parser = commands.add_parser("inspect", help=summary, description=summary)
    add_checkpoint_options(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from mtp.checkpoint.report import inspect_checkpoint
    from mtp.errors import CheckpointError

    report = inspect_checkpoint(arguments.checkpoint, arguments.revision)
    print(json.dumps(asdict(report), indent=2) if arguments.json else "\n".join(_lines(report)))
    if report.problems:
        raise CheckpointError(report.problems[0])


def _lines(report: "Report") -> Iterator[str]:
    yield f"Family:   {report.family or 'none found'}"
    if (config := report.config) is None:
        return
    yield f"Base:     {config['base_model'] or 'not recorded'}"
    yield (
        f"Shape:    {config['num_nextn_predict_layers']} layer(s), hidden {config['hidden_size']}, "
        f"{config['num_attention_heads']}/{config['num_key_value_heads']} heads, "
        f"MLP {config['intermediate_size']}, vocabulary {config['vocab_size']}"
    )
    yield f"Size:     {report.parameters:,} parameters, {report.bytes / 1e6:,.1f} MB"
    yield f"Shared:   the base's {', '.join(report.shared)}"
    yield f"Ignored:  {report.base_tensors} tensors of the base"
    for name, reason in report.ignored.items():
        yield f"          {name!r}: {reason}"
    yield "Tensors:"
    width = max(len(tensor["name"]) for tensor in report.tensors)
    for tensor in report.tensors:
        yield (
            f"  {tensor['name']:{width}}  ->  {tensor['parameter']:24}"
            f"{tensor['dtype']:5}{tensor['shape']}"
        )
    for warning in report.warnings:
        yield f"Warning:  {warning}"
    yield "Problems: none in the headers; values are checked when the head loads"
