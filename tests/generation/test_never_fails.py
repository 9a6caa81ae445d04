"""Whatever plain `generate` serves, the drop-in does too: with drafts, or else with one warning."""

import functools
import warnings
from inspect import getsource

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache, GenerationConfig, StaticCache

import mtp
from bench import sweep
from mtp.engine.sequence import Sequence
from mtp.generation.inputs import Inputs
from tests import bases, tiny
from tests.generation.test_against_plain import padded
from tests.generation.test_decoder import Collector

PROMPT = {"input_ids": tiny.random_ids(1, 9)}
LOGITS = {"return_dict_in_generate": True, "output_logits": True}


def decode_both_ways(base, head, make_options, plain_because=""):
    """Return the statistics of a call that matched plain decoding's, and warned only if plain."""
    decoder, results = mtp.decoder(head, 3), []
    for more in ({}, {"custom_generate": decoder}):
        options = {"max_new_tokens": 20, "pad_token_id": 0} | make_options()
        streamer = None if "num_beams" in options else Collector()
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            output = base.generate(**options, streamer=streamer, **more)
        if not torch.is_tensor(output):
            output = {n: v for n, v in output.items() if n not in ("cache", "past_key_values")}
        results.append((output, streamer))
    assert_close(results[1][0], results[0][0], atol=1e-4, rtol=1e-4)
    assert results[1][1] == results[0][1]
    said = [str(warning.message) for warning in caught if "without drafts" in str(warning.message)]
    assert [plain_because in message for message in said] == [True] * bool(plain_because)
    assert bool(decoder.stats.plain_reason) == bool(plain_because)
    return decoder.stats


