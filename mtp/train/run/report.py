"""What a run tells people: its learning curve, its model card, and how to use the head."""

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mtp.data.sources import address
from mtp.evaluate.text import counted, printable
from mtp.head.module import Head
from mtp.head.sharing import TAGS, front_matter, hub_name

CURVE_FILE = "learning-curve.png"
RECORD_FILE = "training.json"
_VERDICTS = {
    "gain": "a gain. This is the adapted head.",
    "unclear": "no clear gain: the difference may be chance. This is the adapted head. To tell, "
    "train into a new --out with more --data or --minutes.",
    "none": "no gain. This is the head that you started from. More --data or --minutes, with a "
    "new --out, may help.",
}


@dataclass(frozen=True)
class Point:
    step: int
    tokens: int  # trained on so far
    loss: float | None  # the mean since the point before
    acceptance: list[float]


@dataclass(frozen=True)
class Invocation:
    """How the run was started, for the commands in its reports."""

    command: str
    model: str
    options: Sequence[str] = ()  # for loading the model
    is_adapter: bool = False
    suits_vllm: bool = True

    def uses(self, head: str) -> str:
        """Return the commands that use the head in this folder, one a line."""
        model, options = shlex.quote(self.model), shlex.join(["--head", head, *self.options])
        lines = [f"mtp generate {model} Hello {options}", f"mtp eval {model} {options}"]
        lines.append(f"mtp serve {model} {options}")
        if self.suits_vllm and not self.is_adapter:  # vLLM serves only an adapter's base.
            lines.append(
                f"CONFIG=$(mtp vllm-config {model} --head {shlex.quote(head)}) && "
                f'vllm serve {model} --speculative-config "$CONFIG"'
            )
        return "\n".join(lines)


def without_folders(word: str) -> str:
    """Cut a path of this machine down to its last part, for what is published with a head."""
    with suppress(OSError):  # Inline JSON can be too long for a path.
        if (path := Path(address(word))).is_absolute():
            return path.name
    return word


def percentages(shares: Sequence[float]) -> str:
    return ", ".join(f"{share:.0%}" for share in shares)


def plot_curve(curve: Sequence[Point], path: Path) -> None:
    from matplotlib.figure import Figure  # Here, since it takes most of a second.

    figure = Figure(figsize=(9, 3.4))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.15, top=0.9)
    left, right = figure.subplots(1, 2, sharex=True)
    steps = [point.step for point in curve]
    left.plot(steps, [float("nan") if p.loss is None else p.loss for p in curve], ".-")
    left.set(title="Training loss", xlabel="step")
    for draft, shares in enumerate(zip(*(p.acceptance for p in curve), strict=True), 1):
        right.plot(steps, [100 * share for share in shares], ".-", label=f"draft {draft}")
    right.set(title="Held-out drafts right, % (estimate)", xlabel="step", ylim=(0, 100))
    right.legend()
    figure.savefig(path, dpi=100)


def figures(record: Mapping[str, Any]) -> dict[str, str]:
    """Return what a run used and reached, by title."""
    lines = {"Corpus": f"{record['corpus_tokens']:,} tokens"}
    if data := record["data"]:
        total = "" if data["records"] is None else f" of {data['records']:,}"
        share = f" ({data['used'] / data['records']:.0%})" if data["records"] else ""
        lines["Data"] = f"{data['used']:,}{total} records{share}, {data['held_out']:,} held out"
    lines["Training"] = (
        f"{counted(record['steps'], 'step')}, {counted(record['epochs'], 'epoch')}; kept the "
        f"weights of step {record['best_step']:,}"
    )
    lines["Drafts right on held-out text, in order"] = percentages(record["held_out_acceptance"])
    rates = f"{record['tokens_per_pass']:.2f}"
    if adapted := record["adaptation"]:
        before, after = adapted["before"], adapted["after"]
        rates = f"{before:.2f} before, {after:.2f} after ({after / before - 1:+.1%})"
    lines[f"Tokens per pass on {counted(record['held_out_texts'], 'held-out text')}"] = rates
    if adapted:
        lines["Verdict"] = _VERDICTS[adapted["verdict"]]
    return lines


def model_card(head: Head, record: Mapping[str, Any], invocation: Invocation) -> str:
    base = head.config.base_model or invocation.model
    metadata = {"base_model": hub_name(base), "library_name": "fused-mtp", "tags": TAGS}
    is_local = Path(invocation.model).is_absolute()
    name = without_folders(invocation.model if is_local else base)
    options = list(map(without_folders, invocation.options))
    shown = replace(invocation, model="MODEL" if is_local else invocation.model, options=options)
    parameters = sum(parameter.numel() for parameter in head.parameters())
    rows = "\n".join(f"| {title} | {value} |" for title, value in figures(record).items())
    return f"""{front_matter(metadata)}
# MTP head for {_code_span(Path(name).name)}

This head drafts tokens for {_code_span(name)}, which checks them: the same text arrives sooner.
It needs that model, whose licence may apply to it too. In this folder, with fused-mtp installed\
{" and your copy of the model as `MODEL`" * is_local}:

{_code_block(shown.uses("."))}

| | |
|---|---|
| Parameters | {parameters:,} |
{rows}

The held-out text is like the corpus, and tokens per pass are those of the head alone with three
drafts. `mtp eval` measures the head on your own prompts.

![The learning curve]({CURVE_FILE})

It was trained with:

{_code_block(invocation.command)}
"""


def _code_span(text: str) -> str:
    text = printable(text).replace("\n", " ")
    fence, gap = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{gap}{text}{gap}{fence}"


def _code_block(text: str) -> str:
    return f"{_fence(text, 3)}sh\n{printable(text)}\n{_fence(text, 3)}"


def _fence(text: str, least: int) -> str:
    """Return more backticks than stand together anywhere in `text`."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
