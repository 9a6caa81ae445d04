import time

import pytest
import torch

from mtp.train.run import loop


@pytest.fixture
def no_plot(monkeypatch):
    """Drawing takes longer than a tiny run."""
    monkeypatch.setattr(loop, "plot_curve", lambda curve, path: None)


@pytest.fixture(autouse=True)
def fp32(request, monkeypatch):
    """Tiny products are quicker in fp32, and then every processor gives the same results."""
    if "own_precision" not in request.fixturenames:
        monkeypatch.setattr(torch.cpu, "get_capabilities", dict)


@pytest.fixture
def own_precision():
    """Keep the processor's, as a process that the test starts does."""


class Clock:
    now = 1000.0

    def spend(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only when a test says so."""
    clock = Clock()
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    return clock
