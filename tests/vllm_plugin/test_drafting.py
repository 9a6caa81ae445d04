import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file
from vllm.platforms import current_platform

import mtp
from mtp.cli.main import main
from mtp_kernels.backend import resolve_backend
from tests.tiny import VOCAB, edit_json, load_base, write_tensors
from tests.vllm_plugin.engine import (
    IS_CPU_BUILD,
    answer,
    assert_as_reference,
    counter,
    cpu_build_only,
    engine,
    prompts,
    samples,
    speculation,
    tokens_per_pass,
)
from tests.vllm_plugin.planted import (
    DRAFT_VOCAB,
    HIDDEN,
    LENGTH,
    THETA,
    Reference,
    with_draft_vocab,
)


class TestOneEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def llm(ernie):
        with engine(ernie.base, speculation(ernie.head), enable_prefix_caching=True) as llm:
            yield llm

    def test_greedy_requests_and_their_counters(self, llm, ernie):
        before = counter(llm, "spec_decode_num_accepted_tokens")
        answers = answer(llm, prompts(1, 9, 20, 33))
        assert_as_reference(answers, Reference(ernie))
        assert {count for a in answers for count in a.passes} == {1, 2, 3, 4}
        # The counter includes accepted drafts that max_tokens cuts off.
        extra = counter(llm, "spec_decode_num_accepted_tokens") - before
        extra -= sum(len(a.tokens) - len(a.passes) for a in answers)
        assert 0 <= extra <= 3 * len(answers)

    @samples
    def test_greedy_and_sampled_requests_in_one_batch(self, llm, ernie):
        reference = Reference(ernie)
        answers = answer(llm, prompts(12, 12, 25, 7, seed=10), temperatures=[0, 0.2, 0, 0.3])
        assert_as_reference(answers, reference)
        for sampled in answers[1::2]:
            assert sampled.tokens != reference.greedy(sampled.prompt, sampled.tokens)
            assert max(sampled.passes) > 1

    def test_a_cached_prefix(self, llm, ernie):
        shared, *endings = prompts(130, 6, 11, seed=30)
        first, second = (answer(llm, [shared + ending])[0] for ending in endings)
        assert first.cached == 0
        assert second.cached >= 96
        assert_as_reference([first, second], Reference(ernie))

    def test_the_two_large_layers_are_the_targets(self, llm):
        def shares(worker):
            target, head = worker.get_model(), worker.get_draft_model()
            embeddings = head.model.embed_tokens is target.model.embed_tokens
            return embeddings and head.lm_head is target.lm_head

        assert llm.collective_rpc(shares) == [True]


def test_prompts_in_chunks_while_others_decode(ernie):
    with engine(ernie.base, speculation(ernie.head), max_num_batched_tokens=64) as llm:
        answers = answer(llm, prompts(5, 150, 70, seed=20))
    reference = Reference(ernie)
    if not IS_CPU_BUILD:
        assert_as_reference(answers, reference)
        return
    # Its older model runner gives any drafter one wrong token at the end of each chunk.
    assert_as_reference(answers[:1], reference)
    for chunked in answers[1:]:
        assert chunked.tokens == reference.greedy(chunked.prompt, chunked.tokens)
        assert tokens_per_pass([chunked]) > 1.5


def test_the_text_is_the_plain_engines_and_the_built_in_head_is_left_alone(ernie, log):
    requests = prompts(9, 20, 33, 14)
    with engine(ernie.base) as llm:
        plain = answer(llm, requests)
    with engine(ernie.base, {"method": "ernie_mtp", "num_speculative_tokens": 3}) as llm:
        built_in = answer(llm, requests)
    assert log == []
    with engine(ernie.base, speculation(ernie.head)) as llm:
        ours = answer(llm, requests)
    assert log == [
        f"fused-mtp head is active: {ernie.head}, drafting from 260 of 260 tokens, "
        "cpu backend, the head alone (fused_mtp_lookup is false)"
    ]
    assert [a.tokens for a in ours] == [a.tokens for a in built_in] == [a.tokens for a in plain]
    # The built-in head lacks the final norm.
    assert tokens_per_pass(ours) > tokens_per_pass(built_in) > tokens_per_pass(plain) == 1


