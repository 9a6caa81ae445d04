import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import mtp
from examples.own_loop import decode
from mtp.draft.step import FusedStep
from mtp.target.fused import FusedTarget
from tests import bases, reference, tiny

PROMPT = tiny.random_ids(1, 9)


@pytest.fixture(params=["fused", "general"])
def pair(request):
    base, head = tiny.guessable_model()
    return bases.on_target(request.param, base), head


def assert_same_as_plain(base, head, prompt=PROMPT, depth=3, lookup=True, **options):
    torch.manual_seed(3)
    expected = base.generate(prompt, **options)
    torch.manual_seed(3)
    out = mtp.generate(base, head, prompt, depth, lookup, **options)
    assert out.sequences.tolist() == expected.tolist()
    assert out.stats.new_tokens == expected.shape[1] - prompt.shape[1]
    return out


@pytest.mark.parametrize("depth", ["auto", 0, 1, 3, 20])
@pytest.mark.parametrize("lookup", [True, False])
def test_greedy_text_is_unchanged(pair, depth, lookup):
    stats = assert_same_as_plain(*pair, depth=depth, lookup=lookup, max_new_tokens=80).stats
    if depth == 0:
        assert stats.tokens_per_pass == 1
    elif depth != "auto":
        assert 0 < sum(stats.accepted) < sum(stats.drafted)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mistral", {"sliding_window": 5}),
        (
            "gemma3_text",
            {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        ("qwen2", {}),
        ("gpt2", {}),
    ],
)
def test_other_families_are_unchanged(model_type, settings, attention):
    base, head = tiny.guessable_model(model_type, attention, **settings)
    stats = assert_same_as_plain(base, head, max_new_tokens=40).stats
    assert 0 < sum(stats.accepted) < sum(stats.drafted)


def test_stops_at_any_length_and_any_end_token(pair):
    text = pair[0].generate(PROMPT, max_new_tokens=14)[0, 9:].tolist()
    ends_inside_a_draft = 0
    for count, token in enumerate(text, start=1):
        assert_same_as_plain(*pair, max_new_tokens=count)
        options = {"max_new_tokens": 30, "eos_token_id": [0, token], "lookup": False}
        stats = assert_same_as_plain(*pair, **options).stats
        ends_inside_a_draft += stats.new_tokens < stats.passes + sum(stats.accepted)
    assert ends_inside_a_draft > 0


