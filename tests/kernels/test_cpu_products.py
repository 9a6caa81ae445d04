import pytest
import torch
from torch.testing import assert_close

from mtp_kernels import quantize_rows
from mtp_kernels.cpu_int8 import Int8Linear
from mtp_kernels.cpu_linear import FORMS, LinearTuner


@pytest.fixture(autouse=True)
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("rows", [0, 1, 5, 300])
@pytest.mark.parametrize("outputs", [1, 37, 96])
def test_every_form_gives_the_same_product(rows, outputs):
    x, weight, bias = torch.randn(1, rows, 20), torch.randn(outputs, 20), torch.randn(outputs)
    tuner = LinearTuner()
    for _ in range(4 * len(FORMS)):
        assert_close(tuner(x, weight, bias), x @ weight.T + bias)


@pytest.mark.parametrize("rows", [1, 5, 40])
@pytest.mark.parametrize("inputs", [16, 48, 50])
def test_int8_product_is_right_to_bf16_precision(rows, inputs):
    x, (values, scale) = torch.randn(rows, inputs), quantize_rows(torch.randn(37, inputs))
    expected = x @ (values * scale[:, None]).T
    assert (Int8Linear(values, scale)(x) - expected).norm() < 2**-7 * expected.norm()
