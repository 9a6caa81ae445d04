"""Each of the newer families against a reference made of transformers' layers."""

import json
import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

import mtp
from mtp.checkpoint.extracting import extract_head
from mtp.cli.main import main
from mtp.draft.step import DraftSampling, Entries, FusedStep, Levels, backend_of
from mtp.train.objective.unroll import Chains
from tests import families, tiny
from tests.bases import needs_recurrent_history
from tests.checkpoint import variants

IDS, HIDDEN = tiny.random_ids(2, 9), 2 * tiny.random_hidden(2, 9)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {name: families.save(tmp_path_factory.mktemp("f"), name) for name in families.FAMILIES}


@pytest.fixture(params=families.FAMILIES)
def saved(request, checkpoints):
    return checkpoints[request.param]


def decoded(names):
    return [pytest.param(n, marks=[needs_recurrent_history] * ("Qwen" in n)) for n in names]


def assert_logits_match(head, saved):
    expected = torch.stack([saved.logits(*text) for text in zip(IDS, HIDDEN, strict=True)])
    assert_close(head.logits(head(IDS, HIDDEN))[:, -1], expected, atol=2e-5, rtol=0)


def assert_tree_matches(head, saved):
    """Compare all logits at a root and two levels of branches. The first row is padded."""
    device, texts = head.output.device, [(IDS[0, 4:], HIDDEN[0, 4:]), (IDS[1], HIDDEN[1])]
    step = FusedStep(head.draft_weights(), backend_of(head), 2)
    step.reserve(16)
    positions = (torch.arange(9) - torch.tensor([[4], [0]])).clamp(min=-1)
    levels = Levels(
        step, Entries(*(t.to(device) for t in (IDS, HIDDEN, positions))), DraftSampling(1)
    )
    for branches, parents in [([()], None), ([(5,), (6,)], [0, 0]), ([(6, 7), (5, 8)], [1, 0])]:
        if parents:
            level = [[branch[-1] for branch in branches]] * 2, [parents] * 2
            levels.descend(*torch.tensor(level, device=device))
        expected = torch.stack(
            [torch.stack([saved.logits(*t, b) for b in branches]) for t in texts]
        )
        outputs, tokens, probabilities = (t.cpu() for t in levels.picks)
        assert_close(saved.base.lm_head(outputs), expected, atol=5e-5, rtol=0)
        assert_close((probabilities, tokens), tuple(expected.softmax(-1).topk(1)))


@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_three_steps_match_the_reference(saved, backend):
    head = mtp.load_head(saved.base, backend=backend)
    with torch.no_grad():
        assert_logits_match(head, saved)
        assert_tree_matches(head, saved)


@pytest.mark.parametrize("family", ["Qwen3.5", "Qwen3.5-MoE", "DeepSeek-V3"])
@torch.no_grad()
def test_three_steps_on_triton(checkpoints, family, triton_device):
    base = tiny.load_base(checkpoints[family].folder).to(triton_device)
    assert_tree_matches(mtp.load_head(base, backend="triton"), checkpoints[family])


@pytest.mark.parametrize("family", decoded(families.FAMILIES))
def test_accepted_lengths_are_the_references(checkpoints, family):
    saved = checkpoints[family]
    prompt, base = tiny.random_ids(1, 9), saved.base
    out = mtp.generate(base, mtp.load_head(base), prompt, 3, lookup=False, max_new_tokens=28)
    assert torch.equal(out.sequences, base.generate(prompt, max_new_tokens=28))
    text, hidden = out.sequences[0], base.model(out.sequences).last_hidden_state[0].detach()
    known, passes, accepted = 10, 1, [0, 0, 0]
    while known < len(text):
        for depth, draft in enumerate(saved.drafts(text[1:known], hidden[: known - 1], 3)[0]):
            if known + 1 == len(text) or draft != text[known]:
                break
            accepted[depth] += 1
            known += 1
        known, passes = known + 1, passes + 1
    assert 0 < accepted[1] < passes - 1
    assert (out.stats.passes, out.stats.accepted) == (passes, accepted)


@pytest.mark.parametrize("family", decoded(["Qwen3.5", "GLM-4.5", "DeepSeek-V3"]))
def test_a_padded_batch_with_trees_and_lookup(checkpoints, family):
    base, mask = checkpoints[family].base, (torch.arange(9) >= torch.tensor([[5], [0]])).long()
    options = {"attention_mask": mask, "max_new_tokens": 14, "pad_token_id": 0}
    out = mtp.generate(base, mtp.load_head(base), IDS, tree_size=5, **options)
    assert torch.equal(out.sequences, base.generate(IDS, **options))
    assert out.stats.accepted_by_source["head"] > 0


def test_training_unrolls_the_same_steps(saved):
    head, tokens = mtp.load_head(saved.base).requires_grad_(), IDS[:1]
    chains = Chains(head, tokens, HIDDEN[:1], torch.arange(9)[None])
    for step, keep in enumerate([4, 0, 0]):
        logits = head.logits(chains.step(torch.tensor([[keep]])))[0, 0]
        expected = saved.logits(tokens[0, 1:6], HIDDEN[0, :5], tokens[0, 6 : 6 + step].tolist())
        assert_close(logits, expected, atol=5e-5, rtol=0)
    logits.square().sum().backward()
    assert all(parameter.grad.any() for parameter in head.parameters())


