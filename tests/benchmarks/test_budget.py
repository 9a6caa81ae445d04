from types import SimpleNamespace

import pytest

from bench import conftest


@pytest.mark.parametrize(
    ("budget", "timings", "passes"), [(15, [], False), (15, [{}], True), (float("inf"), [], True)]
)
def test_a_budget_in_which_nothing_was_timed_fails(budget, timings, passes):
    run = SimpleNamespace(results=SimpleNamespace(timings=timings))
    option = SimpleNamespace(budget=budget, collectonly=False)
    config = SimpleNamespace(option=option, stash={conftest.RUN: run})
    session = SimpleNamespace(config=config, exitstatus=pytest.ExitCode.OK)
    conftest.pytest_sessionfinish(session)
    assert (session.exitstatus == pytest.ExitCode.OK) == passes
