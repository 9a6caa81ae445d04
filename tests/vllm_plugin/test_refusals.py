import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

import mtp
from tests.tiny import edit_json, ernie_with_head, write_tensors
from tests.vllm_plugin.engine import (
    SMALL,
    cpu_build_only,
    engine,
    process_group,
    speculation,
    survivors,
)

DOWN = "model.mtp_block.0.mlp.down_proj.weight"


@pytest.fixture
def head(llama, tmp_path):
    return shutil.copytree(llama.head, tmp_path / "head")


@pytest.fixture
def narrow_head(tmp_path):
    ernie_with_head(tmp_path / "other")[1].save_pretrained(tmp_path / "narrow")
    return tmp_path / "narrow"


def test_a_missing_tensor(llama, head):
    tensors = load_file(head / "model.safetensors")
    del tensors[DOWN]
    write_tensors(head, tensors)
    with (
        pytest.raises(ValueError, match=f"{DOWN}.* missing"),
        engine(llama.base, speculation(head)),
    ):
        pass


def test_a_tensor_that_is_not_finite(llama, head):
    tensors = load_file(head / "model.safetensors")
    write_tensors(head, tensors | {DOWN: tensors[DOWN] * torch.inf})
    with pytest.raises(mtp.CheckpointError, match=DOWN), engine(llama.base, speculation(head)):
        pass


def test_a_newer_format(llama, head):
    edit_json(head / "config.json", format_version=99)
    with (
        pytest.raises(ValueError, match="upgrade fused-mtp"),
        engine(llama.base, speculation(head)),
    ):
        pass


def test_a_head_for_another_shape(llama, narrow_head):
    expected = pytest.raises(mtp.CheckpointError, match=r"hidden size 64, but .* 260 and 128")
    with expected, engine(llama.base, speculation(narrow_head)):
        pass


def test_a_load_format_that_skips_the_heads_weights(llama):
    started = engine(llama.base, speculation(llama.head), load_format="dummy")
    with pytest.raises(ValueError, match="draft_load_config"), started:
        pass
    remedied = speculation(llama.head, draft_load_config={"load_format": "auto"})
    with engine(llama.base, remedied, load_format="dummy"):
        pass


def test_a_head_served_as_a_model(llama):
    started = engine(llama.head, skip_tokenizer_init=True)
    with pytest.raises(ValueError, match="only drafts for another model"), started:
        pass


@cpu_build_only
def test_a_refusal_at_tensor_parallel_2_ends_every_process(llama, narrow_head, tmp_path):
    options = SMALL | {"model": str(llama.base), "tensor_parallel_size": 2}
    options["speculative_config"] = speculation(narrow_head)
    code = "import json, sys, vllm; vllm.LLM(**json.loads(sys.argv[1]))"
    output = tmp_path / "output"
    with process_group([sys.executable, "-c", code, json.dumps(options)], output) as process:
        assert process.wait(300) != 0
        assert survivors(process) == []
    assert "hidden size 64, but" in output.read_text()
