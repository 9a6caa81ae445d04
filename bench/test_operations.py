"""Each operation beside its peers."""

from functools import partial

import pytest

from bench.cases import least_bytes
from bench.peers import operation_peer
from kernel_checks.accuracy import ALLOWED_RATIO, assert_accurate


@pytest.fixture
def example(case, stage, method, latest):
    ours = latest((case, stage), lambda: case.example(stage))
    return ours if method == "ours" else case.widened(ours)


def test_operation(case, stage, method, example, measure):
    # Named, since "auto" would time torch in silence if the kernels couldn't run.
    backend = "cpu" if case.device == "cpu" else "triton"
    run = partial(example.run, backend) if method == "ours" else operation_peer(method, example)
    if run is None:
        pytest.skip("the operation has no norm to fuse")
    result = run()
    # A peer need only be right; ours must also be as accurate as the checks demand.
    assert_accurate(example, result, ALLOWED_RATIO if method == "ours" else 4.0, backend)
    measure(run, case, stage, method, least_bytes(example, result))
