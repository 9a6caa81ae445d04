"""A base that is changed between calls gives plain decoding's logits, on whichever target."""

import functools
import warnings
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama as llama

import mtp
from mtp.engine.runtime import Runtime
from mtp.target import stock
from mtp.target.selection import Targets
from tests import bases, tiny

PROMPT = tiny.random_ids(1, 9)
OPTIONS = {"max_new_tokens": 12, "return_dict_in_generate": True, "output_logits": True}


def layer(base):
    return base.model.layers[1]


def doubling(function):
    return functools.wraps(function)(lambda *a, **k: 2 * function(*a, **k))


def halved_attention(*arguments, **options):
    return sdpa_attention_forward(*arguments, **options)[0] / 2, None


class Doubled(nn.Module):
    def forward(self, x):
        return 2 * x


class DoubledLinear(nn.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


class Marked(nn.Parameter):
    pass


def add_lora(base, _):
    peft = pytest.importorskip("peft")
    base.add_adapter(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))


def merge_lora(base, _):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(base, config).merge_and_unload()


def own_attention(base, monkeypatch):
    monkeypatch.setitem(AttentionInterface._global_mapping, "halved", halved_attention)
    base.config._attn_implementation = "halved"


def hook_everything(_, monkeypatch):
    hooks = torch.nn.modules.module._global_forward_hooks
    monkeypatch.setitem(hooks, -1, lambda m, _, out: out * 2 if type(m) is nn.Linear else None)


def drop_a_layer(base, _):
    del base.model.layers[1]
    base.config.num_hidden_layers = 1


def narrow_an_mlp(base, _):
    mlp = layer(base).mlp
    mlp.gate_proj, mlp.up_proj, mlp.down_proj = nn.Linear(64, 9), nn.Linear(64, 9), nn.Linear(9, 64)


def assign_new_weights(base, _):
    state = {
        name: tensor + 0.02 * torch.randn_like(tensor) for name, tensor in base.state_dict().items()
    }
    base.load_state_dict(state, assign=True)


def setting(find, name, value):
    return lambda base, _: setattr(find(base), name, value(base) if callable(value) else value)


STILL_FUSED = {
    "a write through .data": lambda base, _: layer(base).mlp.down_proj.weight.data.mul_(3),
    "new storage": setting(
        lambda b: layer(b).mlp.up_proj.weight, "data", torch.full((96, 64), 0.1)
    ),
    "assigned weights": assign_new_weights,
    "a new lm_head with a bias": setting(
        lambda b: b, "lm_head", lambda _: nn.Linear(64, tiny.VOCAB)
    ),
    "a new bias": setting(
        lambda b: layer(b).self_attn.k_proj, "bias", nn.Parameter(torch.ones(32))
    ),
    "a merged adapter": merge_lora,
    "a dropped layer": drop_a_layer,
    "a narrower MLP": narrow_an_mlp,
    "other frequencies": lambda base, _: base.model.rotary_emb.inv_freq.mul_(3),
    "another RoPE scale": setting(lambda b: b.model.rotary_emb, "attention_scaling", 1.5),
    "a score scale": setting(lambda b: layer(b).self_attn, "scaling", 1.0),
    "torch's SiLU": setting(lambda b: layer(b).mlp, "act_fn", lambda _: nn.SiLU()),
    "a key that nothing reads": setting(lambda b: b.config, "trained_by", "someone"),
    "hidden states were asked for": lambda base, _: base(PROMPT, output_hidden_states=True),
    "training without dropout": lambda base, _: base.train(),
    "a removed hook": lambda base, _: base.lm_head.register_forward_hook(print).remove(),
}
GENERAL = {
    "a hook": (
        lambda b, _: layer(b).mlp.register_forward_hook(lambda *a: a[2] * 2),
        "mlp has a hook",
    ),
    "a pre-hook": (
        lambda b, _: layer(b).mlp.act_fn.register_forward_pre_hook(lambda _, x: x[0] * 2),
        "act_fn has a hook",
    ),
    "a global hook": (hook_everything, "every module"),
    "an instance's forward": (
        setting(lambda b: layer(b).mlp, "forward", lambda b: doubling(layer(b).mlp.forward)),
        "forward replaced",
    ),
    "a class's forward": (
        lambda _, patch: patch.setattr(llama.LlamaMLP, "forward", doubling(llama.LlamaMLP.forward)),
        "LlamaMLP's code",
    ),
    "a subclass's call": (
        setting(lambda b: layer(b).mlp, "up_proj", lambda _: DoubledLinear(64, 96)),
        "forward replaced",
    ),
    "a helper": (
        lambda _, patch: patch.setattr(llama, "rotate_half", doubling(llama.rotate_half)),
        "rotate_half has been replaced",
    ),
    "another activation": (setting(lambda b: layer(b).mlp, "act_fn", lambda _: nn.GELU()), "GELU"),
    "another norm": (setting(lambda b: b.model, "norm", lambda _: nn.LayerNorm(64)), "LayerNorm"),
    "an adapter": (add_lora, "merge_and_unload"),
    "a parametrisation": (
        lambda b, _: parametrize.register_parametrization(
            layer(b).mlp.up_proj, "weight", Doubled()
        ),
        "plain parameter",
    ),
    "pruning": (lambda b, _: prune.l1_unstructured(layer(b).mlp.up_proj, "weight", 0.5), "hook"),
    "a tensor subclass": (
        setting(lambda b: b.model.norm, "weight", lambda _: Marked(torch.ones(64))),
        "plain parameter",
    ),
    "a transposed weight": (
        setting(lambda b: layer(b).mlp.up_proj.weight, "data", lambda _: torch.randn(64, 96).T / 9),
        "layout",
    ),
    "a gain that broadcasts": (
        setting(lambda b: layer(b).input_layernorm, "weight", nn.Parameter(torch.ones(1))),
        "shapes",
    ),
    "fp64": (lambda base, _: base.double(), "float64"),
    "an epsilon": (setting(lambda b: layer(b).input_layernorm, "variance_epsilon", 1.0), "epsilon"),
    "a limit on norms": (setting(lambda b: b.model.embed_tokens, "max_norm", 1.0), "norms"),
    "an attention function": (own_attention, "'halved'"),
    "sdpa replaced": (
        lambda _, patch: patch.setitem(
            ALL_ATTENTION_FUNCTIONS._local_mapping, "sdpa", halved_attention
        ),
        "'sdpa'",
    ),
    "an option that the code reads": (
        lambda _, patch: patch.setattr(stock, "KNOWN_OPTIONS", stock.KNOWN_OPTIONS - {"mlp_bias"}),
        "option mlp_bias",
    ),
}


