import time

import pytest

from mtp.train.run import loop


@pytest.fixture
def no_plot(monkeypatch):
    """Drawing takes longer than a tiny run."""
    monkeypatch.setattr(loop, "plot_curve", lambda curve, path: None)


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