def test_inspect_extract_and_graft(saved, tmp_path, capsys, request):
    assert main(["inspect", str(saved.folder), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["family"] == request.node.callspec.params["saved"].removesuffix(", dense")
    assert {t["name"] for t in report["tensors"]} | set(report["ignored"]) == set(
        saved.head_tensors
    )

    head, tuned, whole = (str(tmp_path / name) for name in ("head", "tuned", "whole"))
    assert main(["extract", str(saved.folder), "--out", head]) == 0
    assert json.loads((tmp_path / "head/config.json").read_text())["format_version"] == 2
    assert_logits_match(pickle.loads(pickle.dumps(mtp.load_head(saved.base, head))), saved)

    saved.base.save_pretrained(tuned)
    assert main(["graft", head, tuned, "--out", whole]) == 0
    assert "warning" not in capsys.readouterr().err
    grafted = load_file(tmp_path / "whole/model-00002-of-00002.safetensors")
    assert_close(grafted, saved.head_tensors, atol=0, rtol=0)
    assert_logits_match(mtp.load_head(saved.base, whole), saved)


@pytest.mark.parametrize("family", ["Qwen3.5", "Qwen3.5-MoE"])
def test_the_head_of_an_image_text_model(checkpoints, family, tmp_path):
    saved = checkpoints[family]
    base = families.with_vision(saved, tmp_path / "published")
    assert_logits_match(mtp.load_head(base), saved)
    assert_logits_match(mtp.load_head(tiny.load_base(tmp_path / "published")), saved)

    base.save_pretrained(tmp_path / "tuned")
    with pytest.raises(mtp.CheckpointError, match="mtp graft"):
        mtp.load_head(base, tmp_path / "tuned")
    config = json.loads((tmp_path / "tuned/config.json").read_text())
    del config["text_config"]["mtp_num_hidden_layers"]
    (tmp_path / "tuned/config.json").write_text(json.dumps(config))
    paths = [str(tmp_path / name) for name in ("published", "tuned", "whole")]
    assert main(["graft", *paths[:2], "--out", paths[2]]) == 0
    config = json.loads((tmp_path / "whole/config.json").read_text())
    assert config["text_config"]["mtp_num_hidden_layers"] == 1


@pytest.mark.parametrize("family", ["Qwen3-Next", "GLM-4.5", "DeepSeek-V3"])
def test_a_config_as_older_releases_spell_it(checkpoints, family, tmp_path):
    saved = checkpoints[family]
    config = json.loads((saved.folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.pop("rope_type")
    config["rope_scaling"] = {"type": kind, **rope, "factor": 4} if kind == "yarn" else None
    for derived in ("layer_types", "qk_head_dim", "head_dim" * (family == "DeepSeek-V3")):
        config.pop(derived, None)
    variants.write(tmp_path / "old", config, saved.head_tensors, "sharded")
    extract_head(tmp_path / "old", tmp_path / "head")
    assert_logits_match(mtp.load_head(saved.base, tmp_path / "head"), saved)


def test_experts_stored_as_one_stack(checkpoints, tmp_path):
    saved = checkpoints["Qwen3.5-MoE"]
    tensors = {n: t for n, t in saved.head_tensors.items() if ".experts." not in n}
    for name, stack in saved.reference.block.mlp.experts.state_dict().items():
        tensors[f"mtp.layers.0.mlp.experts.{name}"] = stack
    tiny.write_tensors(tmp_path, tensors)
    assert_logits_match(mtp.load_head(saved.base, tmp_path / "model.safetensors"), saved)


@pytest.mark.parametrize("family", ["Qwen3.5", "Qwen3.5-MoE", "DeepSeek-V3"])
@pytest.mark.parametrize("backend", ["torch", "cpu"])
def test_sixteen_bits_int8_and_a_draft_vocabulary(checkpoints, family, backend):
    saved = checkpoints[family]
    head = mtp.load_head(tiny.load_base(saved.folder, dtype=torch.bfloat16), backend=backend)
    head.set_draft_int8(True)
    head.set_draft_vocab(range(0, tiny.VOCAB, 2))
    draft = mtp.Drafter(head).propose(IDS, HIDDEN.bfloat16(), 1)
    for row, text in enumerate(zip(IDS, HIDDEN, strict=True)):
        expected = saved.logits(*text)[::2].softmax(-1)
        assert expected[draft.tokens[row, 0] // 2] > 0.95 * expected.max()
        assert float(draft.confidence[row]) == pytest.approx(float(expected.max()), rel=0.05)


def test_small_gains_and_a_routers_bias_keep_their_bits(checkpoints):
    def in_bfloat16(family):
        return mtp.load_head(tiny.load_base(checkpoints[family].folder, dtype=torch.bfloat16))

    stored = checkpoints["Qwen3.5"].head_tensors["mtp.norm.weight"].bfloat16()
    assert torch.equal(in_bfloat16("Qwen3.5").draft_weights().final_gain, 1 + stored.float())
    bias = in_bfloat16("GLM-4.5").layers[0].block.mlp.gate.e_score_correction_bias
    assert torch.equal(
        bias, checkpoints["GLM-4.5"].reference.block.mlp.gate.e_score_correction_bias
    )


def test_only_a_block_that_never_waits_for_the_device_is_captured(checkpoints, monkeypatch):
    captured = []

    def capture(function, device):
        captured.append(function)
        return tiny.replaying_capture(function, device)

    monkeypatch.setattr("mtp.draft.head.capture_for", lambda _: capture)
    cases = ("GLM-4.5", "torch", 0), ("DeepSeek-V3", "cpu", 0), ("Qwen3.5", "torch", 1)
    for family, backend, graphs in (*cases, ("GLM-4.5", "cpu", 2)):
        saved = checkpoints[family]
        draft = mtp.Drafter(mtp.load_head(saved.base, backend=backend)).propose(IDS, HIDDEN, 3)
        assert draft.tokens[0].tolist() == saved.drafts(IDS[0], HIDDEN[0], 3)[0]
        assert len(captured) == graphs
