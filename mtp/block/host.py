"""Keeping our own tables on the CPU, whatever `torch.set_default_device` was given."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def on_host() -> Iterator[None]:
    """Goes around each way into the package. What belongs on a device names that device."""
    # A device context slows every call of torch's, so it is entered only where it is needed.
    with nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"):
        yield
