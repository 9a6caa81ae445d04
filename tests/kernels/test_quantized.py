"""A quantised matrix keeps its exact values, and behaves as a read-only tensor."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from kernel_checks.random_weights import EVERY_FORMAT, exact_values, packed, random_codes
from mtp_kernels.compact import HalfTensor
from mtp_kernels.formats import FORMATS, Format
from mtp_kernels.quantize import quantize_blocks
from mtp_kernels.quantized import QuantizedTensor


def matrix(name="Q4_K", outputs=37):
    format = EVERY_FORMAT[name]
    codes = random_codes(format, outputs, 512)
    return packed(codes, format), exact_values(codes, format).float()


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_packing_loses_nothing(name, monkeypatch):
    monkeypatch.setattr("mtp_kernels.quantized._PIECE_WEIGHTS", 1)
    weight, exact = matrix(name)
    torch.testing.assert_close(weight.dequantize(), exact, rtol=0, atol=1e-7)
    rows = torch.tensor([36, 0, 17, 17])
    assert torch.equal(weight.select_rows(rows).dequantize(), weight.dequantize()[rows])


@pytest.mark.parametrize("name", FORMATS)
def test_a_gguf_type_takes_the_bytes_that_it_has_in_a_file(name):
    gguf = pytest.importorskip("gguf")
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]]
    assert matrix(name, 32)[0].contents.nbytes == 32 * 512 // block * size


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_reads_as_its_values_do(mode):
    weight, _ = matrix()
    values, ids = weight.dequantize(), torch.tensor([[3, 36], [0, 3]])
    with mode():
        for index in (
            5,
            -1,
            slice(2, 20),
            ids,
            (ids, 7),
            (ids[0], ids[1]),
            (slice(9), 3),
            (..., 1),
        ):
            assert torch.equal(weight[index], values[index])
        assert torch.equal(F.embedding(ids, weight), values[ids])
        assert torch.equal(F.linear(values, weight), F.linear(values, values))
        assert torch.equal(weight.T, values.T)
        assert weight.detach().half().contents is weight.contents
        with pytest.raises(IndexError):
            F.embedding(torch.tensor([37]), weight)


def test_a_module_can_be_cast_and_copied_and_stays_quantised():
    weight, _ = matrix()
    layer = nn.Embedding.from_pretrained(weight)
    for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer):
        twin.to(torch.bfloat16)
        assert isinstance(twin.weight, QuantizedTensor)
        assert torch.equal(twin(torch.tensor([4])), weight[4:5].bfloat16())
    assert layer.to("meta").weight.contents.is_meta


def test_it_refuses_to_change():
    weight, exact = matrix()
    for change in (
        weight.zero_,
        lambda: setattr(weight, "data", exact),
        lambda: weight.data.copy_(exact),
        lambda: weight.__setitem__(0, 1),
    ):
        with pytest.raises(RuntimeError, match="can't be changed"):
            change()


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_rounding_is_as_good_as_ggmls(name):
    gguf = pytest.importorskip("gguf")
    weight = torch.randn(40, 96, generator=torch.Generator().manual_seed(0))
    weight[3] = 0
    kind = gguf.GGMLQuantizationType[name]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    ours = quantize_blocks(weight, FORMATS[name]).dequantize()
    assert (ours - weight).norm() <= 1.01 * (theirs - weight).norm()


def test_what_cannot_be_stored_is_refused():
    with pytest.raises(ValueError, match="multiple of 32"):
        quantize_blocks(torch.ones(4, 40), FORMATS["Q8_0"])
    with pytest.raises(ValueError, match="NaN"):
        quantize_blocks(torch.full((4, 32), torch.nan), FORMATS["Q8_0"])
    with pytest.raises(ValueError, match="no kernel takes"):
        Format(4, block=48)


def test_a_16_bit_matrix_passes_for_fp32():
    values = torch.randn(9, 5, generator=torch.Generator().manual_seed(0)).half()
    layer = nn.Embedding.from_pretrained(HalfTensor(values))
    assert torch.equal(layer(torch.tensor([8, 1])), values[[8, 1]].float())
    assert layer.float().weight.contents.data_ptr() == values.data_ptr()
    assert torch.equal(layer.half().weight, values)
