"""Bad arguments, and the choice of back end."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from kernel_checks.accuracy import assert_accurate
from kernel_checks.examples import STAGES, Shape, make_example
from mtp_kernels.backend import resolve_backend

SHAPE = Shape(hidden=24, heads=4, kv_heads=2, head_dim=8, intermediate=20, vocabulary=50)
BASE = replace(SHAPE, separate=True, head_norms=True, window=2)
EVERY_FORM = [
    *((stage, False) for stage in STAGES),
    *((stage, True) for stage in ("qkv", "attention", "swiglu")),
]


def small(stage, base=False, **settings):
    settings = {"dtype": torch.float32, "options": True, "capacity": 6} | settings
    return make_example(stage, BASE if base else SHAPE, 2, 3, tree=base, **settings)


@pytest.mark.parametrize(("stage", "base"), EVERY_FORM)
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(
    "spoil",
    [
        pytest.param(lambda t: t[:-1] if t.dtype == torch.bool else t[..., :-1], id="shape"),
        pytest.param(lambda t: t[..., None], id="rank"),
        pytest.param(lambda t: t.flatten()[0], id="scalar"),
        pytest.param(lambda t: t.half(), id="dtype"),
        pytest.param(lambda t: t.to(torch.uint8), id="integers"),
        pytest.param(lambda t: t.to("meta"), id="device"),
    ],
)
def test_each_bad_tensor_is_refused_before_any_launch(stage, base, int8, spoil, launches):
    example = small(stage, base, int8=int8)
    for name, value in example.arguments.items():
        # With an int8 weight and no bias, nothing ties a pick to the dtype of its input.
        is_free = int8 and stage in ("argmax", "topk") and name == "x"
        if torch.is_tensor(value) and not (is_free and spoil(value).dtype == torch.half):
            with pytest.raises(ValueError, match=r"must .* got"):
                example.with_arguments(**{name: spoil(value)}).run("triton")
    assert not launches


@pytest.mark.parametrize(
    ("stage", "changes", "message"),
    [
        ("concat", {"weight": torch.ones(48, 24)}, r"\[24, 48\], got \[48, 24\]"),
        ("concat", {"weight": torch.ones(24, 48, dtype=torch.int8)}, "no weight_scale"),
        ("concat", {"weight_scale": torch.ones(24)}, "exactly when weight is int8"),
        ("swiglu", {"weight": torch.ones(39, 24), "bias": None}, "as many gate rows as up rows"),
        ("topk", {"k": 9}, "from 1 to 8"),
        ("topk", {"temperature": 0.0}, "temperature must be positive"),
        ("argmax", {"logit_cap": 0.0}, "logit_cap must be positive"),
        ("argmax", {"weight": torch.ones(0, 24)}, "weight must have shape"),
        ("qkv", {"weight": torch.ones(56, 24), "bias": None}, "heads a multiple of 2"),
        ("qkv", {"cos_sin": torch.ones(5, 8)}, "6 or more"),
        ("qkv", {"key_cache": torch.ones(2, 6, 8).expand(2, -1, -1, -1)}, "expanded view"),
        ("attention", {"q": torch.ones(2, 3, 3, 8)}, "a multiple of 2"),
        ("attention", {"key_cache": torch.ones(2, 2, 6, 258)}, "at most 256"),
        ("attention", {"key_cache": torch.ones(2, 2, 0, 8)}, "not empty"),
        ("qkv", {"key_weight": torch.ones(16, 24)}, "together, got only key_weight"),
        ("qkv", {"key_gain": torch.ones(8)}, "together, got only key_gain"),
        ("qkv", {"value_bias": torch.ones(16)}, "must come with key_weight"),
        ("swiglu", {"up_bias": torch.ones(20)}, "must come with up_weight"),
        ("swiglu", {"up_weight": torch.ones(40, 24).half()}, "up_weight must be torch.float32"),
        ("logits", {"x": torch.ones(24).half()}, "weight must be torch.float16"),
        ("attention", {"verified": torch.ones(2).long()}, "together, got only verified"),
        ("attention", {"window": 0}, "window must be an int of at least 1"),
        ("attention", {"window": 2.0}, "window must be an int of at least 1"),
    ],
)
def test_messages(stage, changes, message):
    with pytest.raises(ValueError, match=message):
        small(stage).with_arguments(**changes).run("auto")


def test_resolve_backend(triton_device):
    x = torch.ones(2, device=triton_device)
    assert resolve_backend("auto", x, None) == ("triton" if x.is_cuda else "cpu")
    assert resolve_backend("auto", x.cpu()) == "cpu"
    assert resolve_backend("auto", x.double()) == "torch"
    assert resolve_backend("torch", x) == "torch"
    assert resolve_backend("triton", x, None) == "triton"
    with pytest.raises(ValueError, match="float64"):
        resolve_backend("triton", x.double())
    with pytest.raises(ValueError, match="got 'cuda'"):
        resolve_backend("cuda", x)


@pytest.mark.parametrize("stage", STAGES)
def test_gradients_are_an_error_under_triton(stage, triton_device):
    example = small(stage, device=triton_device)
    example.streamed()[0].requires_grad_()
    with pytest.raises(ValueError, match="no gradients"):
        example.run("triton")
    with torch.no_grad():
        assert_accurate(example, example.run("triton"))


@pytest.mark.parametrize(("stage", "base"), EVERY_FORM)
def test_gradients_under_auto(stage, base, device):
    example = small(stage, base, dtype=torch.float64, device=device)
    if stage in ("qkv", "attention"):
        example.arguments["positions"][0, 0] = -1
    inputs = {n: t for n, t in example.arguments.items() if torch.is_tensor(t) and t.itemsize == 8}
    inputs = {name: t.requires_grad_() for name, t in inputs.items() if t.is_floating_point()}

    def call(*tensors):
        copies = {name: t.clone() for name, t in zip(inputs, tensors, strict=True)}
        out = example.with_arguments(**copies).run("auto")
        if stage in ("argmax", "topk"):
            return out[0]  # the probability is fp32, too coarse for finite differences
        return (out, copies["key_cache"], copies["value_cache"]) if stage == "qkv" else out

    assert torch.autograd.gradcheck(call, tuple(inputs.values()), fast_mode=True)


def test_bf16_in_the_stock_interpreter_is_right_or_refused(device):
    pytest.importorskip("triton")
    example = small("swiglu", dtype=torch.bfloat16, device=device)
    refusal = None
    try:
        assert_accurate(example, example.run("triton"))
    except ValueError as error:
        refusal = str(error)
    assert refusal is None or "computes bfloat16 wrongly" in refusal


EVERY_STAGE_ON_A_CPU = """
from kernel_checks.examples import STAGES, Shape, make_example
for stage in STAGES:
    example = make_example(stage, Shape(8, 2, 1, 4, 8, 8), capacity=4)
    example.run("auto")
print([name for name in ("triton", "torch._dynamo", "transformers") if sys.modules.get(name)])
try:
    example.run("triton")
except ValueError as error:
    print(error)
"""


@pytest.mark.parametrize("installed", [True, False])
def test_the_torch_path_imports_nothing_heavy_and_triton_says_what_it_needs(installed):
    if installed:
        pytest.importorskip("triton")
    prelude = "import sys" if installed else "import sys; sys.modules['triton'] = None"
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", prelude + EVERY_STAGE_ON_A_CPU]
    imported, message = subprocess.check_output(command, env=environment, text=True).splitlines()
    assert imported == "[]"
    assert ("TRITON_INTERPRET=1" if installed else "needs the triton package") in message