def test_checkpoints_with_stray_tensors_and_without_the_model_prefix(ernie, tmp_path):
    stray = {"lm_head.weight": ernie.tensors["model.embed_tokens.weight"].clone()}
    for block in ("layers.0", "mtp_block.0"):
        stray[f"model.{block}.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    base = shutil.copytree(ernie.base, tmp_path / "base")
    write_tensors(base, ernie.tensors | stray)

    def unprefix(folder):
        tensors = load_file(folder / "model.safetensors") | stray
        write_tensors(folder, {k.removeprefix("model."): v.clone() for k, v in tensors.items()})

    # vLLM reads the base, `mtp extract` the checkpoint, and the plugin the head folder.
    checkpoint, head = shutil.copytree(base, tmp_path / "checkpoint"), tmp_path / "head"
    unprefix(checkpoint)
    assert main(["extract", str(checkpoint), "--out", str(head)]) == 0
    del stray["model.layers.0.self_attn.rotary_emb.inv_freq"]
    unprefix(head)
    with engine(base, speculation(head, num_speculative_tokens=1)) as llm:
        answers = answer(llm, prompts(9, 20, 33))
    assert_as_reference(answers, Reference(ernie), drafts=1, at_least=1.3)


def test_the_legacy_convention_with_five_drafts_and_a_local_argmax(llama, tmp_path):
    base = load_base(llama.base)
    mtp.load_head(base, llama.head, convention="vllm-legacy").save_pretrained(tmp_path)
    settings = speculation(tmp_path, num_speculative_tokens=5, use_local_argmax_reduction=True)
    with engine(llama.base, settings) as llm:
        answers = answer(llm, prompts(2, 3, 4, 20))
    assert_as_reference(answers, Reference(llama, legacy=True), drafts=5, at_least=1.2)


@cpu_build_only
def test_engines_start_in_a_process_that_has_run_the_cpu_kernels(llama, log):
    assert current_platform.is_cpu()  # That has vLLM choose its platform.
    assert resolve_backend("auto", torch.ones(1)) == "cpu"
    modules = set(sys.modules)
    for _ in range(2):
        with engine(llama.base, speculation(llama.head)) as llm:
            assert_as_reference(answer(llm, prompts(9)), Reference(llama))
    assert ["cpu backend" in line for line in log] == [True, True]
    assert modules <= sys.modules.keys()


def test_a_draft_vocabulary_and_int8(ernie, tmp_path, log):
    states = torch.randn(5, HIDDEN, generator=torch.Generator().manual_seed(0))
    with engine(ernie.base, speculation(with_draft_vocab(ernie, tmp_path, int8=True))) as llm:
        answers = answer(llm, prompts(9, 20, 33))
        [logits] = llm.collective_rpc(lambda w: w.get_draft_model().compute_logits(states))
    reference = Reference(ernie, draft_vocab=DRAFT_VOCAB, int8=True)
    # Sampled drafts are verified against these logits, so the other tokens must have no mass.
    torch.testing.assert_close(logits, reference.logits(states), atol=1e-4, rtol=0)
    assert f"from {len(DRAFT_VOCAB)} of {VOCAB} tokens in int8, " in log[-1]
    assert_as_reference(answers, reference)
    assert any(a.passes != Reference(ernie).passes(a.prompt, a.tokens, 3) for a in answers)


def test_a_base_extended_with_yarn_is_drafted_for_beyond_its_native_length(llama, log):
    yarn = {"rope_type": "yarn", "rope_theta": THETA, "factor": 4.0}
    overrides = {
        "rope_parameters": yarn | {"original_max_position_embeddings": LENGTH},
        "max_position_embeddings": 4 * LENGTH,
    }
    options = {"hf_overrides": overrides, "max_num_batched_tokens": 1024}
    with engine(llama.base, speculation(llama.head), **options) as llm:
        answers = answer(llm, prompts(LENGTH + 40), max_tokens=48)
    assert_as_reference(answers, Reference(llama, **overrides))
    assert len(log) == 1


def test_a_fine_tune_and_settings_that_cost_drafts_are_warned_of(llama, tmp_path, log):
    head = shutil.copytree(llama.head, tmp_path / "head")
    tensors = load_file(head / "model.safetensors")
    second = {k.replace(".0.", ".1."): v.clone() for k, v in tensors.items()}
    write_tensors(head, second | tensors)
    rope = {"rope_type": "default", "rope_theta": 1e4}
    changes = {"rope_parameters": rope, "max_position_embeddings": 256, "draft_int8": True}
    edit_json(head / "config.json", num_nextn_predict_layers=2, **changes)
    base = shutil.copytree(llama.base, tmp_path / "base")
    tuned = load_file(base / "model.safetensors")
    write_tensors(base, {name: 1.05 * tensor for name, tensor in tuned.items()})
    options = {"additional_config": {"fused_mtp_backend": "torch", "fused_mtp_lokup": False}}
    with engine(base, speculation(head, max_model_len=128), **options):
        pass
    expected = (
        "fused_mtp_lokup is ignored",
        "made for 256 positions",
        "sets max_model_len to 128",
        f"was made for tiny-llama, and {base} has other weights",
        "has 2 layers",
        "without the head's int8",
    )
    for words, line in zip(expected, log, strict=True):
        assert words in line


@pytest.mark.usefixtures("without_amx")
def test_an_int8_base_whose_ignore_list_leaves_out_the_head(llama, tmp_path, log):
    base = shutil.copytree(llama.base, tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scale = tensors[name].abs().amax(1, keepdim=True) / 127
        tensors |= {name: (tensors[name] / scale).round().to(torch.int8), f"{name}_scale": scale}
    write_tensors(base, tensors)
    int8 = {"num_bits": 8, "type": "int", "symmetric": True}
    scheme = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": "channel", "dynamic": False},
        "input_activations": int8 | {"strategy": "token", "dynamic": True},
    }
    quantization = {"quant_method": "compressed-tensors", "format": "int-quantized"}
    quantization |= {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}
    edit_json(base / "config.json", quantization_config=quantization)

    def methods(worker):
        theirs = worker.get_model().model.layers[0].mlp.down_proj.quant_method
        ours = worker.get_draft_model().model.block.weights.mlp.down
        return [type(theirs).__name__, ours.format]

    with engine(base, speculation(llama.head)) as llm:
        answers = answer(llm, prompts(9, 20, 33))
        [used] = llm.collective_rpc(methods)
    assert used == ["CompressedTensorsLinearMethod", torch.float32]
    assert tokens_per_pass(answers) > 1.5
    assert "is quantised (compressed-tensors)" in log[0]


@cpu_build_only
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_compiled_into_one_graph_at_several_batch_sizes(llama, tmp_path, log, monkeypatch, backend):
    # Dynamo traces once, without guards, as on a GPU. This leaves out minutes of C++ compilation.
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")
    # Triton's interpreter takes seconds for each of the head's steps.
    int8, drafts, length = (True, 1, 4) if backend == "triton" else (False, 3, 16)
    head = with_draft_vocab(llama, tmp_path, int8)
    settings = speculation(head, use_local_argmax_reduction=True, num_speculative_tokens=drafts)
    options = {"enforce_eager": False, "additional_config": {"fused_mtp_backend": backend}}
    with engine(llama.base, settings, **options) as llm:
        answers = answer(llm, prompts(9), max_tokens=length)
        answers += answer(llm, prompts(5, 3, 6, seed=1), max_tokens=length)
        assert llm.collective_rpc(lambda worker: worker.get_draft_model().model.compiled) == [True]
    reference = Reference(llama, draft_vocab=DRAFT_VOCAB, int8=int8)
    assert_as_reference(answers, reference, drafts, at_least=1.2)
    assert f"{backend} backend" in log[-1]
