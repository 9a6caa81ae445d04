"""A report as a picture."""

from collections.abc import Mapping
from itertools import cycle
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from mtp.evaluate.names import FLOAT32
from mtp.evaluate.text import conditions, printable
from mtp.files import writing

_OUR_COLOURS = ("#0b7a5b", "#56b894", "#a5dcc4", "#2f6fb3", "#8fb8e0")
_PEER_COLOURS = (
    "#8a94a3",
    "#c3c9d2",
    "#d99a3d",
    "#a678b8",
    "#5b6472",
    "#ecc68c",
    "#cdb0d9",
    "#b5533c",
    "#e0a596",
)
_FAMILIES = {
    "tree": "fused-mtp, a tree",
    "ours": "fused-mtp",
    "head": "head alone",
    "lookup": "prompt lookup",
    "compiled": "static cache, torch.compile",
}
_VARIANTS = {
    FLOAT32: "fp32 weights",
    "ngram": "n-grams",
    "no-fa": "no flash attention",
    "no-fa-ngram": "no flash attention, n-grams",
}
_INK, _FAINT = "#1f2933", "#6b7480"
_MOST_METHODS = 8
_MOST_CATEGORIES = 12
_FEWEST_DRAFTS = 20  # A position with fewer has no share worth drawing.


def draw(report: Mapping[str, Any], path: Path) -> None:
    """Plot the speed by category, and beside it the acceptance by position."""
    methods = report["overall"]["methods"]
    if len(methods) > _MOST_METHODS:  # Then only each peer's best setting is drawn.
        ratios = report["overall"]["against_peers"]
        beaten = {name for r in ratios for name in r["among"]} - {r["peer"] for r in ratios}
        methods = {name: figures for name, figures in methods.items() if name not in beaten}
    ours, peers = cycle(_OUR_COLOURS), cycle(_PEER_COLOURS)
    colours = {
        name: next(ours if figures["seconds"] else peers)
        for name, figures in methods.items()
        if name != "plain" or len(methods) == 1
    }
    layout = ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.08)
    figure = Figure(figsize=(12, 4.6), dpi=150, facecolor="white", layout=layout)
    if any(figures["drafted"] for figures in methods.values()):
        speed, acceptance = figure.subplots(1, 2, width_ratios=(3.6, 1))
        _draw_acceptance(acceptance, methods, colours)
    else:
        speed = figure.subplots()
    is_relative = all(methods[name]["speed_up"] for name in colours)
    _draw_speed(speed, report, colours, is_relative)
    model = report["settings"]["model"]
    title = printable(Path(model).name if Path(model).is_absolute() else model)  # Plots get shared.
    figure.suptitle(title, x=0.01, ha="left", size=14, weight="bold", color=_INK, parse_math=False)
    caption = f"{conditions(report)}.{' Whiskers are 95% intervals.' * is_relative}"
    figure.supxlabel(caption, size=9, color=_FAINT, parse_math=False)
    with writing(path) as staged:
        figure.savefig(staged)


def _draw_speed(
    axes: Axes, report: Mapping[str, Any], colours: Mapping[str, str], is_relative: bool
) -> None:
    categories = report["categories"] if 1 < len(report["categories"]) <= _MOST_CATEGORIES else {}
    groups = [report["overall"], *categories.values()]
    width, highest = 0.84 / len(colours), 0.0
    for index, (name, colour) in enumerate(colours.items()):
        for place, group in enumerate(groups):
            figures, x = group["methods"][name], place + (index + 0.5) * width - 0.42
            height = figures["speed_up"]["ratio"] if is_relative else figures["tokens_per_second"]
            low, top = (is_relative and figures["speed_up"]["interval"]) or (height, height)
            label = None if place else _label(name, report["settings"])
            axes.bar(x, height, width * 0.92, color=colour, label=label, zorder=2)
            axes.vlines(x, low, top, color=_INK, linewidth=0.9, zorder=3)
            axes.annotate(
                f"{height:.2f}" if is_relative else f"{height:.1f}",
                (x, top),
                xytext=(0, 3),
                textcoords="offset points",
                ha="center",
                size=8,
                rotation=90 if len(groups) * len(colours) > 24 else 0,
                weight="normal" if index else "bold",
                color=_INK,
            )
            highest = max(highest, top)
    if is_relative:
        axes.axhline(1, color=_INK, linewidth=0.9, linestyle=(0, (4, 3)), label="plain", zorder=3)
        axes.yaxis.set_major_formatter("{x:g}\N{MULTIPLICATION SIGN}")
    names = ["all", *(printable(name).replace("_", " ")[:24] for name in categories)]
    axes.set_xticks(range(len(groups)), names, parse_math=False)
    if len(groups) * max(map(len, names)) > 105:
        axes.tick_params("x", labelrotation=30)
    axes.get_xticklabels()[0].set_fontweight("bold")
    headroom = 1.26 + 0.12 * ((len(colours) - 1 + is_relative) // 3)  # For the legend's rows.
    axes.set(xlim=(-0.55, len(groups) - 0.45), ylim=(0, max(highest, is_relative) * headroom))
    legend = axes.legend(loc="upper left", ncols=3, fontsize=9, edgecolor="none", framealpha=1)
    legend.set_in_layout(False)
    _style(axes, "Speed against plain decoding" if is_relative else "Tokens per second")


def _draw_acceptance(axes: Axes, methods: Mapping[str, Any], colours: Mapping[str, str]) -> None:
    for name, colour in colours.items():
        accepted, drafted = methods[name]["accepted"], methods[name]["drafted"]
        shares = {
            position: hits / tries
            for position, (hits, tries) in enumerate(zip(accepted, drafted, strict=True), start=1)
            if tries >= min(_FEWEST_DRAFTS, drafted[0])
        }
        axes.plot(list(shares), list(shares.values()), "o-", color=colour)
    axes.set_ylim(0, 1.03)
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.locator_params("x", integer=True, min_n_ticks=1)
    axes.set_xlabel("position, when it is reached", size=9, color=_FAINT)
    _style(axes, "Drafts accepted")


def _style(axes: Axes, title: str) -> None:
    axes.set_title(title, loc="left", size=11, color=_INK)
    for side in ("top", "right", "left"):
        axes.spines[side].set_visible(False)
    axes.spines["bottom"].set_color(_FAINT)
    axes.tick_params(length=0, labelsize=9.5, labelcolor=_INK, pad=5)
    axes.grid(axis="y", color="#e6e9ed", zorder=0)


def _label(name: str, settings: Mapping[str, Any]) -> str:
    """Spell a method out for a reader who hasn't seen the command."""
    name, _, variant = name.partition("/")
    name, _, head = name.partition("@")
    family, *numbers = name.split(":")
    parts = [_FAMILIES.get(family, family)]
    if numbers:
        parts.append({"0": "drafts off", "1": "1 draft"}.get(numbers[0], f"{numbers[0]} drafts"))
    if family == "ours" and not settings["has_head"] and numbers != ["0"]:
        parts.append("no head")
    if head:
        parts.append(f"head {head}")
    parts += [f"{size}-grams" for size in numbers[1:]]
    parts += [_VARIANTS.get(part, part) for part in variant.split("+") if part]
    return ", ".join(parts)
