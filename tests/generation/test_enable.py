"""`mtp.enable`, as callers that know nothing of it meet it."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch
from transformers import GenerationConfig, pipeline

import mtp
from tests import tiny
from tests.generation.test_decoder import Collector

PROMPT = tiny.random_ids(1, 9)
pytestmark = pytest.mark.filterwarnings("error:.*without drafts")


@pytest.fixture
def pair():
    return tiny.guessable_model()


def test_one_model_drafts_until_it_is_disabled(pair):
    (base, head), other, plain, ours = pair, tiny.guessable_model()[0], Collector(), Collector()
    before = set(vars(base))
    expected = base.generate(PROMPT, max_new_tokens=20, streamer=plain)
    handle = mtp.enable(base, head, num_draft_tokens=3)
    assert handle.stats is None
    assert torch.equal(base.generate(PROMPT, max_new_tokens=20, streamer=ours), expected)
    assert ours == plain
    assert (handle.stats.new_tokens, handle.stats.tokens_per_pass > 1.3) == (20, True)
    other.generate(PROMPT, max_new_tokens=3)
    mtp.generate(base, None, PROMPT, max_new_tokens=4)
    base.generate(PROMPT, max_new_tokens=5, custom_generate=mtp.decoder(None))
    handle.disable()
    handle.disable()
    base.generate(PROMPT, max_new_tokens=6)
    assert (handle.stats.new_tokens, set(vars(base))) == (20, before)


def test_a_pipeline_gains_with_stop_strings_that_the_model_stores(pair):
    (base, head), tokenizer = pair, tiny.byte_tokenizer()
    base.generation_config.update(max_new_tokens=30, do_sample=False)
    ids = tokenizer("Hello", return_tensors="pt").input_ids
    text = tokenizer.decode(base.generate(ids)[0, 15:])
    base.generation_config.stop_strings = [next(c for c in text if c.isascii() and c.isalnum())]
    write = pipeline("text-generation", base, tokenizer=tokenizer, device="cpu")
    expected = write("Hello", tokenizer=tokenizer, do_sample=False)
    handle = mtp.enable(base, head, tree_size=4)
    assert write("Hello", tokenizer=tokenizer, do_sample=False) == expected
    assert handle.stats.passes < handle.stats.new_tokens < 30


def test_other_methods_pass_through(pair):
    (base, head), assistant = pair, tiny.guessable_model("qwen2")[0]
    calls = [
        ((PROMPT, GenerationConfig(num_beams=2, max_new_tokens=6)), {}),
        ((PROMPT,), {"assistant_model": assistant, "max_new_tokens": 9}),
        ((), {"inputs": PROMPT, "prompt_lookup_num_tokens": 2, "max_new_tokens": 9}),
    ]
    expected = [base.generate(*args, **kwargs) for args, kwargs in calls]
    handles = mtp.enable(base, head), mtp.enable(assistant, None)
    base.generate(PROMPT, max_new_tokens=2)
    for (args, kwargs), plain in zip(calls, expected, strict=True):
        assert torch.equal(base.generate(*args, **kwargs), plain)
        assert [handle.stats for handle in handles] == [None, None]


def test_an_earlier_override_still_runs_and_comes_back(pair):
    (base, head), calls = pair, []
    base.generate = traced = lambda *a, **k: calls.append(1) or type(base).generate(base, *a, **k)
    first, second = mtp.enable(base, None), mtp.enable(base, head)
    first.disable()
    base.generate(PROMPT, max_new_tokens=5)
    assert (calls, first.stats, second.stats.new_tokens) == ([1], None, 5)
    second.disable()
    assert base.generate is traced


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda base: pickle.loads(pickle.dumps(base))])
def test_a_copy_of_the_model_drafts_for_itself(pair, clone):
    handle = mtp.enable(*pair)
    twin = clone(pair[0])
    twin.lm_head.weight.data.neg_()
    expected = type(twin).generate(twin, PROMPT, max_new_tokens=7)
    assert torch.equal(twin.generate(PROMPT, max_new_tokens=7), expected)
    assert (handle.stats, twin.generate.stats.new_tokens) == (None, 7)


@pytest.mark.parametrize("wrapper", ["peft", "peft around it", "compiled"])
def test_wrapped_models(pair, wrapper):
    base, head = pair
    if wrapper == "compiled":
        model = torch.compile(base, backend="eager")
    else:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig("CAUSAL_LM", target_modules=["v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(base, config).eval()
    expected = model.generate(input_ids=PROMPT, max_new_tokens=20)
    handle = mtp.enable(base if wrapper == "peft around it" else model, head, num_draft_tokens=3)
    assert torch.equal(model.generate(input_ids=PROMPT, max_new_tokens=20), expected)
    assert handle.stats.tokens_per_pass > 1.2


def test_finding_a_head(pair, tmp_path):
    pair[1].save_pretrained(tmp_path / "head")
    tiny.save_ernie(tmp_path / "ernie")
    for base, head in ((pair[0], tmp_path / "head"), (tiny.load_base(tmp_path / "ernie"), "auto")):
        with warnings.catch_warnings(action="error"):
            handle = mtp.enable(base, head, num_draft_tokens=1, lookup=False)
        base.generate(PROMPT, max_new_tokens=4, eos_token_id=None)
        assert handle.stats.drafted_by_source["head"] > 0
        base.bfloat16().generate(PROMPT, max_new_tokens=2)
        assert handle._drafting.head.output.data_ptr() == base.lm_head.weight.data_ptr()
    pair[0].save_pretrained(tmp_path / "headless")
    for base in (pair[0], tiny.load_base(tmp_path / "headless")):
        with pytest.warns(UserWarning, match="no MTP head"):
            mtp.enable(base)
    with pytest.raises(TypeError, match="pass its `model`"):
        mtp.enable(torch.nn.Linear(1, 1))


def test_a_streamer_that_raises_harms_no_later_call(pair):
    class HangsUp(Collector):
        def put(self, ids):
            super().put(ids)
            if len(self) == 4:
                raise ConnectionError

    expected, streamer = pair[0].generate(PROMPT, max_new_tokens=12), HangsUp()
    mtp.enable(*pair)
    with pytest.raises(ConnectionError):
        pair[0].generate(PROMPT, max_new_tokens=12, streamer=streamer)
    assert streamer[-1] == "end"
    assert torch.equal(pair[0].generate(PROMPT, max_new_tokens=12), expected)


@pytest.mark.parametrize("size", [tiny.VOCAB + 8, tiny.VOCAB - 8])
@pytest.mark.parametrize("given", ["folder", "head"])
def test_a_resized_base_goes_on(pair, given, size, tmp_path):
    (base, head), prompt = pair, PROMPT % 50
    head.save_pretrained(tmp_path)
    mtp.enable(base, tmp_path if given == "folder" else head)
    base.resize_token_embeddings(size, mean_resizing=False)
    expected = type(base).generate(base, prompt, max_new_tokens=9)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert torch.equal(base.generate(prompt, max_new_tokens=9), expected)
    assert sum("only lookup drafts" in str(one.message) for one in caught) == (given == "head")


def test_a_tracer_can_wrap_the_handle_and_it_can_still_be_disabled(pair):
    base, signature = pair[0], inspect.signature(pair[0].generate)
    handle = mtp.enable(*pair)
    assert (base.generate.__name__, inspect.signature(base.generate)) == ("generate", signature)
    base.generate = lambda *args, **kwargs: handle(*args, **kwargs)
    base.generate(PROMPT, max_new_tokens=3)
    handle.disable()
    assert base.generate(PROMPT, max_new_tokens=5).shape[1] == 14
    assert handle.stats.new_tokens == 3


@pytest.mark.parametrize("name", ["inputs", "input_ids"])
def test_a_plain_call_counts_only_new_tokens(pair, name):
    base, handle = pair[0], mtp.enable(*pair)
    base.heal_tokens = lambda ids, tokenizer: ids
    with pytest.warns(UserWarning, match="token_healing"):
        base.generate(**{name: PROMPT}, token_healing=True, max_new_tokens=4)
    assert handle.stats.new_tokens == 4
