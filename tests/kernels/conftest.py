import pytest


@pytest.fixture(params=["torch", "cpu", "triton"])
def backend(request):
    if request.param == "triton":
        request.getfixturevalue("triton_device")
    return request.param
