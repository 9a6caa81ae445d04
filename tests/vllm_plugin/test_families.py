import shutil

import pytest

import mtp
from mtp.vllm_plugin import speculative_config
from tests.tiny import edit_json, write_tensors
from tests.vllm_plugin.engine import (
    answer,
    assert_as_reference,
    cpu_build_only,
    engine,
    prompts,
    speculation,
    tokens_per_pass,
)
from tests.vllm_plugin.planted import DRAFT_VOCAB, Reference, plant, with_draft_vocab

FAMILIES = ["qwen3.5", "qwen3.5-moe", "qwen3-next", "glm-4.5", "glm-4.7-flash", "deepseek-v3"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.usefixtures("without_amx")
def test_a_native_checkpoint_serves_without_extracting(family, tmp_path, log):
    planted = plant(tmp_path, family)
    config = speculative_config(str(planted.base), num_draft_tokens=3)
    # With latent attention, vLLM's CPU kernel for RoPE spoils even a plain engine's text.
    options = {"compilation_config": {"custom_ops": ["all", "-rotary_embedding"]}}
    with engine(planted.base, config, **options) as llm:
        answers = answer(llm, prompts(9, 20), max_tokens=16)
    assert_as_reference(answers, Reference(planted), at_least=1.3)
    assert len(log) == 1


@cpu_build_only
def test_a_qwen_base_with_a_recurrent_layer_and_a_draft_vocabulary(tmp_path, log):
    sizes = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    qwen = plant(tmp_path, "qwen3.5", layer_types=["full_attention", "linear_attention"], **sizes)
    # Such a layer takes only bf16 on a CPU, and no prefix caching without Triton.
    options = {"dtype": "bfloat16", "enable_prefix_caching": False, "block_size": None}
    options["kv_cache_memory_bytes"] = 256 << 20
    config = speculation(with_draft_vocab(qwen, tmp_path / "small"))
    with engine(qwen.base, config, **options) as llm:
        answers = answer(llm, prompts(9, 20, 33, 14))
    reference = Reference(qwen, draft_vocab=DRAFT_VOCAB)
    expected = sum(len(reference.passes(a.prompt, a.tokens, 3)) for a in answers)
    assert sum(len(a.passes) for a in answers) == pytest.approx(expected, rel=0.15)
    assert tokens_per_pass(answers) > 1.5
    assert f"{len(DRAFT_VOCAB)} of 260 tokens" in log[-1]


def test_a_block_with_experts_is_refused_on_another_family(llama, tmp_path):
    started = engine(llama.base, speculation(plant(tmp_path, "glm-4.5").head))
    with (
        pytest.raises(mtp.CheckpointError, match=r"model_type 'glm4_moe', and .* 'llama'"),
        started,
    ):
        pass


@pytest.fixture(scope="module")
def mimo(tmp_path_factory):
    return plant(tmp_path_factory.mktemp("mimo"), "mimo", noise=0.002)


@pytest.mark.parametrize(
    ("architecture", "before_norm"),
    [("MiMoForCausalLM", True), ("MiMoForCausalLM", False), ("Qwen2ForCausalLM", True)],
)
def test_a_head_gets_the_states_that_it_knows(mimo, tmp_path, architecture, before_norm):
    base, head = (shutil.copytree(path, tmp_path / path.name) for path in (mimo.base, mimo.head))
    edit_json(base / "config.json", architectures=[architecture])
    if architecture != "MiMoForCausalLM":
        write_tensors(base, {k: v for k, v in mimo.tensors.items() if "mtp" not in k})
    if not before_norm:
        edit_json(head / "config.json", hidden_before_norm=False, format_version=1)
    with engine(base, speculation(head)) as llm:
        answers = answer(llm, prompts(9, 20), max_tokens=24)
    assert_as_reference(answers, Reference(mimo, before_norm=before_norm), at_least=1.2)
    other = Reference(mimo, before_norm=not before_norm)
    assert any(a.passes != other.passes(a.prompt, a.tokens, 3) for a in answers)
