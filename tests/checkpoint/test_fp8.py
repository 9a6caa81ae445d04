"""A head stored in FP8 loads as the one whose weights are the values times their scales."""

import itertools
import json

import pytest
import torch
from torch.testing import assert_close

import mtp
from mtp.checkpoint.reading import read_head
from mtp.cli.main import main
from tests import families
from tests.checkpoint import variants


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return families.save(tmp_path_factory.mktemp("deepseek"), "DeepSeek-V3")


def quantise(weight, height, width):
    """Return FP8 values, their scales, and the product of the two."""
    starts = range(0, len(weight), height), range(0, weight.shape[1], width)
    values, scales = torch.empty_like(weight), torch.empty(*map(len, starts))
    product = torch.empty_like(weight)
    for (i, top), (j, left) in itertools.product(*map(enumerate, starts)):
        block = slice(top, top + height), slice(left, left + width)
        scales[i, j] = weight[block].abs().max() / 448
        values[block] = (weight[block] / scales[i, j]).to(torch.float8_e4m3fn).float()
        product[block] = values[block] * scales[i, j]
    return values.to(torch.float8_e4m3fn), scales, product


def write_both(saved, folder, block, suffix, reshape=lambda scales: scales, stated=None):
    """Write the head in FP8, and as the floats that this stands for."""
    config = json.loads((saved.folder / "config.json").read_text())
    narrow, wide = dict(saved.head_tensors), dict(saved.head_tensors)
    for name, weight in saved.head_tensors.items():
        if "_proj" in name:
            narrow[name], scales, wide[name] = quantise(weight, *block)
            narrow[name + suffix] = reshape(scales)
            narrow[name.replace("weight", "input_scale")] = torch.ones(1)
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": stated}}
    variants.write(folder / "fp8", config | settings, narrow)
    variants.write(folder / "wide", config, wide)
    return config | settings, narrow


@pytest.mark.parametrize(
    "layout",
    [
        {"block": (16, 32), "suffix": "_scale_inv", "stated": [16, 32]},
        {"block": (4, 4), "suffix": "_scale"},
        {"block": (1, 999), "suffix": "_scale"},
        {"block": (1, 999), "suffix": "_scale", "reshape": torch.flatten},
        {"block": (999, 999), "suffix": "_scale", "reshape": torch.squeeze},
    ],
    ids=["blocks that overhang", "even blocks", "rows", "rows in a list", "whole matrices"],
)
def test_scales_are_applied(deepseek, tmp_path, layout):
    write_both(deepseek, tmp_path, **layout)
    fp8, wide = (mtp.load_head(deepseek.base, tmp_path / name) for name in ("fp8", "wide"))
    assert_close(fp8.state_dict(), wide.state_dict(), atol=0, rtol=0)


def test_stacked_experts_and_scales_that_are_powers_of_two(deepseek, tmp_path):
    config = json.loads((deepseek.folder / "config.json").read_text())
    tensors = {n: t for n, t in deepseek.head_tensors.items() if ".experts." not in n}
    expected = {}
    for name, stack in deepseek.reference.block.mlp.experts.state_dict().items():
        scales, values = 2.0 ** -torch.arange(8).view(8, 1, 1), stack.to(torch.float8_e4m3fn)
        tensors[f"model.layers.2.mlp.experts.{name}"] = values
        tensors[f"model.layers.2.mlp.experts.{name}_scale_inv"] = scales.to(torch.float8_e8m0fnu)
        expected[name] = values.float() * scales
    head = mtp.load_head(deepseek.base, variants.write(tmp_path, config, tensors))
    assert_close(dict(head.layers[0].block.mlp.experts.state_dict()), expected, atol=0, rtol=0)


def test_a_dense_head_is_extracted_in_bfloat16(tmp_path, capsys):
    saved = families.save(tmp_path / "qwen", "Qwen3.5")
    write_both(saved, tmp_path, (48, 48), "_scale_inv", stated=[48, 48])
    assert main(["inspect", str(tmp_path / "fp8")]) == 0
    assert "layers.0.qkv (scales)" in capsys.readouterr().out
    assert main(["extract", str(tmp_path / "fp8"), "--out", str(tmp_path / "head")]) == 0
    extracted, wide = (
        read_head(tmp_path / name).state["layers.0.qkv"] for name in ("head", "wide")
    )
    assert_close(extracted, wide.bfloat16(), atol=0, rtol=0)


def test_scales_that_fit_no_blocks_are_refused(deepseek, tmp_path):
    write_both(deepseek, tmp_path, (18, 18), "_scale_inv")
    with pytest.raises(mtp.CheckpointError, match=r"scale_inv.*doesn't divide.*weight_block_size"):
        read_head(tmp_path / "fp8")
