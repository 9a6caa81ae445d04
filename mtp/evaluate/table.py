"""A report in the terminal."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mtp.evaluate.text import conditions, describe_target, printable

_POSITIONS = 3  # The JSON has them all.
_WIDEST = 160
_COLUMNS = (
    *("Tokens\n/s", "Speed-up\n(95% range)", "After\nfirst", "Tokens\n/pass"),
    *("Accepted at\n1, 2, 3 (%)", "First\nms", "Equal"),
)


def show(report: Mapping[str, Any], console: Console) -> None:
    console.print(_literal(f"{report['settings']['model']}: {conditions(report)}"), soft_wrap=True)
    table = _table(report)
    if not console.is_terminal:  # A file has no edge at which to fold a long name.
        unbounded = console.options.update(max_width=_WIDEST)
        table.width = console.measure(table, options=unbounded).maximum
    console.print(table, crop=False)
    for note in _notes(report):
        console.print(_literal(note), soft_wrap=True)


def _literal(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _table(report: Mapping[str, Any]) -> Table:
    """Leaves out empty columns, as "Speed-up" is without `plain`."""
    rows = list(_rows(report))
    filled = [n for n in range(len(_COLUMNS)) if any(cells and cells[n] for _, cells in rows)]
    table = Table(box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column(overflow="fold")
    for n in filled:
        table.add_column(_COLUMNS[n], justify="right", no_wrap=True)
    for name, cells in rows:
        table.add_row(name, *(cells[n] for n in filled if cells))
    return table


def _rows(report: Mapping[str, Any]) -> Iterator[tuple[Text, tuple[str, ...]]]:
    categories = report["categories"] if len(report["categories"]) > 1 else {}
    for title, group in (*categories.items(), ("All", report["overall"])):
        yield _literal(title, "bold"), ()
        for name, figures in group["methods"].items():
            differing, count = figures["differing_prompts"], group["prompts"]
            shares = zip(figures["accepted"], figures["drafted"][:_POSITIONS], strict=False)
            later = figures["after_first_token"]["tokens_per_second"]
            cells = (
                f"{figures['tokens_per_second']:.1f}",
                _ratio(figures["speed_up"]) if figures["speed_up"] else "",
                f"{later:.1f}" if later else "",
                f"{figures['tokens_per_pass']:.2f}",
                " ".join(f"{100 * hits / tries:.0f}" for hits, tries in shares if tries),
                f"{1000 * figures['first_token_seconds']:.0f}",
                "" if differing is None else f"{count - len(differing)}/{count}",
            )
            yield _literal(f" {name}"), cells


def _ratio(ratio: Mapping[str, Any]) -> str:
    spread = " ({:.2f}-{:.2f})".format(*ratio["interval"]) if ratio["interval"] else ""
    return f"{ratio['ratio']:.2f}{spread}"


def _notes(report: Mapping[str, Any]) -> Iterator[str]:
    overall = report["overall"]
    yield from _targets(overall["methods"])
    for name, figures in overall["methods"].items():
        if figures["seconds"]:
            yield from _our_notes(name, figures, report["categories"])
    yield from map(_comparison, [*overall["against_no_drafts"], *overall["against_peers"]])
    if names := report["settings"]["conventions"]:
        per_pass = {name: overall["methods"][name]["tokens_per_pass"] for name in names}
        ranked = sorted(names, key=per_pass.__getitem__, reverse=True)
        ranking = ", ".join(f"{name} {per_pass[name]:.3f}" for name in ranked)
        yield f"Conventions by tokens per pass, best first: {ranking}."
    yield from _kinds(report["settings"])
    yield from _heads(overall["methods"], report["settings"]["heads"])
    reference = report["settings"]["reference"]
    if reference != "plain" and reference in overall["methods"]:
        yield f"A quantised model's texts are compared with {reference}: ours without drafts."
    for name, figures in overall["methods"].items():
        if numbers := figures["differing_prompts"]:
            advice = "" if report["settings"]["dtype"] == "float32" else " Try --dtype float32."
            yield (
                f"{name} differs from {reference} on prompts {', '.join(map(str, numbers))}: "
                f"rounding can decide a near tie.{advice}"
            )
    for name, reason in report["skipped"].items():
        yield f"{name} can't run: {reason}"
    if not report["complete"]:
        planned = report["settings"]["sample"]
        yield f"Stopped early, after {overall['prompts']} of {planned} prompts."


def _kinds(settings: Mapping[str, Any]) -> Iterator[str]:
    if len(heads := settings["heads"]) > 1:
        named = enumerate(zip(heads, settings.get("head_kinds", ()), strict=False), 1)
        yield from (f"@{number} is {head}: {kind}." for number, (head, kind) in named if kind)


def _heads(methods: Mapping[str, Any], heads: list[str]) -> Iterator[str]:
    """Rank several heads under each method that ran them all.

    Where timing decides what is drafted, tokens per pass say little of a head.
    """
    runs: dict[str, list[tuple[Mapping[str, Any], str]]] = {}
    for name, figures in methods.items():
        if number := re.search(r"@(\d+)", name):
            label = f"{number[0]} {heads[int(number[1]) - 1]}"
            runs.setdefault(name.replace(number[0], ""), []).append((figures, label))
    for method, own in runs.items():
        unit, digits = ("pass", 3) if method.startswith(("head:", "ours:")) else ("second", 1)
        rates = [(figures[f"tokens_per_{unit}"], label) for figures, label in own]
        rates.sort(key=lambda pair: -pair[0])  # Heads that tie keep their order.
        ranking = ", ".join(f"{label} {rate:.{digits}f}" for rate, label in rates)
        yield f"Heads by tokens per {unit} under {method}, best first: {ranking}."


def _targets(methods: Mapping[str, Any]) -> Iterator[str]:
    users: dict[str, list[str]] = {}
    for name, figures in methods.items():
        if figures["target"]:
            target = describe_target(figures["target"], figures["target_reason"])
            users.setdefault(target, []).append(name)
    for target, names in users.items():
        yield f"For {', '.join(names)}, the model ran on {target}."


def _comparison(ratio: Mapping[str, Any]) -> str:
    best = f", the best of {len(ratio['among'])} settings" if len(ratio["among"]) > 1 else ""
    note = f"{ratio['method']} is {_ratio(ratio)} times as fast as {ratio['peer']}{best}."
    if later := ratio["after_first_token"]:
        other = "" if later["peer"] == ratio["peer"] else f", against {later['peer']}"
        note += f" After the first token: {_ratio(later)}{other}."
    return note


def _our_notes(
    name: str, figures: Mapping[str, Any], categories: Mapping[str, Any]
) -> Iterator[str]:
    if speed_up := figures["speed_up"]:
        ratios = {c: group["methods"][name]["speed_up"]["ratio"] for c, group in categories.items()}
        slower = [category for category, ratio in ratios.items() if ratio < 1]
        caveat = f" It is slower in: {', '.join(slower)}." if slower and len(ratios) > 1 else ""
        later = figures["after_first_token"]["speed_up"]
        after = f" After the first token: {_ratio(later)}." if later else ""
        yield f"{name} is {_ratio(speed_up)} times as fast as plain.{caveat}{after}"
    accepted, drafted = figures["accepted_by_source"], figures["drafted_by_source"]
    if sources := [f"{s} {accepted[s]} of {count}" for s, count in drafted.items() if count]:
        yield f"{name}, drafts accepted: {', '.join(sources)}."
    if total := sum(figures["seconds"].values()):
        shares = ", ".join(f"{phase} {s / total:.0%}" for phase, s in figures["seconds"].items())
        yield f"{name}, time: {shares}."
