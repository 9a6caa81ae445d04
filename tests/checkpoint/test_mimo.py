import pytest
from safetensors.torch import load_file
from torch.testing import assert_close

import mtp
from mtp.cli.main import main
from tests import tiny
from tests.checkpoint import mimo, variants
from tests.checkpoint.variants import STATES, TOKENS, assert_same_logits


def test_matches_the_reference_loaded_and_extracted(tmp_path, capsys):
    base, reference, _ = mimo.save(tmp_path / "mimo")
    expected = reference.logits(base, TOKENS, STATES)
    assert_same_logits(mtp.load_head(base, tmp_path / "mimo"), expected)
    assert main(["extract", str(tmp_path / "mimo"), "--out", str(tmp_path / "head")]) == 0
    assert "--trust-remote-code" in capsys.readouterr().out
    head = mtp.load_head(base, tmp_path / "head")
    assert_same_logits(head, expected)
    draft = mtp.Drafter(head).propose(TOKENS, STATES, 1)
    assert draft.tokens.item() == expected[-1].argmax()
    assert draft.confidence.item() == pytest.approx(float(expected[-1].softmax(-1).max()), abs=1e-5)


@pytest.mark.parametrize("name", ["final_layernorm.weight", "self_attn.k_proj.bias"])
def test_needs_its_own_norm_and_biases(tmp_path, name):
    base, _, tensors = mimo.save(tmp_path)
    del tensors[mimo.PREFIX + name]
    tiny.write_tensors(tmp_path, tensors)
    with pytest.raises(mtp.CheckpointError, match=f"{name}' is missing from the MiMo head"):
        mtp.load_head(base, tmp_path)


def test_grafting_restores_its_own_names_and_order(tmp_path):
    base, _, tensors = mimo.save(tmp_path / "mimo")
    base.save_pretrained(tmp_path / "tuned")
    mtp.load_head(base, tmp_path / "mimo").save_pretrained(tmp_path / "head")
    paths = [str(tmp_path / name) for name in ("head", "tuned", "whole")]
    assert main(["graft", *paths[:2], "--out", paths[2]]) == 0
    grafted = load_file(tmp_path / "whole/model-00002-of-00002.safetensors")
    assert_close(grafted, {n: t for n, t in tensors.items() if variants.is_head(n)}, atol=0, rtol=0)


def test_its_code_runs_only_when_trusted(tmp_path, capsys, monkeypatch):
    mimo.save(tmp_path / "mimo")
    ran = tmp_path / "ran"
    (tmp_path / "mimo/mimo.py").write_text(mimo.REMOTE_CODE + f"open({str(ran)!r}, 'w').close()\n")
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.syspath_prepend(tmp_path / "code")
    command = ["generate", str(tmp_path / "mimo"), "Hi", "--max-new-tokens", "6", "--compare"]
    assert main(command) == 1
    assert "--trust-remote-code" in capsys.readouterr().err
    (tmp_path / "data.txt").write_text("Some text.")
    vocab = ["--draft-vocab", "9", "--data", str(tmp_path / "data.txt")]
    assert main(["extract", command[1], "--out", str(tmp_path / "head"), *vocab]) == 0
    assert not ran.exists()
    assert main([*command, "--trust-remote-code"]) == 0
    assert "The texts are equal" in capsys.readouterr().err
    assert ran.exists()
