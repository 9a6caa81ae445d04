"""With a static cache, the general target's passes go through transformers' compiled call."""

import pytest
import torch
from torch.testing import assert_close
from transformers import CompileConfig

import mtp
from mtp.target.view import fast_view
from tests import bases, tiny
from tests.generation.test_against_plain import WINDOWS, padded

ERNIE_MOE = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16}
ERNIE_MOE |= {"hidden_act": "gelu"}  # The fused target has no such experts.


def compiling(base, backend):
    """Return the options under which a CPU compiles, as a GPU does by itself."""
    torch.compiler.reset()
    config = CompileConfig(backend=backend, fullgraph=True, mode=None)
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config, "pad_token_id": 0}


@pytest.fixture
def uncompiled(monkeypatch):
    """Run what would be compiled as it is, and note the shapes."""
    shapes = []

    def get_compiled_call(base, _):
        return lambda **inputs: shapes.append(inputs["input_ids"].shape) or base(**inputs)

    monkeypatch.setattr("transformers.PreTrainedModel.get_compiled_call", get_compiled_call)
    return shapes


def test_an_ernie_moe_traces_as_one_graph_and_stops_recompiling():
    base, head = tiny.guessable_model("ernie4_5_moe", **ERNIE_MOE)
    base.set_experts_implementation("batched_mm")  # fp32 has no grouped product to trace.
    graphs = []
    options = compiling(base, lambda graph, _: graphs.append(graph) or graph.forward) | {
        "max_length": 48
    }

    def decode(length, **size):
        ids = tiny.random_ids(1, length, seed=length)
        out = mtp.generate(base, head, ids, **size, **options)
        assert torch.equal(out.sequences, base.generate(ids, max_length=48))
        assert out.stats.plain_reason == ""
        return out.stats

    for size in (0, 3, 7, 15):
        decode(9, tree_size=size)
    compiled = len(graphs)
    assert 1 <= compiled <= 4  # `fullgraph` has made any break an error.
    with torch.compiler.set_stance("fail_on_recompile"):
        assert decode(5, tree_size=5).tokens_per_pass > 1.5
        decode(20, num_draft_tokens=2)
        decode(13)
    assert len(graphs) == compiled


@pytest.mark.parametrize(
    ("model_type", "settings"), [("ernie4_5_moe", ERNIE_MOE), ("gemma3_text", WINDOWS)]
)
@pytest.mark.parametrize("size", ["auto", 6, 40])
def test_a_batch_keeps_its_shapes_and_its_text(model_type, settings, size, uncompiled):
    base, head = tiny.guessable_model(model_type, **settings)
    inputs = padded([3, 30, 9]) | {"max_new_tokens": 40, "eos_token_id": list(range(20, 28))}
    inputs |= {"return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    out = mtp.generate(base, head, tree_size=size, **inputs | compiling(base, "eager"))
    expected = base.generate(**inputs)
    assert_close(out.logits, expected.logits, atol=1e-4, rtol=1e-4)
    assert out.cache.get_seq_length() == expected.sequences.shape[1] - 1
    assert uncompiled
    assert set(uncompiled) <= {(3, width) for width in (1, 4, 8, 16, *[32, 64] * (size == 40))}


def test_an_overflowing_draft_leaves_nothing_in_the_static_cache(uncompiled):
    base, head = tiny.guessable_model("ernie4_5_moe", **ERNIE_MOE)
    ids = tiny.random_ids(1, 9)
    expected = base.generate(ids, max_new_tokens=12)
    unused = next(token for token in range(3, tiny.VOCAB) if token not in expected)
    head.set_draft_vocab([unused])
    head.embeddings = head.embeddings.clone()
    base.model.embed_tokens.weight.data[unused] = torch.inf
    out = mtp.generate(base, head, ids, 3, False, max_new_tokens=12, **compiling(base, "eager"))
    assert torch.equal(out.sequences, expected)
    assert (1, 4) in uncompiled


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_masked_pass_reads_each_key_and_value_once(device, monkeypatch):
    """The meta device takes the path of a GPU."""
    base, heads = tiny.guessable_model("olmo")[0].to(device), []
    attend = torch.nn.functional.scaled_dot_product_attention

    def spy(query, key, *arguments, **options):
        heads.append((key.shape[1], options.get("enable_gqa", False)))
        return attend(query, key, *arguments, **options)

    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", spy)
    ids, mask = tiny.random_ids(1, 64).to(device), torch.zeros(1, 1, 64, 64, device=device)
    fast_view(bases.hooked(base))(ids, mask, torch.arange(64, device=device)[None])
    assert heads == [(tiny.KV_HEADS, False)] * 2
