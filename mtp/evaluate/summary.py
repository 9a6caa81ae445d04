"""The figures of a comparison, as plain data that the table, the plot and the JSON share."""

import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch

from mtp.evaluate.names import OURS, MethodName

FORMAT_VERSION = 1
_RESAMPLES = 2000

Run = Mapping[str, Any]


def summarise(runs: Sequence[Run], names: Sequence[MethodName], is_greedy: bool) -> dict[str, Any]:
    def group(runs: Sequence[Run]) -> dict[str, Any]:
        methods = {str(name): _figures(runs, name, is_greedy) for name in names}
        return {
            "prompts": sum(len(run["prompts"]) for run in runs),
            "methods": methods,
            "against_peers": _against_peers(runs, names, methods),
        }

    categories = dict.fromkeys(run["category"] for run in runs)
    return {
        "overall": group(runs),
        "categories": {c: group([run for run in runs if run["category"] == c]) for c in categories},
    }


def _figures(runs: Sequence[Run], method: MethodName, is_greedy: bool) -> dict[str, Any]:
    name = str(method)
    # From one seed we sample the same text as plain decoding does, and the peers don't.
    should_be_equal = is_greedy or method.family in OURS
    trials = [run["trials"][name] for run in runs]
    tokens = sum(map(_tokens, trials))
    has_plain = name != "plain" and "plain" in runs[0]["trials"]
    stats = [trial["stats"] for trial in trials if trial["stats"]]
    drafted, accepted = (
        list(map(sum, zip_longest(*(entry[key] for entry in stats), fillvalue=0)))
        for key in ("drafted", "accepted")
    )
    return {
        "tokens": tokens,
        "tokens_per_second": tokens / sum(trial["seconds"] for trial in trials),
        "speed_up": _ratio(runs, name, "plain") if has_plain else None,
        "tokens_per_pass": tokens / sum(trial["passes"] for trial in trials),
        "first_token_seconds": statistics.median(t["first_token_seconds"] for t in trials),
        "differing_prompts": _differing(runs, name) if has_plain and should_be_equal else None,
        "drafted": drafted,
        "accepted": accepted,
        **{
            key: _added(entry[key] for entry in stats)
            for key in ("drafted_by_source", "accepted_by_source", "seconds")
        },
    }


def _against_peers(
    runs: Sequence[Run], names: Sequence[MethodName], figures: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Compare the first of our methods with the fastest setting of each peer."""
    ours = next((str(name) for name in names if name.family in OURS), None)
    if ours is None:
        return []
    peers = [name for name in names if name.family not in ("plain", *OURS)]
    ratios = []
    for family in dict.fromkeys(name.family for name in peers):
        settings = [str(name) for name in peers if name.family == family]
        best = max(settings, key=lambda name: figures[name]["tokens_per_second"])
        ratios.append({"method": ours, "peer": best, "among": settings} | _ratio(runs, ours, best))
    return ratios


def _ratio(runs: Sequence[Run], name: str, other: str) -> dict[str, Any]:
    """Divide two rates, with a 95% interval from resampling the batches, each with both trials."""
    pairs = [[run["trials"][method] for method in (name, other)] for run in runs]
    counts = torch.tensor(
        [[(_tokens(trial), trial["seconds"]) for trial in pair] for pair in pairs],
        dtype=torch.float64,
    )

    def ratio(counts: torch.Tensor) -> torch.Tensor:
        totals = counts.sum(-3)
        rates = totals[..., 0] / totals[..., 1]
        return rates[..., 0] / rates[..., 1]

    interval = None
    if len(runs) > 1:
        generator = torch.Generator().manual_seed(0)
        picks = torch.randint(len(runs), (_RESAMPLES, len(runs)), generator=generator)
        interval = ratio(counts[picks]).quantile(counts.new_tensor([0.025, 0.975])).tolist()
    return {"ratio": float(ratio(counts)), "interval": interval}


def _differing(runs: Sequence[Run], name: str) -> list[int]:
    return [
        number
        for run in runs
        for number, text, plain in zip(
            run["prompts"],
            run["trials"][name]["texts"],
            run["trials"]["plain"]["texts"],
            strict=True,
        )
        if text != plain
    ]


def _tokens(trial: Mapping[str, Any]) -> int:
    return sum(map(len, trial["texts"]))


def _added(counts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for count in counts:
        total.update(count)
    return dict(total)
