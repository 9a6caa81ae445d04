"""A run's results as a table, JSON and a plot."""

import json
from collections import defaultdict
from dataclasses import dataclass, field

from rich import box
from rich.console import Console
from rich.table import Table

PEERS = ("eager", "compile", "fused-norm", "table")


@dataclass
class Results:
    hardware: str
    dtype: str
    weights: str  # ours; the peers' are in `dtype`
    bandwidth: float | None = None  # bytes per second, measured in this run
    floor_seconds: float | None = None  # of a one-element operation, timed in the same way
    past_budget: list[str] = field(default_factory=list)
    timings: list[dict] = field(default_factory=list)
    code: list[dict] = field(default_factory=list)

    def compare(self):
        """Give each timing its speed over the best peer's, and its share of the bandwidth."""
        peers = defaultdict(list)
        for row in self.timings:
            if row["method"] in PEERS:
                peers[_case(row)].append(row["seconds"])
        for row in self.timings:
            rivals = peers[_case(row)]
            row["over_best_peer"] = min(rivals) / row["seconds"] if rivals else None
            row["bandwidth_share"] = row["bytes"] / row["seconds"] / self.bandwidth

    def text(self):
        console = Console(width=110, color_system=None, highlight=False)
        with console.capture() as captured:
            if self.timings:
                rate = f"{self.bandwidth / 1e9:.1f} GB/s measured"
                rate += f"; every time includes a floor of {self.floor_seconds * 1e6:.1f} us"
                types = f"{self.dtype}, our weights in {self.weights}"
                console.print(f"{self.hardware}; {types}; {rate}", soft_wrap=True)
                console.print(_table(sorted(self.timings, key=_case), _TIMING_COLUMNS))
            if self.past_budget:
                console.print(f"{len(self.past_budget)} cases were past the budget: see the JSON.")
            if self.code:
                console.print("The Triton kernels, compiled and interpreted but not timed:")
                console.print(_table(self.code, _CODE_COLUMNS))
        return captured.get()

    def save(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "results.json").write_text(json.dumps(vars(self), indent=1) + "\n")
        (folder / "results.txt").write_text(self.text())
        if self.timings:
            self._plot(folder / "results.png")

    def _plot(self, path):
        from matplotlib.figure import Figure

        panels = defaultdict(lambda: defaultdict(dict))
        for row in self.timings:
            if row["over_best_peer"]:
                bars = panels[row["shape"], row["rows"]][row["method"]]
                bars[row["operation"]] = row["over_best_peer"]
        methods = list(dict.fromkeys(row["method"] for row in self.timings))
        figure = Figure(figsize=(10, 0.6 + 2.4 * max(1, len(panels))), layout="constrained")
        figure.suptitle(f"Speed over the best peer: {self.hardware}", fontsize=9)
        for number, ((shape, rows), panel) in enumerate(panels.items(), start=1):
            axes = figure.add_subplot(len(panels), 1, number, title=f"{shape}, {rows} row(s)")
            operations = list(dict.fromkeys(name for bars in panel.values() for name in bars))
            width = 0.8 / len(panel)
            for index, (method, bars) in enumerate(panel.items()):
                places = [operations.index(name) - 0.4 + (index + 0.5) * width for name in bars]
                colour = f"C{methods.index(method)}"
                axes.bar(places, list(bars.values()), width, label=method, color=colour)
            axes.axhline(1, color="black", linewidth=0.6)
            axes.set_xticks(range(len(operations)), operations)
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=7)
        figure.savefig(path, dpi=110)


_CASE_COLUMNS = {name: (name, str) for name in ("shape", "rows", "operation")}
_TIMING_COLUMNS = _CASE_COLUMNS | {
    "method": ("method", str),
    "microseconds": ("seconds", lambda seconds: f"{seconds * 1e6:.1f}"),
    "over best peer": ("over_best_peer", "{:.2f}x".format),
    "of bandwidth": ("bandwidth_share", "{:.0%}".format),
}
_CODE_COLUMNS = _CASE_COLUMNS | {
    "target": ("target", str),
    "launches": ("launches", str),
    "registers": ("registers", str),
    "spills": ("spill_bytes", str),
    "weight bytes / least": ("weight_bytes", "{:.2f}".format),
    "all bytes / least": ("all_bytes", "{:.2f}".format),
}


def _case(row):
    return row["shape"], row["rows"], row["operation"]


def _table(rows, columns):
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        cells = ((row.get(key), show) for key, show in columns.values())
        table.add_row(*("-" if value is None else show(value) for value, show in cells))
    return table
