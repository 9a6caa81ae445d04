"""The releases of vLLM that the plugin supports."""

import re
import warnings

OLDEST, NEWEST = (0, 32), (0, 35)


def check_version(version: str) -> None:
    """Refuse a vLLM that is too old, and warn of one that is newer than any tested."""
    span = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
    supported = f"fused-mtp supports vLLM {span}"
    # A build from a checkout without tags calls itself "dev" or "0.1.devN".
    numbers = re.match(r"(\d+)\.(\d+)(?!\d|\.dev)", version)
    release = (int(numbers[1]), int(numbers[2])) if numbers else None
    if release is not None and release < OLDEST:
        raise RuntimeError(f"vLLM {version} is not supported: {supported}; upgrade vLLM")
    if release is None or release > NEWEST:
        warnings.warn(
            f"vLLM {version} is untested: {supported}. If start-up fails or few drafts are "
            "accepted, install one of those, or upgrade fused-mtp.",
            stacklevel=2,
        )
