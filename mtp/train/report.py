"""What a run tells people: its learning curve, its model card, and how to use the head."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mtp.head.module import Head
from mtp.train.storage import durably

CURVE_FILE = "learning-curve.png"
CARD_FILE = "README.md"
RECORD_FILE = "training.json"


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

    def uses(self, head: str) -> str:
        """Return the commands that use the head in this folder, one a line."""
        model, options = shlex.quote(self.model), shlex.join(["--head", head, *self.options])
        lines = [f"mtp generate {model} Hello {options}", f"mtp eval {model} {options}"]
        if not self.is_adapter:  # vLLM serves an adapter only through its base.
            lines.append(
                f"CONFIG=$(mtp vllm-config {model} --head {shlex.quote(head)}) && "
                f'vllm serve {model} --speculative-config "$CONFIG"'
            )
        return "\n".join(lines)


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
    with durably(path) as partial:
        figure.savefig(partial, format="png", dpi=100)


def model_card(head: Head, record: Mapping[str, Any], invocation: Invocation) -> str:
    base = head.config.base_model or invocation.model
    # The hub refuses a card whose base_model is no hub id.
    named = "" if Path(base).is_absolute() else f"base_model: {json.dumps(base)}\n"
    parameters = sum(parameter.numel() for parameter in head.parameters())
    return f"""---
{named}library_name: fused-mtp
tags: [speculative-decoding, multi-token-prediction]
---

# MTP head for {Path(base).name}

This head drafts tokens for `{base}`, which checks them: the same text arrives sooner.
It needs that model, whose licence may apply to it too. In this folder, with fused-mtp installed:

```sh
{invocation.uses(".")}
```

| | |
|---|---|
| Parameters | {parameters:,} |
| Corpus | {record["corpus_tokens"]:,} tokens |
| Steps | {record["steps"]:,}; this is the head of step {record["best_step"]:,} |
| Drafts right on held-out text, in order | {percentages(record["held_out_acceptance"])} |

The held-out text is like the corpus. `mtp eval` measures the head on your own prompts.

![The learning curve]({CURVE_FILE})

It was trained with:

```sh
{invocation.command}
```
"""
