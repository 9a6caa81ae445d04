"""Devices that the tests don't run on, as far as can be told without them."""

from pathlib import Path
from traceback import extract_stack

import pytest
import torch
import torchgen
import yaml
from torch.utils._python_dispatch import TorchDispatchMode

import mtp
from mtp.draft.step import backend_of
from mtp_kernels import backend
from tests import families, tiny

PRODUCT = tuple(str(Path(module.__file__).parent) for module in (mtp, backend))


def lacking_on_mps():
    """Name the operators that have a kernel for CPUs, and none that an Apple GPU could use.

    Only a macOS build registers those kernels, but every build ships the table that lists them.
    """
    table = Path(torchgen.__file__).parent / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(table.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    by_name = {entry["func"].partition("(")[0]: entry for entry in entries}
    for name, entry in by_name.items():
        delegate = by_name.get(entry.get("structured_delegate"), {})
        keys = ",".join([*entry.get("dispatch", ()), *delegate.get("dispatch", ())])
        keys = {key.strip() for key in keys.split(",")}
        is_portable = "MPS" in keys or any(key.startswith("Composite") for key in keys)
        if "CPU" in keys and not is_portable and "ufunc_inner_loop" not in delegate:
            yield name


class Operators(TorchDispatchMode):
    """Notes where the product's own code first dispatches each operator."""

    def __init__(self):
        super().__init__()
        self.places = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = str(operation).removeprefix("aten.").removesuffix(".default")
        if name not in self.places:
            callers = [f for f in extract_stack()[:-1] if "/torch/" not in f.filename]
            if callers[-1].filename.startswith(PRODUCT):
                self.places[name] = f"{callers[-1].filename}:{callers[-1].lineno}"
        return operation(*args, **(kwargs or {}))


def test_drafting_and_decoding_use_only_operators_that_a_mac_has(tmp_path):
    lacking = set(lacking_on_mps())
    assert len(lacking) > 50
    # What `scaled_dot_product_attention` becomes on a CPU, and nowhere else.
    lacking.discard("_scaled_dot_product_flash_attention_for_cpu")
    ids, mask = tiny.random_ids(2, 6), (torch.arange(6) >= torch.tensor([[2], [0]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 6, "pad_token_id": 0}
    bases = [tiny.ernie_with_head(tmp_path / "ernie")[0]]
    bases += [families.save(tmp_path / name, name).base for name in ("Qwen3.5", "GLM-4.5")]
    with Operators() as used:
        for base in bases:
            head = mtp.load_head(base, backend="torch")
            head.set_draft_int8(True)
            head.set_draft_vocab(range(0, tiny.VOCAB, 2))
            mtp.Drafter(head).propose(ids, tiny.random_hidden(2, 6), 2, mask)
            mtp.generate(base, head, ids, 2, **options)
            mtp.generate(base, head, ids, tree_size=4, do_sample=True, top_p=0.9, **options)
    assert "embedding" in used.places
    assert {name: place for name, place in used.places.items() if name in lacking} == {}


@pytest.mark.parametrize(
    ("capability", "error", "message"),
    [
        ((7, 5), None, "sm80 or later, and this one is sm75"),
        ((9, 0), RuntimeError("Failed to find C compiler."), "Failed to find C compiler"),
        ((8, 0), None, None),
    ],
    ids=["old card", "no compiler", "all is well"],
)
def test_auto_takes_triton_only_where_it_runs(monkeypatch, recwarn, capability, error, message):
    pytest.importorskip("triton")

    def launch(device):
        if error:
            raise error

    class OnAGpu(torch.Tensor):
        is_cpu, is_cuda = False, True

    monkeypatch.setattr("torch.version.hip", None)
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda device: capability)
    monkeypatch.setattr("mtp_kernels.triton_ops.runtime.launch_nothing", launch)
    head = tiny.guessable_model()[1]
    head.output = head.output.as_subclass(OnAGpu)
    backend.triton_failure.cache_clear()
    recwarn.clear()
    try:
        assert [backend_of(head), backend_of(head)] == ["torch" if message else "triton"] * 2
        assert backend.resolve_backend("triton", head.output) == "triton"
    finally:
        backend.triton_failure.cache_clear()
    assert [message in str(warning.message) for warning in recwarn] == [True] * bool(message)


@pytest.mark.gpu
def test_triton_passes_its_trial_on_a_real_gpu():
    assert backend.triton_failure(torch.device("cuda", 0)) is None