class OwnCache(DynamicCache):
    pass


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (lambda _: {"num_beams": 2}, "beam search"),
        (lambda _: {"prompt_lookup_num_tokens": 3}, "assisted generation"),
        (lambda _: {"assistant_model": tiny.guessable_model("qwen2")[0]}, "assisted generation"),
        (lambda _: LOGITS | {"output_hidden_states": True}, "output_hidden_states"),
        (lambda _: {"past_key_values": OwnCache()}, "OwnCache"),
        (lambda _: {"cache_implementation": "static"}, ""),
        (lambda _: {"generation_config": GenerationConfig(cache_implementation="static")}, ""),
        (lambda base: {"past_key_values": StaticCache(base.config, 40)}, ""),
        (lambda _: {"attention_mask": torch.tensor([[0] + [1] * 11])}, "longer than the text"),
        (lambda _: {"guidance_scale": 1.5}, ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("target", ["fused", "general"])
def test_ways_to_configure_a_call(options, reason, target):
    base, head = tiny.guessable_model()
    stats = decode_both_ways(
        bases.on_target(target, base), head, lambda: PROMPT | options(base), reason
    )
    assert (stats.tokens_per_pass > 1) == (not reason)


def test_token_healing_is_left_to_transformers():
    (base, head), tokenizer = tiny.guessable_model(), tiny.byte_tokenizer()
    tokenizer.pad_token, base.generation_config.token_healing = "<pad>", True
    options = {"input_ids": tokenizer("Hello", return_tensors="pt").input_ids}
    options |= {"tokenizer": tokenizer, "max_new_tokens": 5}
    base.heal_tokens = lambda ids, tokenizer: ids.flip(1)  # The real one needs a real vocabulary.
    with pytest.warns(UserWarning, match="token_healing"):
        out = mtp.generate(base, head, **options)
    assert torch.equal(out.sequences, base.generate(**options))
    assert out.stats.new_tokens == out.stats.passes == 5


def steer_the_last_token(base):
    base.model.layers[0].register_forward_hook(lambda *a: a[2].index_fill(1, torch.tensor(-1), 0.3))


def add_noise(base):
    base.model.norm.register_forward_hook(lambda *a: a[2] + 0.1 * torch.randn_like(a[2]))


def drop_out(base):
    base.train().model.layers[0].self_attn.attention_dropout = 0.5


def compile_forward(base):
    base.forward = torch.compile(base.forward, backend="eager")


def compile_a_part(base):
    base.model.norm = torch.compile(base.model.norm, backend="eager")


def wrap_the_output_layer(base):
    base.lm_head = torch.nn.Sequential(base.lm_head)


def shift_tokens(base):
    prepare = base.prepare_inputs_for_generation

    def shifting(ids, **inputs):
        return prepare(ids % 100, **inputs)

    base.prepare_inputs_for_generation = functools.wraps(prepare)(shifting)


@pytest.mark.parametrize(
    ("wrap", "reason"),
    [
        (steer_the_last_token, "logits differ"),
        (add_noise, "logits differ"),
        (drop_out, "model.eval()"),
        (shift_tokens, "logits differ"),
        (compile_forward, ""),
        (compile_a_part, ""),
        (wrap_the_output_layer, ""),
    ],
)
def test_ways_to_wrap_a_base(wrap, reason):
    base, head = tiny.guessable_model()
    mtp.generate(
        bases.hooked(base), head, **PROMPT, max_new_tokens=2
    )  # A verdict must not outlive that.
    wrap(base)
    with torch.compiler.set_stance("force_eager" if reason else "default"):
        options = PROMPT | {"do_sample": True, "temperature": 0.1, "max_new_tokens": 10}
        stats = decode_both_ways(base, head, lambda: options, reason)
    assert (stats.tokens_per_pass > 1) == (not reason)


@pytest.mark.parametrize("lengths", [[4, 9], [4, 40], [40, 4, 9]], ids=str)
@pytest.mark.parametrize(
    "more", [LOGITS, {"eos_token_id": list(range(3, 30))}], ids=["logits", "ends"]
)
def test_each_row_keeps_its_own_adapter(lengths, more):
    peft = pytest.importorskip("peft")
    base, head = tiny.guessable_model()
    config = peft.LoraConfig(target_modules=["v_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(base, config, "a")
    model.add_adapter("b", config)
    options = padded(lengths) | more | {"adapter_names": ["a", "b", "__base__"][: len(lengths)]}
    assert decode_both_ways(model.eval(), head, lambda: options).tokens_per_pass > 1.1


def test_an_adapter_that_adds_to_the_prompt():
    peft = pytest.importorskip("peft")
    base, head = tiny.guessable_model()
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    options = PROMPT | {"attention_mask": torch.ones(1, 9, dtype=torch.long)}
    decode_both_ways(peft.get_peft_model(base, config).eval(), head, lambda: options, "PEFT")


def test_an_input_that_every_pass_needs():
    base, head = tiny.guessable_model("gpt2")
    options = PROMPT | LOGITS | {"token_type_ids": torch.full((1, 9), 7)}
    assert decode_both_ways(base, head, lambda: options, "token_type_ids").passes == 20


ROPES = {
    "dynamic": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0},
    "longrope": {
        "rope_type": "longrope",
        "rope_theta": 1e4,
        "original_max_position_embeddings": 20,
        "factor": 4.0,
        "short_factor": [1.0] * 8,
        "long_factor": [9.0] * 8,
    },
}


@pytest.mark.parametrize(
    ("model_type", "rope", "lengths", "plain_passes"),
    [
        ("llama", "dynamic", [9], 28),  # Positions 20 to 47.
        ("llama", "dynamic", [4, 9], 28),
        ("llama", "dynamic", [25], 40),
        ("llama", "longrope", [9], 1),
        ("llama", "longrope", [4, 9], 5),  # Until the shorter row is past the switch too.
        ("llama", "longrope", [21, 30], 0),
        ("phi3", "longrope", [9], 1),
    ],
)
def test_only_the_passes_in_which_rope_changes_are_plain(
    model_type, rope, lengths, plain_passes, monkeypatch
):
    sizes = {"max_position_embeddings": 20 if rope == "dynamic" else 80}
    sizes |= {"original_max_position_embeddings": 20} if model_type == "phi3" else {}
    base, head = tiny.guessable_model(model_type, rope_parameters=dict(ROPES[rope]), **sizes)
    preparation = getsource(base.prepare_inputs_for_generation)
    if model_type == "phi3" and "next_sequence_length" not in preparation:
        plain_passes = 28  # Older releases drop the cache at the switch, and never fill it again.
    steps, step = [], Inputs.step
    monkeypatch.setattr(Inputs, "step", lambda *a: steps.append(1) or step(*a))
    options = padded(lengths) | LOGITS | {"max_new_tokens": 40}
    reason = f"{rope} RoPE" if plain_passes else ""
    # A short pass resets the frequencies, which a long text leaves changed.
    stats = decode_both_ways(base, head, lambda: base(**PROMPT) and options, reason)
    assert len(steps) == plain_passes
    assert bool(sum(stats.accepted)) == (plain_passes < 40)


EVERYTHING = dict.fromkeys(("one row", "a batch", "an image"), "")
TEXT = dict.fromkeys(("one row", "a batch"), "")


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("Gemma3ForConditionalGeneration", {}, EVERYTHING),
        ("LlavaForConditionalGeneration", {}, EVERYTHING),
        ("PaliGemmaForConditionalGeneration", {}, EVERYTHING),
        ("Qwen2VLForConditionalGeneration", {}, EVERYTHING),
        pytest.param(
            "Qwen3_5ForConditionalGeneration", {}, EVERYTHING, marks=bases.needs_recurrent_history
        ),
        ("Gemma3nForCausalLM", {"num_kv_shared_layers": 1}, TEXT),
        ("Gemma4ForCausalLM", {"num_kv_shared_layers": 1}, TEXT),
        ("DeepseekV3ForCausalLM", {}, TEXT),
        ("BloomForCausalLM", {}, TEXT),
        ("BartForCausalLM", {}, TEXT | {"a batch": "logits differ"}),
        ("Llama4ForCausalLM", {}, TEXT | {"a batch": "chunked attention"}),
        ("RwkvForCausalLM", {}, dict.fromkeys(TEXT, "the model")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sample_of_the_sweep(name, settings, expected):
    kind, reasons = sweep.outcome(name, **settings)
    assert kind not in (sweep.WRONG, sweep.UNBUILT), reasons
    assert reasons.keys() == expected.keys()
    for request, reason in expected.items():
        assert reason in reasons[request] if reason else not reasons[request]


def test_the_head_sees_a_prompt_that_the_base_has_read():
    """All-zero token types make Gemma 3 read the prompt itself, and change nothing else."""
    base = sweep.build("Gemma3ForConditionalGeneration")
    head, seen, join = sweep.random_head(base), [], Sequence.take_prompt
    options = PROMPT | {"max_new_tokens": 4, "eos_token_id": None}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            Sequence, "take_prompt", lambda *a: join(*a) or seen.append(torch.stack(a[0].states))
        )
        out = mtp.generate(
            base, head, token_type_ids=torch.zeros(1, 9, dtype=torch.long), **options
        )
    assert torch.equal(out.sequences, base.generate(**options))
    assert_close(
        seen[0], base.model(out.sequences[:, :11]).last_hidden_state[0], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("target", ["fused", "general"])
def test_another_default_device(target):
    """The meta device stands in for a GPU. The caller's own code still gets it."""
    (base, head), seen = tiny.guessable_model(), set()
    options = PROMPT | {"max_new_tokens": 12}
    options["logits_processor"] = [lambda _, scores: seen.add(torch.empty(0).device.type) or scores]
    expected = base.generate(**options)
    seen.clear()
    with torch.device("meta"):
        out = mtp.generate(bases.on_target(target, base), head, **options)
    assert torch.equal(out.sequences, expected)
    assert (out.stats.target, out.stats.plain_reason, seen) == (target, "", {"meta"})


def test_a_batch_without_positions_is_plain_in_half_precision():
    base = sweep.build("BloomForCausalLM").bfloat16()
    decode_both_ways(base, None, lambda: padded([3, 6]) | {"max_new_tokens": 4}, "position_ids")


def test_a_cache_that_holds_the_whole_prompt():
    base, head = tiny.guessable_model()

    def options():
        return PROMPT | {"past_key_values": base(**PROMPT).past_key_values}

    decode_both_ways(base, head, options, "no token beyond")


@pytest.mark.parametrize("limit", [12.0, 11.5])
@pytest.mark.parametrize("target", ["fused", "general"])
def test_a_limit_that_is_a_float(limit, target):
    base, head = tiny.guessable_model()
    base = bases.on_target(target, base)
    stats = decode_both_ways(base, head, lambda: PROMPT | {"max_new_tokens": limit})
    assert stats.passes < stats.new_tokens == 12


@pytest.mark.parametrize("rows", [[[0]], [[0, 0, 0]], [[0, 0], [5, 6]]], ids=str)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("more", [{}, {"use_cache": False}, {"max_new_tokens": 1}], ids=str)
def test_a_prompt_that_is_all_padding(rows, attention, more):
    (base, head), ids = tiny.guessable_model(), torch.tensor(rows)
    base.set_attn_implementation(attention)
    options = {"input_ids": ids, "attention_mask": ids.clamp_max(1)} | LOGITS | more
    stats = decode_both_ways(base, head, lambda: options)
    assert more or (stats.target, stats.tokens_per_pass > 1) == ("fused", True)
