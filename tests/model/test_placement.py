"""Loading for devices that the tests don't run on. The meta device stands in for one."""

import pytest
import torch

import mtp
from mtp.engine.runtime import Runtime
from mtp.model.placement import device_map_options
from tests import bases, drafters, families, gguf_files, tiny


@pytest.fixture
def folder(tmp_path):
    tiny.save_ernie(tmp_path / "ernie", sizes=tiny.QUANTISABLE_ERNIE)
    tiny.byte_tokenizer().save_pretrained(tmp_path / "ernie")
    return tmp_path / "ernie"


def test_hub_kernels_are_chosen_for_the_device_that_a_model_ends_on(folder, monkeypatch):
    def choose(model, **_):
        devices.append(model.device.type)
        model._use_kernels = True

    if not tiny.load_base(folder).use_kernels:
        pytest.skip("this transformers takes kernels from the hub only if it is asked to")
    devices = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", choose)
    mtp.load(folder, device="meta")
    assert devices == ["cpu", "meta"]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe_text"])
def test_a_base_with_every_layer_from_the_hub_is_fused(family):
    kernels = pytest.importorskip("kernels", "0.19")
    base = bases.random_base(family, 0)

    class Repository:
        """Holds a layer that computes what the model's own does."""

        def __init__(self, kind):
            def forward(self, *args, **kwargs):
                return kind.forward(self, *args, **kwargs)

            forward.__wrapped__ = kind.forward  # for its signature
            self.layer = type("Kernel", (torch.nn.Module,), {"forward": forward})

        def load(self):
            return self.layer

    parts = [one for m in base.modules() for one in (m, *getattr(m, "_kernel_funcs", {}).values())]
    kinds = {type(part) for part in parts if hasattr(part, "kernel_layer_name")}
    with kernels.use_kernel_mapping(
        {kind.kernel_layer_name: {"cpu": Repository(kind)} for kind in kinds}, inherit_mapping=False
    ):
        kernels.kernelize(base, mode=kernels.Mode.INFERENCE, device="cpu")
    assert "_kernel_repo" in vars(base.model.norm)
    assert Runtime().obstacle(base) is None


@pytest.mark.parametrize("gpus", [1, 3])
def test_a_device_map_leaves_room_for_a_head(gpus, monkeypatch):
    pytest.importorskip("accelerate")
    free = dict.fromkeys([*range(gpus), "cpu"], 10**7)
    monkeypatch.setattr("accelerate.utils.get_max_memory", lambda: free)
    base, head = tiny.guessable_model()
    limits = device_map_options("auto", lambda: base)["max_memory"]
    needed = sum(p.nbytes for p in head.parameters()) + head.embeddings.nbytes
    assert needed < limits["cpu"] - limits[0] < 2 * needed
    assert [limits[gpu] == limits[0] for gpu in range(gpus)] == [True, False, True][:gpus]


@pytest.mark.parametrize("kind", ["floats", "int8", "gguf", "Qwen3.5", "eagle3", "dspark", "model"])
def test_another_default_device(kind, folder, tmp_path):
    source, drafter, options = folder, "auto", {"quantize": "int8"} if kind == "int8" else {}
    if kind == "gguf":
        source, drafter = tmp_path / "tiny.gguf", None
        gguf_files.write_gguf(source, gguf_files.tiny_model())
    elif kind == "Qwen3.5":
        families.save(source := tmp_path / kind, kind, recurrent=False)
    elif kind in ("eagle3", "dspark"):
        drafters.base_model().save_pretrained(source := tmp_path / "base")
        drafter = drafters.save_drafter(tmp_path / kind, kind).folder
    elif kind == "model":
        drafters.base_model().save_pretrained(source := tmp_path / "base")
        tiny.guessable_model()[0].save_pretrained(drafter := tmp_path / "small")
        tiny.byte_tokenizer().save_pretrained(drafter)
    if kind != "gguf":
        tiny.byte_tokenizer().save_pretrained(source)
    ids = tiny.random_ids(1, 9)

    def decode():
        base, tokenizer = mtp.load(source, device="cpu", **options)
        handle = mtp.enable(base, drafter, tree_size=3, prefix_cache=True)
        grammar = [mtp.Grammar(tokenizer, regex="[a-z]+")] * (kind == "floats")
        texts = [base.generate(ids, max_new_tokens=6, logits_processor=grammar) for _ in range(2)]
        return torch.cat(texts).tolist(), handle.stats.target, handle.stats.drafted

    expected = decode()
    with torch.device("meta"):
        assert decode() == expected


def test_a_heads_own_interface_under_another_default_device(folder, tmp_path):
    base, ids, hidden = tiny.load_base(folder), tiny.random_ids(2, 5), tiny.random_hidden(2, 5)

    def use(name):
        head = mtp.load_head(base, draft_vocab=200)
        head.set_draft_int8(True)
        head.save_pretrained(tmp_path / name)
        drafter = mtp.Drafter(head)
        drafts = drafter.propose(ids, hidden, 2).tokens
        drafter.reset([1])
        vocabulary = mtp.count_draft_vocab(tiny.byte_tokenizer(), ["abc"], 50)
        return (
            drafts.tolist(),
            head.logits(head(ids, hidden)).tolist(),
            vocabulary.token_ids.tolist(),
        )

    expected = use("first")
    with torch.device("meta"):
        assert use("second") == expected
