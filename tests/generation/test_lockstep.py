"""Rows of a batch must each gain what they would alone, which equal text can't show."""

import pytest
import torch

import mtp
from mtp.draft.tree import TreeBuilder
from mtp.engine.runtime import Runtime
from mtp.target.runner import BaseRunner
from tests import bases, reference, tiny
from tests.generation.test_against_plain import Meddler, padded

LENGTHS = [5, 40, 9, 3]
INPUTS = padded(LENGTHS)


@pytest.mark.parametrize("runtime", [Runtime, bases.graphed_runtime], ids=["eager", "graphs"])
def test_rows_accept_what_they_would_alone(tmp_path, runtime):
    base, head, _ = tiny.ernie_with_head(tmp_path)
    head.set_draft_vocab(range(3, 6))
    options = {"max_new_tokens": 20, "suppress_tokens": [0, 1, 2, *range(6, tiny.VOCAB)]}
    options |= {"size": 3, "branches": False, "lookup": False}
    together = bases.generate(runtime(), base, head, **INPUTS, **options).stats
    alone = [
        bases.generate(runtime(), base, head, ids[None, -length:], **options).stats
        for ids, length in zip(INPUTS["input_ids"], LENGTHS, strict=True)
    ]
    assert len({stats.passes for stats in alone}) > 1
    assert together.passes == sum(stats.passes for stats in alone)
    assert sum(together.accepted) == sum(sum(stats.accepted) for stats in alone)
    assert together.new_tokens == 80


def test_the_head_drafts_from_the_true_text_after_wrong_forecasts(tmp_path, monkeypatch):
    base, head, tensors = tiny.ernie_with_head(tmp_path)
    allowed, checked = torch.arange(3, 6), []
    head.set_draft_vocab(allowed)

    def checked_build(builder, depths, build=TreeBuilder.build):
        trees = build(builder, depths)
        for row, tree in trees.items():
            if len(tree) == 4:
                text = torch.tensor(builder._rows[row].tokens)
                hidden = base.model(text[None, :-1]).last_hidden_state[0]
                drafts, _ = reference.drafts(tensors, text[1:], hidden, 3, allowed=allowed)
                checked.append(list(tree[-1].branch) == drafts)
        return trees

    monkeypatch.setattr(TreeBuilder, "build", checked_build)
    options = {"max_new_tokens": 20, "suppress_tokens": [0, 1, 2, *range(6, tiny.VOCAB)]}
    options |= {"num_draft_tokens": 3, "lookup": False, "logits_processor": [Meddler()]}
    torch.manual_seed(0)
    stats = mtp.generate(base, head, **INPUTS, **options).stats
    assert stats.new_tokens < stats.passes + sum(stats.accepted)  # Some rows went back.
    assert checked == [True] * len(checked) != []


@pytest.mark.parametrize(
    "options",
    [{"repetition_penalty": 1.2}, {"do_sample": True, "temperature": 0.3, "top_p": 0.9}],
    ids=["penalty", "sampling"],
)
def test_no_row_goes_back_under_stock_processors(options):
    torch.manual_seed(0)
    stats = mtp.generate(
        *tiny.guessable_model(), **INPUTS, num_draft_tokens=3, max_new_tokens=30, **options
    ).stats
    assert stats.new_tokens == stats.passes + sum(stats.accepted)
    assert stats.tokens_per_pass > 1.3