def change_between_calls(change, monkeypatch, runtime):
    base, head = tiny.guessable_model()
    assert bases.generate(runtime, base, head, PROMPT, 3, **OPTIONS).stats.target == "fused"
    change(base, monkeypatch)
    out, expected = (
        bases.generate(runtime, base, head, PROMPT, 3, **OPTIONS),
        base.generate(PROMPT, **OPTIONS),
    )
    assert_close(out.logits, expected.logits, atol=1e-4, rtol=1e-4)
    return out.stats


@pytest.mark.parametrize("name", STILL_FUSED)
@pytest.mark.parametrize("runtime", [Runtime, bases.graphed_runtime], ids=["eager", "graphs"])
def test_the_fused_target_follows(name, runtime, monkeypatch):
    stats = change_between_calls(STILL_FUSED[name], monkeypatch, runtime())
    assert (stats.target, stats.target_reason) == ("fused", "")


@pytest.mark.filterwarnings("ignore:.*no mask for the attention 'halved'")
@pytest.mark.parametrize("name", GENERAL)
def test_the_general_target_takes_over(name, monkeypatch):
    change, reason = GENERAL[name]
    stats = change_between_calls(change, monkeypatch, Runtime())
    assert stats.target == "general"
    assert reason in stats.target_reason


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda base: setattr(base.config, "sliding_window", 4), "windows"),
        (lambda base: setattr(base.config, "is_causal", False), "causal"),
        (lambda base: setattr(layer(base.train()).self_attn, "attention_dropout", 0.5), "eval()"),
        (lambda base: layer(base).bfloat16(), "dtype"),
        (lambda base: delattr(layer(base).mlp, "act_fn"), "lacks a part"),
        (lambda base: base.to("meta"), "meta"),
    ],
)
def test_further_obstacles_are_named(change, reason):
    base, runtime = tiny.guessable_model()[0], Runtime()
    assert runtime.obstacle(base) is None
    change(base)
    assert reason in runtime.obstacle(base)


def test_other_families_and_autocast_are_general():
    assert "GPT2LMHeadModel" in Runtime().obstacle(tiny.guessable_model("gpt2")[0])
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert "autocast" in Runtime().obstacle(tiny.guessable_model()[0])


def test_a_base_that_is_mended_is_checked_again():
    base, runtime = tiny.guessable_model()[0], Runtime()
    base.model.norm.weight.data.fill_(torch.nan)
    assert "not finite" in runtime.obstacle(base)
    base.model.norm.weight.data.fill_(1)
    assert runtime.obstacle(base) is None


def stale_capture(function, device):
    return function(), lambda: None


def failing_capture(function, device):
    raise RuntimeError("no compiler was found")


@pytest.mark.parametrize(
    ("capture", "cause"), [(stale_capture, "logits differ"), (failing_capture, "no compiler")]
)
def test_a_failed_first_use_warns_once(capture, cause):
    base, runtime = tiny.guessable_model()[0], Runtime(capture=capture)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        outs = [bases.generate(runtime, base, None, PROMPT, max_new_tokens=9) for _ in range(2)]
    assert [cause in str(warning.message) for warning in caught] == [True]
    for out in outs:
        assert (out.stats.target, cause in out.stats.target_reason) == ("general", True)
        assert torch.equal(out.sequences, base.generate(PROMPT, max_new_tokens=9))


def test_a_release_of_transformers_that_computes_otherwise_is_caught(monkeypatch):
    """Here the family's row says what the code no longer does."""
    family = stock.FAMILIES["llama"]
    monkeypatch.setitem(stock.FAMILIES, "llama", type(family)("Llama", interleaved=True))
    with pytest.warns(UserWarning, match="logits differ"):
        out = mtp.generate(*tiny.guessable_model(), PROMPT, max_new_tokens=4)
    assert out.stats.target == "general"


@pytest.mark.parametrize("factor", [1, 2])
def test_a_hub_kernel_in_a_layers_place_is_left_to_the_first_use_check(factor, recwarn):
    def forward(self, x):
        return factor * F.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)

    base, targets = tiny.guessable_model()[0], Targets()
    assert targets.obstacle(base) is None
    norm = layer(base).input_layernorm
    norm.forward = MethodType(forward, norm)
    assert "has had its forward replaced" in targets.obstacle(base)
    vars(norm)["_kernel_repo"] = object()  # as the `kernels` package marks it
    assert ("logits differ" in str(targets.obstacle(base))) == (factor != 1)
    assert (targets.obstacle(base) is None) == (factor == 1)
