"""What sets the fused target's newer families apart: experts, recurrences and vision towers."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForImageTextToText

import mtp
from mtp.draft.tree import Drafting
from mtp.engine.engine import Engine
from mtp.engine.prefix_cache import PrefixCache
from mtp.engine.runtime import Runtime
from mtp.target.selection import Targets
from tests import bases, tiny
from tests.engine.test_engine import ask, finish, ids
from tests.generation.test_against_plain import Meddler, padded

OPTIONS = {"max_new_tokens": 9, "return_dict_in_generate": True, "output_logits": True}
OPTIONS |= {"pad_token_id": 0}


def block(base):
    return base.model.layers[-1].mlp


def recurrence(base):
    return next(layer.linear_attn for layer in base.model.layers if hasattr(layer, "linear_attn"))


def halve(module):
    module.register_forward_hook(lambda _, __, out: out / 2)


# Each with the target that it leaves the base on.
CHANGES = {
    "fewer experts": ("fused", lambda base: setattr(block(base).gate, "top_k", 1)),
    "new gains": ("fused", lambda base: base.model.norm.weight.data.add_(0.5)),
    "a hook on the experts": ("general", lambda base: halve(block(base).experts)),
    "a hook on the share": ("general", lambda base: halve(block(base).shared_expert_gate)),
    "a hook on the gated norm": ("general", lambda base: halve(recurrence(base).norm)),
    "GELU experts": ("general", lambda base: setattr(block(base).experts, "act_fn", nn.GELU())),
    "a GELU convolution": ("general", lambda base: setattr(recurrence(base), "activation", "gelu")),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("runtime", [Runtime, bases.graphed_runtime], ids=["eager", "graphs"])
def test_a_change_between_calls_is_followed(change, runtime):
    base, runtime = bases.random_base("qwen3_5_moe_text", 2, num_experts_per_tok=3), runtime()
    before = bases.generate(runtime, base, None, tiny.random_ids(1, 9), **OPTIONS)
    target, apply = CHANGES[change]
    apply(base)
    out = bases.generate(runtime, base, None, tiny.random_ids(1, 9), **OPTIONS)
    assert (before.stats.target, out.stats.target == "fused") == ("fused", target == "fused")
    assert not torch.allclose(before.logits[0], out.logits[0], atol=1e-3)
    assert_close(
        out.logits, base.generate(tiny.random_ids(1, 9), **OPTIONS).logits, atol=2e-4, rtol=2e-4
    )


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_text_through_a_multimodal_class(family):
    text = bases.random_base(f"{family}_text", 0)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = AutoConfig.for_model(family, text_config=text.config.to_dict(), vision_config=vision)
    base = AutoModelForImageTextToText.from_config(config, experts_implementation="eager").eval()
    base.model.language_model.load_state_dict(text.model.state_dict())
    options = padded([3, 11]) | OPTIONS
    out = mtp.generate(base, None, tree_size=4, **options)
    assert (out.stats.target, out.stats.target_reason) == ("fused", "")
    assert_close(out.logits, base.generate(**options).logits, atol=2e-4, rtol=2e-4)

    # An image's positions differ between the axes.
    prompt = bases.prompt_batch(tiny.random_ids(1, 5))
    prompt = replace(prompt, planes=torch.tensor([0, -2, -2, -2])[:, None, None])
    if bases.RECORDS_RECURRENCES:  # Otherwise no target takes it.
        assert "images" in Targets().open(base, prompt, 9)[1]


@pytest.mark.parametrize("runtime", [Runtime, bases.graphed_runtime], ids=["eager", "graphs"])
def test_rows_that_run_ahead_go_back_through_a_recurrence(runtime):
    base, head = tiny.guessable_model("qwen3_5_text", **bases.QWEN_HYBRID)
    options = padded([5, 40, 9]) | OPTIONS | {"max_new_tokens": 50}
    torch.manual_seed(0)
    out = bases.generate(runtime(), base, head, size=40, logits_processor=[Meddler()], **options)
    torch.manual_seed(0)
    expected = base.generate(logits_processor=[Meddler()], **options)
    assert out.stats.target == "fused"
    assert out.stats.new_tokens < out.stats.passes + sum(out.stats.accepted)  # Some went back.
    assert_close(out.logits, expected.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_a_prefix_is_reused_where_a_state_was_saved_and_changes_no_bit(family):
    base, _ = bases.quantized_base(family, 3)
    cached, fresh = (Engine(base, Drafting(None), cache) for cache in (PrefixCache(), None))
    text, reused = [], []
    # The next turn; one that rewrites the last prompt's end; the same again; an early edit.
    for kept, more in [(0, 60), (None, 30), (90, 5), (95, 0), (20, 5)]:
        prompt = text[:kept] + ids(more + 1, len(reused))[:more]
        ours, theirs = (finish(e, ask(prompt, 2, logprobs=5))[0] for e in (cached, fresh))
        assert ours.samplers[1].logprobs == theirs.samplers[0].logprobs
        reused.append(ours.stats.cached_tokens)
        text = prompt + ours.samplers[0].tokens
    assert reused == [0, 67, 90, 94, 0]