def test_padding_copies_and_ended_rows_are_not_computed(monkeypatch):
    base, head = tiny.guessable_model("olmo")
    options = {"do_sample": True, "top_k": 1, "num_return_sequences": 2, "max_new_tokens": 20}
    end = int(base.generate(**INPUTS, max_new_tokens=3)[1, -1])
    options |= {"eos_token_id": end, "pad_token_id": 0}
    mtp.generate(base, head, **INPUTS, max_new_tokens=1)  # The first call tries the base.
    shapes, forward = [], BaseRunner.forward
    monkeypatch.setattr(
        BaseRunner, "forward", lambda *a, **k: shapes.append(a[1].shape) or forward(*a, **k)
    )
    out = mtp.generate(base, head, **INPUTS, num_draft_tokens=1, **options)
    assert torch.equal(out.sequences, base.generate(**INPUTS, **options))
    assert shapes[:3] == [(1, 40), (3, 9), (8, 2)]
    has_ended = (out.sequences[:, 40:-1] == end).any(1)
    assert shapes[-1][0] == 8 - has_ended.sum() < 8
    follows_end = (out.sequences[:, 40:-1] == end).cumsum(1) > 0
    assert out.stats.new_tokens == 8 * 20 - follows_end.sum()


@pytest.mark.parametrize("model_type", ["llama", "gpt_neo"])
def test_gaps_do_not_pile_up_or_widen_a_window(model_type):
    settings = {}
    if model_type == "gpt_neo":
        settings = {"attention_types": [[["local"], 2]], "window_size": 5}
    base, head = tiny.guessable_model(model_type, "eager", **settings)
    lengths = []
    base.get_decoder().register_forward_pre_hook(
        lambda _, args, inputs: lengths.append(inputs["attention_mask"].shape[1]), with_kwargs=True
    )
    inputs, options = padded([3, 6, 5]), {"max_new_tokens": 50}
    out = mtp.generate(base, head, **inputs, num_draft_tokens=7, **options)
    assert max(lengths) < 1.25 * 56 + 8
    assert torch.equal(out.sequences, base.generate(**inputs, **options))


def test_a_batch_runs_to_the_end_of_the_context():
    base, head = tiny.guessable_model("gpt2", max_position_embeddings=48)
    out = mtp.generate(base, head, **INPUTS, num_draft_tokens=6, max_length=49)
    assert torch.equal(out.sequences, base.generate(**INPUTS, max_length=49))


@pytest.mark.parametrize("way", ["cpu", "torch", "graphs", "triton"])
def test_drafts_share_the_samplers_noise(way, request):
    """At a high temperature the likeliest token is seldom drawn, but the draw can be foreseen."""
    device = request.getfixturevalue("triton_device") if way == "triton" else "cpu"
    base, head = (module.to(device) for module in tiny.guessable_model())
    head.backend = "torch" if way == "graphs" else way
    runtime = bases.graphed_runtime() if way == "graphs" else Runtime()
    ids, options = tiny.random_ids(1, 5).to(device), {"do_sample": True, "top_k": 0}
    options["max_new_tokens"] = 16 if way == "triton" else 60
    torch.manual_seed(0)
    out = bases.generate(runtime, base, head, ids, 1, lookup=False, **options)
    torch.manual_seed(0)
    assert torch.equal(out.sequences, base.generate(ids, **options))
    likeliest = base(out.sequences).logits.softmax(-1).amax(-1).mean()
    assert likeliest < 0.05 < 0.4 < sum(out.stats.accepted) / sum(out.stats.drafted)


@pytest.mark.filterwarnings("error:.*not finite")
@pytest.mark.parametrize("way", ["fused", "graphs", "general"])
def test_rows_that_end_early_read_no_unwritten_memory(way, monkeypatch):
    (base, head), empty = tiny.guessable_model(), torch.Tensor.new_empty

    def poisoned(like, *shape, **options):
        tensor = empty(like, *shape, **options)
        return tensor.fill_(torch.nan) if tensor.ndim == 6 else tensor  # a cache

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)
    runtime = bases.graphed_runtime() if way == "graphs" else Runtime()
    base = bases.on_target("general" if way == "general" else "fused", base)
    options = INPUTS | {"max_new_tokens": 30, "eos_token_id": list(range(3, 30)), "do_sample": True}
    for seed in range(4):
        torch.manual_seed(seed)
        expected = base.generate(**options, pad_token_id=0)
        torch.manual_seed(seed)
        out = bases.generate(runtime, base, head, size=3, **options, pad_token_id=0)
        assert torch.equal(out.sequences, expected)
