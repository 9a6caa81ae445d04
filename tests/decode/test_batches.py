"""Rows of a batch must each gain what they would alone, which equal text can't show."""

import pytest
import torch

import mtp
from mtp.decode.base_model import BaseRunner
from tests import tiny
from tests.decode.test_against_plain import Meddler, padded

LENGTHS = [5, 40, 9, 3]
INPUTS = padded(LENGTHS)


@pytest.fixture
def shapes(monkeypatch):
    """The rows and tokens of each pass of the base."""
    seen, forward = [], BaseRunner.forward

    def record(runner, token_ids, keep, **inputs):
        seen.append(tuple(token_ids.shape))
        return forward(runner, token_ids, keep, **inputs)

    monkeypatch.setattr(BaseRunner, "forward", record)
    return seen


@pytest.mark.parametrize("capture", [None, tiny.replaying_capture], ids=["lazy", "whole"])
def test_rows_accept_what_they_would_alone(tmp_path, capture):
    base, head, _ = tiny.ernie_with_head(tmp_path)
    head.set_draft_vocab(range(3, 6))
    drafter = head.memo["idle_drafter"] = mtp.Drafter(head)
    drafter._capture = capture
    options = {"max_new_tokens": 20, "suppress_tokens": [0, 1, 2, *range(6, tiny.VOCAB)]}
    options |= {"num_draft_tokens": 3, "lookup": False}
    together = mtp.generate(base, head, **INPUTS, **options).stats
    alone = [
        mtp.generate(base, head, ids[None, -length:], **options).stats
        for ids, length in zip(INPUTS["input_ids"], LENGTHS, strict=True)
    ]
    assert len({stats.passes for stats in alone}) > 1
    assert together.passes == sum(stats.passes for stats in alone)
    assert sum(together.accepted) == sum(sum(stats.accepted) for stats in alone)
    assert together.new_tokens == 80


def test_the_head_holds_the_true_text_after_wrong_forecasts(tmp_path):
    base, head, _ = tiny.ernie_with_head(tmp_path)
    head.set_draft_vocab(range(3, 6))
    options = {"max_new_tokens": 30, "suppress_tokens": [0, 1, 2, *range(6, tiny.VOCAB)]}
    torch.manual_seed(0)
    out = mtp.generate(
        base, head, **INPUTS, num_draft_tokens=3, logits_processor=[Meddler()], **options
    )
    keys = head.memo["idle_drafter"]._rows.cache.keys
    for row, length in enumerate(LENGTHS):
        text = out.sequences[row, None, 40 - length : -6]
        fresh = mtp.Drafter(head)
        fresh.propose(text[:, 1:], base.model(text[:, :-1]).last_hidden_state.detach(), 0)
        count = text.shape[1] - 1
        expected = fresh._rows.cache.keys[0, 0, :, :count]
        torch.testing.assert_close(keys[0, row, :, :count], expected, atol=1e-4, rtol=1e-4)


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


def test_padding_copies_and_ended_rows_are_not_computed(shapes):
    base, head = tiny.guessable_model()
    options = {"do_sample": True, "top_k": 1, "num_return_sequences": 2, "max_new_tokens": 20}
    end = int(base.generate(**INPUTS, max_new_tokens=3)[1, -1])
    options |= {"eos_token_id": end, "pad_token_id": 0}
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


def test_drafts_share_the_samplers_noise():
    """At a high temperature the likeliest token is seldom drawn, but the draw can be foreseen."""
    base, head = tiny.guessable_model()
    accepted = {}
    for head.backend in ("torch", "auto"):
        torch.manual_seed(0)
        out = mtp.generate(
            base, head, tiny.random_ids(1, 5), 1, False, do_sample=True, max_new_tokens=60
        )
        accepted[head.backend] = sum(out.stats.accepted) / sum(out.stats.drafted)
    assert accepted["torch"] < 0.2 < 0.4 < accepted["auto"]
