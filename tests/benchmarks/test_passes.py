import pytest
import torch

from bench import passes
from tests import tiny


def saved(folder, model_type):
    tiny.guessable_model(model_type)[0].to(torch.bfloat16).save_pretrained(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    return [str(folder), "--device", "cpu", "--context", "8", "--repeats", "1"]


def test_the_checkpoints_own_dtype_is_timed_and_checked(tmp_path, capsys):
    passes.main([*saved(tmp_path, "llama"), "--check", "--sample", "2", "--max-new-tokens", "8"])
    printed = capsys.readouterr().out
    names = [passes.IN_PLACE, passes.FLAT, passes.PROMPT, passes.PLAIN]
    assert all(f"| {n} |" in printed for n in (*names, *map(passes.fused_name, passes.WIDTHS)))
    assert "of bfloat16 weights" in printed
    assert "2 of 2 texts equal" in printed


def test_a_base_without_a_fused_target_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="the fused target doesn't apply"):
        passes.main(saved(tmp_path, "gpt2"))
