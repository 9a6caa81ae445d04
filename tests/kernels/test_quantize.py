import pytest
import torch

from mtp_kernels import quantize_rows


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_each_value_is_within_half_a_step(dtype, device):
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(1100, 1000, generator=generator) * torch.logspace(-3, 3, 1100)[:, None]
    weight = weight.to(device, dtype)
    values, scale = quantize_rows(weight.requires_grad_())
    assert (values.dtype, scale.dtype, scale.requires_grad) == (torch.int8, torch.float32, False)
    assert (values.abs().amax(1) == 127).all()
    assert (values - weight.double() / scale[:, None]).abs().max() <= 0.5001


def test_a_row_of_zeros_stays_zero():
    values, scale = quantize_rows(torch.zeros(2, 3))
    assert (values * scale[:, None] == 0).all()


@pytest.mark.parametrize(
    "weight", [torch.ones(3), torch.ones(2, 3, dtype=torch.int8), torch.full((2, 3), torch.inf)]
)
def test_bad_weights_are_refused(weight):
    with pytest.raises(ValueError, match="weight"):
        quantize_rows(weight)
