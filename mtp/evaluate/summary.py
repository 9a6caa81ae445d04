"""The figures of a comparison, as plain data that the table, the plot and the JSON share."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch

from mtp.evaluate.names import FLOAT32, OURS, MethodName

FORMAT_VERSION = 1
_RESAMPLES = 2000

Run = Mapping[str, Any]
# Gives the tokens and seconds of the part of a trial that a rate covers.
Span = Callable[[Mapping[str, Any]], tuple[int, float]]


def summarise(
    runs: Sequence[Run], names: Sequence[MethodName], is_greedy: bool, reference: str = "plain"
) -> dict[str, Any]:
    """`reference` is the method whose text the others should give."""

    def group(runs: Sequence[Run]) -> dict[str, Any]:
        methods = {str(name): _figures(runs, name, is_greedy, reference) for name in names}
        return {
            "prompts": sum(len(run["prompts"]) for run in runs),
            "methods": methods,
            "against_peers": _against_peers(runs, names),
            "against_no_drafts": _against_no_drafts(runs, names),
        }

    categories: dict[str, list[Run]] = {}
    for run in runs:
        categories.setdefault(run["category"], []).append(run)
    return {
        "overall": group(runs),
        "categories": {name: group(its_runs) for name, its_runs in categories.items()},
    }


def _figures(
    runs: Sequence[Run], method: MethodName, is_greedy: bool, reference: str
) -> dict[str, Any]:
    name = str(method)
    # From one seed we sample the same text as plain decoding does, and the peers don't.
    should_be_equal = is_greedy or method.family in ("plain", *OURS)
    is_compared = should_be_equal and name != reference and reference in runs[0]["trials"]
    trials = [run["trials"][name] for run in runs]
    tokens = sum(map(_tokens, trials))
    has_plain = name != "plain" and "plain" in runs[0]["trials"]
    stats = [trial["stats"] for trial in trials if trial["stats"]]
    drafted, accepted = (
        list(map(sum, zip_longest(*(entry[key] for entry in stats), fillvalue=0)))
        for key in ("drafted", "accepted")
    )
    # One trial on the general target is enough to explain a low rate.
    slowest: Mapping[str, Any] = max(
        stats, key=lambda entry: entry["target"] == "general", default={}
    )
    return {
        "target": slowest.get("target"),
        "target_reason": slowest.get("target_reason"),
        "tokens": tokens,
        "tokens_per_second": _rate(runs, name, _whole),
        "speed_up": _ratio(runs, name, "plain", _whole) if has_plain else None,
        "after_first_token": {
            "tokens_per_second": _rate(runs, name, _after_first),
            "speed_up": _ratio(runs, name, "plain", _after_first) if has_plain else None,
        },
        "tokens_per_pass": tokens / sum(trial["passes"] for trial in trials),
        "first_token_seconds": statistics.median(t["first_token_seconds"] for t in trials),
        "differing_prompts": _differing(runs, name, reference) if is_compared else None,
        "drafted": drafted,
        "accepted": accepted,
        **{
            key: _added(entry[key] for entry in stats)
            for key in ("drafted_by_source", "accepted_by_source", "seconds")
        },
    }


def _against_peers(runs: Sequence[Run], names: Sequence[MethodName]) -> list[dict[str, Any]]:
    """Compare the first of our methods with the fastest setting of each peer.

    The first on fp32 weights, if others have fewer bits, is compared too.
    """
    ours = [name for name in names if name.family in OURS]
    leaders = dict.fromkeys([*ours[:1], *[name for name in ours if name.variant == FLOAT32][:1]])
    groups: dict[str, list[str]] = {}
    for name in names:
        if name.family not in ("plain", *OURS):
            groups.setdefault(name.group or name.family, []).append(str(name))
    return [_against(runs, str(name), group) for name in leaders for group in groups.values()]


def _against_no_drafts(runs: Sequence[Run], names: Sequence[MethodName]) -> list[dict[str, Any]]:
    """Tell what drafting gains from what our passes of the base do."""
    ours = [name for name in names if name.family in OURS]
    plain = {name.variant: str(name) for name in ours if name.numbers == (0,)}
    drafting = [name for name in ours if name.numbers != (0,) and name.variant in plain]
    return [_against(runs, str(name), [plain[name.variant]]) for name in drafting]


def _against(runs: Sequence[Run], name: str, settings: list[str]) -> dict[str, Any]:
    """Each rate has its own best setting."""

    def by(span: Span) -> dict[str, Any]:
        best = max(settings, key=lambda setting: _rate(runs, setting, span) or 0)
        ratio = _ratio(runs, name, best, span)
        return {"peer": best, **ratio} if ratio else {}

    later = by(_after_first) or None
    return {"method": name, "among": settings, **by(_whole), "after_first_token": later}


def _whole(trial: Mapping[str, Any]) -> tuple[int, float]:
    return _tokens(trial), trial["seconds"]


def _after_first(trial: Mapping[str, Any]) -> tuple[int, float]:
    tokens = _tokens(trial) - (trial["first_tokens"] or len(trial["texts"]))
    return tokens, trial["seconds"] - trial["first_token_seconds"] if tokens else 0.0


def _rate(runs: Sequence[Run], name: str, span: Span) -> float | None:
    tokens, seconds = map(sum, zip(*(span(run["trials"][name]) for run in runs), strict=True))
    return tokens / seconds if seconds > 0 else None


def _ratio(runs: Sequence[Run], name: str, other: str, span: Span) -> dict[str, Any] | None:
    """Divide two rates, with a 95% interval from resampling the batches, each with both trials."""
    if not (_rate(runs, name, span) and _rate(runs, other, span)):
        return None
    pairs = [[span(run["trials"][method]) for method in (name, other)] for run in runs]
    counts = torch.tensor(pairs, dtype=torch.float64)

    def ratio(counts: torch.Tensor) -> torch.Tensor:
        totals = counts.sum(-3)
        rates = totals[..., 0] / totals[..., 1]
        return rates[..., 0] / rates[..., 1]

    interval = None
    if len(runs) > 1:
        generator = torch.Generator().manual_seed(0)
        picks = torch.randint(len(runs), (_RESAMPLES, len(runs)), generator=generator)
        # A resample has no rate after the first token if all of its texts end there.
        interval = ratio(counts[picks]).nanquantile(counts.new_tensor([0.025, 0.975])).tolist()
    return {"ratio": float(ratio(counts)), "interval": interval}


def _differing(runs: Sequence[Run], name: str, reference: str) -> list[int]:
    return [
        number
        for run in runs
        for number, text, expected in zip(
            run["prompts"],
            run["trials"][name]["texts"],
            run["trials"][reference]["texts"],
            strict=True,
        )
        if text != expected
    ]


def _tokens(trial: Mapping[str, Any]) -> int:
    return sum(map(len, trial["texts"]))


def _added(counts: Iterable[Mapping[str, float]]) -> dict[str, float]:
    total: Counter[str] = Counter()
    for count in counts:
        total.update(count)
    return dict(total)
