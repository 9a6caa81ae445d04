"""The releases of vLLM that the plugin supports."""

import re
import warnings

OLDEST, NEWEST = (0, 32), (0, 35)
_FIRST_WITH_SPECULATORS = _FIRST_BESIDE_NUMBA = (0, 35)


def has_speculators(version: str) -> bool:
    """Say whether a draft model can bring its own speculator."""
    return (_release(version) or OLDEST) >= _FIRST_WITH_SPECULATORS


def trips_on_numba(version: str) -> bool:
    """Say whether a CPU worker can't start after Numba has loaded, as `platform.py` tells."""
    return (_release(version) or OLDEST) < _FIRST_BESIDE_NUMBA


def sampling_fault(version: str, is_cpu: bool) -> str | None:
    """Describe the fault of an engine that can't sample beside any drafter."""
    if not is_cpu or _release(version) != (0, 32):
        return None
    return (
        f"On a CPU, vLLM {version} applies wrong temperatures while it checks any drafts, which "
        "corrupts every text in a batch that has a sampled request. Send only temperature 0, or "
        "serve without a head"
    )


def check_version(version: str) -> None:
    """Refuse a vLLM that is too old, and warn of one that is newer than any tested."""
    span = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
    supported = f"fused-mtp supports vLLM {span}"
    release = _release(version)
    if release is not None and release < OLDEST:
        raise RuntimeError(f"vLLM {version} is not supported: {supported}; upgrade vLLM")
    if release is None or release > NEWEST:
        warnings.warn(
            f"vLLM {version} is untested: {supported}. If start-up fails or few drafts are "
            "accepted, install one of those, or upgrade fused-mtp.",
            stacklevel=2,
        )


def _release(version: str) -> tuple[int, int] | None:
    # A build from a checkout without tags calls itself "dev" or "0.1.devN".
    numbers = re.match(r"(\d+)\.(\d+)(?!\d|\.dev)", version)
    return (int(numbers[1]), int(numbers[2])) if numbers else None
