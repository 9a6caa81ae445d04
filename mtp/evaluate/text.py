"""Text for people, from models and files that must not be able to steer a terminal."""

from collections.abc import Mapping
from typing import Any

_CONTROL_CODES = {
    code: "\N{REPLACEMENT CHARACTER}"
    for code in (*range(32), *range(127, 160))
    if chr(code) not in "\t\n"
}


def printable(text: str) -> str:
    return text.translate(_CONTROL_CODES)


def describe_target(target: str, reason: str) -> str:
    if target == "fused":
        return "fused-mtp's kernels"
    return f"its own forward, and not on fused-mtp's kernels: {reason}"


def conditions(report: Mapping[str, Any]) -> str:
    """Say in one line what a report measured, and on what."""
    settings, machine = report["settings"], report["environment"]
    sampling = f"temperature {settings['temperature'] or 1}" if settings["do_sample"] else "greedy"
    parts = [
        counted(report["overall"]["prompts"], "prompt"),
        f"up to {counted(settings['max_new_tokens'], 'new token')}",
        sampling,
        *([f"batch {settings['batch_size']}"] if settings["batch_size"] > 1 else []),
        "4-bit" if settings["load_in_4bit"] else _precision(settings),
        machine["hardware"] if machine["device"].startswith(("cpu", "cuda")) else machine["device"],
        *([counted(machine["threads"], "thread")] if machine["device"] == "cpu" else []),
    ]
    return ", ".join(parts)


def _precision(settings: Mapping[str, Any]) -> str:
    dtype, held = settings["dtype"], settings["weights_dtype"]
    if held not in ("float32", "bfloat16", "float16"):  # Every method runs on those.
        return f"{dtype} with {held} weights"
    return str(dtype) if held == dtype else f"{dtype} (ours from {held} weights)"


def counted(count: float, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