def test_drafts_stop_at_the_end_of_the_context():
    base, head = tiny.guessable_model("gpt2", max_position_embeddings=16)
    last = int(base.generate(PROMPT, max_length=17)[0, -1])
    assert_same_as_plain(base, head, depth=8, max_new_tokens=30, eos_token_id=last)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 2},
        {"do_sample": True, "temperature": 0.1, "top_p": 0.9},
        {"attention_mask": torch.ones_like(PROMPT)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_act_as_in_plain_decoding(pair, options):
    out = assert_same_as_plain(*pair, max_new_tokens=60, **options)
    assert out.stats.tokens_per_pass > 1


def test_follows_the_models_generation_config(pair):
    pair[0].generation_config.update(repetition_penalty=1.5, max_new_tokens=50)
    assert assert_same_as_plain(*pair).stats.new_tokens == 50


def test_acceptance_matches_the_reference(tmp_path):
    """A native head with attention, whose drafts are limited to the text so that some are right."""
    base, head, tensors = tiny.ernie_with_head(tmp_path)
    options = {"max_new_tokens": 60, "suppress_tokens": [0, 1, 2, *range(6, tiny.VOCAB)]}
    allowed = torch.arange(3, 6)
    head.set_draft_vocab(allowed)
    out = assert_same_as_plain(base, head, lookup=False, **options)
    text = out.sequences[0]
    hidden = base.model(out.sequences).last_hidden_state[0].detach()
    known, passes, accepted = 10, 1, [0, 0, 0]
    while known < len(text):
        drafts, _ = reference.drafts(
            tensors, text[1:known], hidden[: known - 1], 3, allowed=allowed
        )
        for position, draft in enumerate(drafts):
            if known + 1 == len(text) or draft != text[known]:
                break
            accepted[position] += 1
            known += 1
        known, passes = known + 1, passes + 1
    assert accepted[1] > 0
    assert (out.stats.passes, out.stats.accepted) == (passes, accepted)


def test_the_example_loop_reaches_the_same_tokens_per_pass(pair):
    text, tokens_per_pass = decode(*pair, PROMPT, 70)
    out = mtp.generate(*pair, PROMPT, 3, lookup=False, max_new_tokens=70)
    assert torch.equal(text, out.sequences)
    assert tokens_per_pass == out.stats.tokens_per_pass > 1.3


@pytest.mark.slow
def test_runs_through_the_triton_kernels(tmp_path, triton_device):
    pair = tiny.guessable_model()
    base, prompt = pair[0].to(triton_device), PROMPT.to(triton_device)
    pair[1].save_pretrained(tmp_path)
    triton, plain = (
        assert_same_as_plain(
            base, mtp.load_head(base, tmp_path, backend), prompt, 2, False, max_new_tokens=8
        ).stats
        for backend in ("triton", "torch")
    )
    assert triton == plain
    assert sum(triton.accepted) > 0


def test_lookup_rescues_a_useless_head(pair):
    base, head = pair
    head.set_draft_vocab([0])
    prompt = base.generate(PROMPT, max_new_tokens=200)
    alone, helped = (
        assert_same_as_plain(base, head, prompt, lookup=lookup, max_new_tokens=100).stats
        for lookup in (False, True)
    )
    assert alone.tokens_per_pass < 1.05
    assert helped.tokens_per_pass > 1.3


def test_an_overflowing_head_warns_and_changes_nothing(pair):
    pair[1].layers[0].down.fill_(torch.inf)
    with pytest.warns(UserWarning, match="bfloat16"):
        assert_same_as_plain(*pair, max_new_tokens=10)


def test_stats_tell_sources_and_phases(pair):
    prompt = pair[0].generate(PROMPT, max_new_tokens=30).repeat(1, 2)[:, :-20]
    pair[1].set_draft_vocab(range(0, tiny.VOCAB, 2))
    stats = mtp.generate(*pair, prompt, 3, max_new_tokens=50).stats
    assert all(stats.drafted_by_source[source] > 0 for source in ("head", "lookup", "both"))
    assert sum(stats.drafted_by_source.values()) == sum(stats.drafted)
    assert sum(stats.accepted_by_source.values()) == sum(stats.accepted)
    assert all(stats.seconds[phase] > 0 for phase in ("prompt", "draft", "verify", "other"))
    alone = mtp.generate(*pair, prompt, 3, lookup=False, max_new_tokens=20).stats
    assert alone.accepted_by_source == {"head": sum(alone.accepted), "lookup": 0, "both": 0}


def test_returns_scores_and_a_cache_on_request(pair):
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_scores": True}
    out, expected = mtp.generate(*pair, PROMPT, **options), pair[0].generate(PROMPT, **options)
    torch.testing.assert_close((out.sequences, out.scores), (expected.sequences, expected.scores))
    assert (out.logits, out.cache.get_seq_length()) == (None, 16)
    assert not out.scores[0].is_inference()
    assert not out.cache.layers[0].keys.is_inference()


def test_a_useless_head_is_only_probed(monkeypatch):
    """On a simulated clock, a pass takes 50 ms and 6 more for each draft, and a draft step 3."""
    pair = tiny.guessable_model()
    now, steps, verify, pick = [0.0], [], FusedTarget.forward, FusedStep.pick

    def timed_verify(target, trees, chunks):
        now[0] += sum(44 + 6 * len(tree.tokens) for tree in trees.values())
        return verify(target, trees, chunks)

    def timed_pick(step, *arguments):
        now[0] += 3
        steps.append(now[0])
        return pick(step, *arguments)

    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    monkeypatch.setattr(FusedTarget, "forward", timed_verify)
    monkeypatch.setattr(FusedStep, "pick", timed_pick)
    pair[1].layers[0].projection.normal_()
    mtp.generate(*pair, PROMPT, lookup=False, max_new_tokens=128)
    assert now[0] < 128 * 50 / 0.96
    assert 4 < sum(moment > now[0] / 2 for moment in steps) < 16

    # The probes notice when the head starts to pay.
    pair[1].layers[0].projection.copy_(torch.eye(tiny.HIDDEN, 2 * tiny.HIDDEN))
    now[0] = 0.0
    mtp.generate(*pair, PROMPT, lookup=False, max_new_tokens=128)
    assert now[0] < 128 * 50 / 1.1


def test_leaves_the_base_as_it_was(pair):
    def snapshot():
        return [
            (id(module), set(vars(module)), [*module._forward_pre_hooks, *module._forward_hooks])
            for module in pair[0].modules()
        ], pair[0].config.to_dict()

    before = snapshot()
    out = mtp.generate(*pair, PROMPT, max_new_tokens=10)
    assert snapshot() == before
    assert pair[0].config._attn_implementation == "sdpa"
    assert not out.sequences.is_inference()


def test_a_used_head_is_freed_without_the_collector():
    base, head = tiny.guessable_model()
    mtp.generate(base, head, PROMPT, max_new_tokens=4)
    alive = weakref.ref(head)
    del head
    assert alive() is None


def test_in_half_precision_every_token_is_the_best_or_nearly_ties(pair):
    base, head = (module.bfloat16() for module in pair)
    out = mtp.generate(base, head, PROMPT, 3, max_new_tokens=40)
    logits = base(out.sequences).logits[0, 8:-1].float()
    chosen = logits.gather(1, out.sequences[:, 9:].T)[:, 0]
    assert (logits.amax(1) - chosen).max() <= 2 * torch.finfo(torch.bfloat16).eps * logits.max()
    assert sum(out.stats.accepted) > 0


def test_runs_under_autocast(pair):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert_same_as_plain(*pair, max_new_tokens=6)


def test_threads_share_a_head(pair):
    prompts = [tiny.random_ids(1, 6, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda ids: mtp.generate(*pair, ids, max_new_tokens=30), prompts))
    for prompt, out in zip(prompts, outs, strict=True):
        assert torch.equal(out.sequences, pair[0].generate(prompt, max_new_tokens=30))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"stop_strings": ["x"]}, "tokenizer"),
        ({"attention_mask": torch.ones(1, 3)}, "shape of input_ids"),
        ({"num_draft_tokens": -1}, "num_draft_tokens"),
        ({"num_draft_tokens": 10**9}, "from 0 to 1024"),
        ({"max_new_tokenz": 3}, "max_new_tokenz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refuses_what_it_cannot_honour(pair, options, message):
    with pytest.raises(ValueError, match=message):
        mtp.generate(*pair, PROMPT, max_new_tokens=3, **options)


def test_embeddings_need_no_input_ids(pair):
    options = {"inputs_embeds": pair[0].get_input_embeddings()(PROMPT), "max_new_tokens": 12}
    assert torch.equal(mtp.generate(*pair, **options).sequences, pair[0].generate(**options))
    with pytest.raises(ValueError, match="or else pass inputs_embeds"):
        mtp.generate(*pair)


@pytest.mark.parametrize("is_poor", [False, True])
def test_a_head_far_below_its_record_is_pointed_out_once(is_poor):
    base, head = tiny.guessable_model()
    head.config = replace(head.config, acceptance=[0.6])
    head.set_draft_vocab([0] if is_poor else None)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(3):
            mtp.generate(base, head, PROMPT, 1, False, max_new_tokens=110)
    assert ["--init" in str(warning.message) for warning in caught] == [True] * is_poor
