from types import SimpleNamespace

import pytest
from vllm import EngineArgs, LLMEngine

from tests.vllm_plugin.engine import (
    IS_CPU_BUILD,
    SMALL,
    answer,
    assert_as_reference,
    cpu_build_only,
    engine,
    prompts,
    speculation,
)
from tests.vllm_plugin.planted import DRAFT_VOCAB, Reference, with_draft_vocab


@cpu_build_only
def test_tensor_parallel_2_with_a_draft_vocabulary_in_int8(ernie, tmp_path, capfd):
    assert len(DRAFT_VOCAB) % 2, "the ranks must get unequal numbers of rows"
    settings = speculation(with_draft_vocab(ernie, tmp_path, int8=True))
    with engine(ernie.base, settings, tensor_parallel_size=2) as llm:
        answers = answer(llm, prompts(9, 20, 33))
    assert_as_reference(answers, Reference(ernie, draft_vocab=DRAFT_VOCAB, int8=True))
    output = "".join(capfd.readouterr())
    assert output.count("fused-mtp head is active") == 1
    assert "in int8, cpu backend" in output
    assert output.count("fused-mtp:") == output.count("wrong temperatures") == 1


@cpu_build_only
def test_pipeline_parallel_is_refused_without_async_scheduling(llama, capfd):
    started = engine(llama.base, speculation(llama.head), pipeline_parallel_size=2)
    with pytest.raises(Exception, match="initialization failed"), started:
        pass
    assert "only with async scheduling" in "".join(capfd.readouterr())


@pytest.mark.skipif(IS_CPU_BUILD, reason="needs the model runner that GPUs use")
def test_pipeline_parallel_2_with_async_scheduling(llama):
    options = SMALL | {"speculative_config": speculation(llama.head), "pipeline_parallel_size": 2}
    config = EngineArgs(str(llama.base), **options).create_engine_config()
    config.scheduler_config.async_scheduling = True  # The default on a GPU; a CPU turns it off.
    llm = SimpleNamespace(llm_engine=LLMEngine.from_vllm_config(config))
    try:
        answers = answer(llm, prompts(9, 20), max_tokens=24)
    finally:
        llm.llm_engine.engine_core.shutdown()
    assert_as_reference(answers, Reference(llama, lookup=True))
