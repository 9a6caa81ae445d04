import json

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import mtp
from mtp.cli.main import main
from tests import tiny
from tests.checkpoint import mimo, variants
from tests.checkpoint.variants import STATES, TOKENS, assert_same_logits


@torch.no_grad()
def test_it_gets_the_states_from_before_the_final_norm(tmp_path, capsys):
    base, reference, _ = mimo.save(tmp_path / "mimo")
    before, after = 3 * STATES, base.model.norm(3 * STATES)
    expected = reference.logits(base, TOKENS, before)
    assert main(["extract", str(tmp_path / "mimo"), "--out", str(tmp_path / "head")]) == 0
    assert "--trust-remote-code" in capsys.readouterr().out
    assert json.loads((tmp_path / "head/config.json").read_text())["format_version"] == 2
    for source in ("mimo", "head"):
        head = mtp.load_head(base, tmp_path / source)
        assert_close(head.logits(head(TOKENS, after))[0].double(), expected, atol=2e-5, rtol=0)

    # A later draft takes the head's own output as it is.
    draft, tokens = mtp.Drafter(head).propose(TOKENS, after, 3), TOKENS
    for step in range(3):
        state = reference.states(base, tokens, before)[:, -1:]
        best = base.lm_head(state).softmax(-1).max(-1)
        assert_close((draft.confidence[:, step, None], draft.tokens[:, step, None]), tuple(best))
        tokens, before = torch.cat([tokens, best.indices], 1), torch.cat([before, state], 1)


def test_a_folder_of_version_1_takes_the_states_as_they_are(tmp_path, capsys):
    base, reference, _ = mimo.save(tmp_path / "mimo")
    mtp.load_head(base, tmp_path / "mimo").save_pretrained(tmp_path / "head")
    tiny.edit_json(tmp_path / "head/config.json", format_version=1)
    head = mtp.load_head(base, tmp_path / "head")
    assert_same_logits(head, reference.logits(base, TOKENS, STATES))
    base.save_pretrained(tmp_path / "tuned")
    paths = [str(tmp_path / name) for name in ("head", "tuned", "whole")]
    assert main(["graft", *paths[:2], "--out", paths[2]]) == 0
    assert "hidden_before_norm True" in capsys.readouterr().err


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
