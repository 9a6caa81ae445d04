"""`mtp inspect`."""

import argparse
import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from mtp.cli.options import Commands, add_checkpoint_options

if TYPE_CHECKING:
    from mtp.checkpoint.report import Report


def add_parser(commands: Commands) -> None:
    summary = "describe a head or another drafter, from its headers alone"
    parser = commands.add_parser("inspect", help=summary, description=summary)
    add_checkpoint_options(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    from mtp.draft.report import inspect_drafter
    from mtp.errors import CheckpointError
    from mtp.evaluate.text import printable

    report = inspect_drafter(arguments.checkpoint, arguments.revision)
    lines = (printable(line.replace("\n", "\\n")) for line in _lines(report))
    print(json.dumps(asdict(report), indent=2) if arguments.json else "\n".join(lines))
    if report.problems:
        raise CheckpointError(report.problems[0])


def _facts(report: "Report") -> Iterator[str]:
    rows = {"kind": report.kind}
    if report.problems:
        rows = {"family": "none found", "kind": f"{report.kind}, for a larger one of its family"}
    elif report.found_in != report.source:
        rows["found_in"] = report.found_in
    width = max(map(len, rows | report.facts)) + 1
    for name, value in (rows | report.facts).items():
        shown = f"{value:,}" if type(value) is int else "not recorded" if value is None else value
        yield f"{name.replace('_', ' ').capitalize() + ':':{width}} {shown}"


def _lines(report: "Report") -> Iterator[str]:
    if report.facts:
        yield from _facts(report)
        return
    yield f"Family:   {report.family or 'none found'}"
    if (config := report.config) is None:
        return
    if report.found_in != report.source:
        yield f"Found in: {report.found_in}"
    yield f"Made for: {config['base_model'] or 'not recorded'}"
    block = config.get("block_config")
    mlp = f"experts as in {block['model_type']}" if block else f"MLP {config['intermediate_size']}"
    yield (
        f"Shape:    {config['num_nextn_predict_layers']} layer(s), hidden {config['hidden_size']}, "
        f"{config['num_attention_heads']}/{config['num_key_value_heads']} heads, "
        f"{mlp}, vocabulary {config['vocab_size']}"
    )
    yield f"Size:     {report.parameters:,} parameters, {report.bytes / 1e6:,.1f} MB"
    yield f"Shared:   the model's {', '.join(report.shared)}"
    yield f"Ignored:  {report.base_tensors} tensors of the model"
    for name, reason in report.ignored.items():
        yield f"          {name!r}: {reason}"
    yield "Tensors:"
    width = max(len(tensor["name"]) for tensor in report.tensors)
    parameter_width = max(len(tensor["parameter"]) for tensor in report.tensors)
    # A head can have thousands of tensors for its experts, and all are alike.
    shown = [t for t in report.tensors if not re.search(r"\.experts\.[1-9]", t["name"])]
    for tensor in shown:
        yield (
            f"  {tensor['name']:{width}}  ->  {tensor['parameter']:{parameter_width}}  "
            f"{tensor['dtype']:4} {tensor['shape']}"
        )
    if further := len(report.tensors) - len(shown):
        yield f"  and {further} like those of expert 0, which --json lists"
    for warning in report.warnings:
        yield f"Warning:  {warning}"
    yield "Problems: none in the headers; values are checked when the head loads"
