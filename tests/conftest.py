"""Without a GPU, Triton kernels run in the interpreter and the tests marked `gpu` are skipped."""

import os
from importlib.util import find_spec

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    # Triton reads this as each kernel is defined, so it must be set before any is imported.
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure():
    """Compile the CPU kernels now: once for all workers, and outside any test's deadline."""
    from mtp_kernels.backend import resolve_backend

    if find_spec("vllm") is None:  # Its tests start engines here, which loading Numba would stop.
        resolve_backend("auto", torch.empty(0))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:  # Lets `-k triton` select every test that can run a kernel on a GPU.
        if "triton_device" in item.fixturenames:
            item.extra_keyword_matches.add("triton")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture
def device():
    return "cuda" if HAS_GPU else "cpu"


@pytest.fixture
def launches(device):
    """Run under the strict interpreter, and give its record of launches."""
    pytest.importorskip("triton")
    if device != "cpu":
        pytest.skip("needs the interpreter: hide the GPU with CUDA_VISIBLE_DEVICES=")
    from kernel_checks.strict_interpreter import strict_interpreter

    with strict_interpreter() as record:
        yield record


@pytest.fixture
def triton_device(device, request):
    """Give the device that runs kernels: the GPU, or else the CPU under the strict interpreter."""
    pytest.importorskip("triton")
    if device == "cpu":
        request.getfixturevalue("launches")
    return device


@pytest.fixture
def threads(request):
    """Set torch's threads to the parameter, if there is one. A test may change them too."""
    before = torch.get_num_threads()
    torch.set_num_threads(getattr(request, "param", before))
    yield
    torch.set_num_threads(before)
