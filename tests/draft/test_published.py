"""The guesses of EAGLE-3, DFlash and DSpark, against plain torch at every node of every tree."""

import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

import mtp
from mtp.draft.loading import published_drafter
from mtp.draft.tree import Drafting, TreeBuilder
from mtp.engine.engine import Engine
from mtp.engine.prefix_cache import PrefixCache
from mtp.engine.runtime import Runtime
from mtp.errors import CheckpointError
from mtp_kernels.formats import FORMATS
from mtp_kernels.quantize import quantize_blocks
from tests import bases, drafters, tiny
from tests.engine.test_engine import ask, finish, ids, plainly
from tests.generation.test_against_plain import Meddler, padded

FEW = 16  # tokens, so that a random drafter is often right
KINDS = ["eagle3 from speculators", "dflash from speculators", "dspark"]


def few(count, seed=0):
    return [token % FEW for token in ids(count, seed)]


@pytest.fixture
def checked(monkeypatch, tmp_path):
    """Load a drafter whose every guess is checked. `depths` then lists those of their nodes."""

    def load(form, base, backend="auto", draft_vocab=None, rounded=None):
        own = drafters.save_drafter(tmp_path / "drafter", form, base.config.vocab_size)
        drafter = mtp.load_head(base, own.folder, backend, draft_vocab=draft_vocab)
        reference = drafters.Reference(own, base, *[rounded] if rounded else [])
        depths, build = [], TreeBuilder.build

        def checking(builder, limits):
            trees, proposer = build(builder, limits), builder._proposers[0]
            for row, text in builder._rows.items():
                states = reference.states(text.tokens)[-len(text.states) :]
                for node in trees[row]:
                    if guesses := proposer.guesses(row, node.branch):
                        logits = reference.logits(states, text.tokens, node.branch)
                        logits[draft_vocab or len(logits) : -1] = -torch.inf
                        compare(guesses, logits, text.guide, len(node.branch), builder, rounded)
                        depths.append(len(node.branch))
            return trees

        monkeypatch.setattr(TreeBuilder, "build", checking)
        return drafter, depths

    return load


def compare(guesses, logits, guide, depth, builder, is_rough):
    if any(text.guide.temperature for text in builder._rows.values()):
        logits = logits / guide.temperature - guide.noise(depth).log().cpu()
    tokens, chances = zip(*guesses, strict=True)
    expected, tolerance = logits.softmax(0), 0.1 if is_rough else 2e-3
    assert_close(torch.tensor(chances), expected[list(tokens)], rtol=tolerance, atol=1e-7)
    assert_close(torch.tensor(chances), expected.topk(8).values, rtol=tolerance, atol=1e-7)


@pytest.mark.parametrize(
    ("form", "base_type"),
    [*((form, "llama") for form in drafters.FORMS), ("eagle3", "olmo"), ("dspark", "olmo")],
)
def test_guesses_hold_in_a_batch_whose_rows_go_back(form, base_type, checked):
    base = drafters.base_model(base_type, vocab_size=FEW)
    drafter, depths = checked(form, base)
    options = padded([3, 21]) | {"max_new_tokens": 9, "pad_token_id": 0}
    options["input_ids"] %= FEW
    torch.manual_seed(0)
    drafting = {"tree_size": 10, "lookup": False}
    out = mtp.generate(base, drafter, **drafting, logits_processor=[Meddler()], **options)
    torch.manual_seed(0)
    assert torch.equal(out.sequences, base.generate(logits_processor=[Meddler()], **options))
    assert max(depths) > 0 < out.stats.accepted_by_source["head"]
    assert out.stats.target == ("fused" if base_type == "llama" else "general")


@pytest.mark.parametrize("form", ["eagle3", "dflash", "dspark"])
def test_a_chain_is_guessed_to_its_end_with_the_noise_of_each_draw(form, checked):
    base, settings = drafters.base_model(vocab_size=FEW), {"temperature": 0.5}
    drafter, depths = checked(form, base)
    engine = Engine(base, Drafting(drafter, 7, branches=False, lookup=False))
    (request,) = finish(engine, ask(few(5), max_tokens=11, seed=0, **settings))
    assert request.samplers[0].tokens == plainly(base, few(5), 11, **settings)
    assert max(depths) == (6 if form == "eagle3" else 5)


@pytest.mark.parametrize("form", KINDS)
@pytest.mark.parametrize("way", ["cpu", "torch", "graphs"])
def test_a_servers_rows_come_and_go_and_a_next_turn_reads_only_what_is_new(form, way, checked):
    base = drafters.base_model(vocab_size=FEW)
    drafter, depths = checked(form, base, "auto" if way == "cpu" else "torch")
    runtime = bases.graphed_runtime() if way == "graphs" else Runtime()
    engine = Engine(base, Drafting(drafter, 6), PrefixCache(), 3, runtime=runtime)
    settings = {"temperature": 0.5, "seed": 1} if way != "torch" else {}
    asked = (ask(few(n, n), max_tokens=n // 5, **settings) for n in (14, 40, 20, 25))
    _, longest, *_ = finish(engine, *asked)
    count, again = len(depths), ask(few(40, 40) + longest.samplers[0].tokens + few(3), max_tokens=4)
    engine.add(again)
    unread, build = [], TreeBuilder.build

    def noting(builder, limits):
        unread.extend(len(text.states) - text.observed for text in builder._rows.values())
        return build(builder, limits)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TreeBuilder, "build", noting)
        finish(engine)
    assert unread[0] < 12
    assert len(depths) > count > 0


@pytest.mark.parametrize("form", KINDS)
def test_long_prompts_are_read_in_pieces(form, checked, monkeypatch):
    monkeypatch.setattr("mtp.draft.unread._PIECE", 48)
    base, options = drafters.base_model(vocab_size=FEW), padded([49, 3, 32])
    drafter, depths = checked(form, base)
    options["input_ids"] %= FEW
    mtp.generate(base, drafter, tree_size=4, max_new_tokens=4, pad_token_id=0, **options)
    assert depths


@pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")
@pytest.mark.parametrize(("form", "length"), [("eagle3", 12), ("dflash", 12), ("eagle3", 45)])
def test_states_may_begin_later_than_the_tokens(form, length, checked, monkeypatch):
    monkeypatch.setattr("mtp.draft.unread._PIECE", 16)
    base, prompt = drafters.base_model(vocab_size=FEW), torch.tensor([few(length)])
    drafter, depths = checked(form, base)
    cache = base(prompt[:, :7]).past_key_values
    out = mtp.generate(base, drafter, prompt, 3, past_key_values=cache, max_new_tokens=6)
    assert torch.equal(out.sequences, base.generate(prompt, max_new_tokens=6))
    assert depths


@pytest.mark.parametrize("form", ["eagle3", "dflash", "dspark"])
def test_guesses_hold_below_a_grammars_tokens_and_in_a_smaller_vocabulary(form, checked):
    base, tokenizer = drafters.base_model(), tiny.byte_tokenizer()
    drafter, depths = checked(form, base, draft_vocab=120)
    grammar = mtp.Grammar(tokenizer, regex="[a-z]=[A-Z]{2};[a-z]{9}")
    texts = [
        finish(Engine(base, drafting), ask(ids(4), constraint=grammar.constraint()))[0]
        for drafting in (Drafting(drafter, 5), Drafting(drafter, 0))
    ]
    assert texts[0].samplers[0].tokens == texts[1].samplers[0].tokens
    assert max(depths) > 0


@pytest.mark.parametrize("form", ["eagle3 from speculators", "dflash", "dspark"])
def test_on_a_quantised_base_it_is_rounded_too(form, checked, tmp_path):
    def rounded(name, matrix):
        format = FORMATS["Q8_0" if "embed" in name or "w1" in name else "Q4_0"]
        return quantize_blocks(matrix, format).dequantize() if "confidence" not in name else matrix

    drafters.base_model(**tiny.QUANTISABLE).save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    base = mtp.load(tmp_path, "int4", device="cpu")[0]
    drafter, depths = checked(form, base, rounded=rounded)
    mtp.generate(base, drafter, tiny.random_ids(1, 5), 3, max_new_tokens=6)
    assert drafter.fc.format == drafter.blocks[0].mlp.down.format == FORMATS["Q4_0"]
    assert (drafter.output.data is base.lm_head.weight) == (form == "dflash")
    assert max(depths) > 0


@pytest.mark.slow
@pytest.mark.parametrize("form", KINDS)
def test_guesses_hold_on_triton(form, checked, triton_device):
    base = drafters.base_model(vocab_size=FEW).to(triton_device)
    drafter, depths = checked(form, base, "triton")
    finish(Engine(base, Drafting(drafter, 2, branches=False)), ask(few(3), max_tokens=4))
    assert max(depths) > 0


def test_a_drafter_that_is_dropped_is_freed_with_its_graphs(tmp_path):
    base, runtime = drafters.base_model(), bases.graphed_runtime()
    drafter = mtp.load_head(base, drafters.save_drafter(tmp_path, "dflash").folder, "torch")
    finish(Engine(base, Drafting(drafter, 2), runtime=runtime), ask(ids(3), max_tokens=3))
    matrix = weakref.ref(drafter.fc.data)
    del drafter
    gc.collect()
    assert matrix() is None


@pytest.mark.parametrize(
    ("form", "changes", "cause"),
    [
        ("eagle3 from speculators", {"speculators_model_type": "peagle"}, "is P-EAGLE"),
        ("eagle3 from speculators", {"speculators_model_type": "new"}, "of the kind 'new'"),
        ("eagle3 from speculators", {"fc_norm": False}, "the tensor 'fc_norm.0.weight'"),
        ("eagle3", {"architectures": ["EagleLlamaForCausalLM"]}, "is EAGLE-1 or EAGLE-2"),
        ("eagle3", {"parallel_drafting": True}, "parallel_drafting = True"),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ("eagle3", {"norm_before_fc": True}, "'input_norm.weight' is missing"),
        ("eagle3", {"intermediate_size": 8}, r"has shape \[96, 64\]"),
        ("eagle3", {"rope_scaling": {"type": "longrope"}}, "rope_type = 'longrope'"),
        ("eagle3", {"rope_scaling": {"type": "llama3"}}, "the rotary settings"),
        ("dflash", {"architectures": ["DFlash2DraftModel"]}, "is DFlash 2"),
        ("dflash", {"dflash_config": {"mask_token_id": 2, "swa_window_size": 9}}, "swa_window"),
        ("dflash", {"dflash_config": {}}, "mask_token_id in its config must be"),
        ("dflash", {"model_type": "gemma4"}, "model_type = 'gemma4'"),
        ("dflash", {"num_target_layers": 7}, "model with 7 layers, and this one has 8"),
        ("dspark", {"markov_head_type": "rnn"}, "markov_head_type = 'rnn'"),
        ("dspark", {"target_layer_ids": [0, 7]}, r"the layers \[1, 8\]"),
        ("dspark", {"target_layer_ids": ["0", 4]}, "must be a list of layers"),
    ],
)
def test_a_variant_that_is_unknown_is_refused(form, changes, cause, tmp_path):
    drafters.save_drafter(tmp_path, form, **changes)
    with pytest.raises(CheckpointError, match=cause):
        mtp.load_head(drafters.base_model(), tmp_path)


def test_another_base_is_refused(tmp_path):
    own, base = drafters.save_drafter(tmp_path), drafters.base_model()
    with pytest.raises(CheckpointError, match="260 tokens, and this one has 16"):
        mtp.load_head(drafters.base_model(vocab_size=FEW), tmp_path)
    drafter = mtp.load_head(base, tmp_path)
    with pytest.raises(ValueError, match=r"is in torch\.bfloat16 on cpu; load it again"):
        mtp.generate(base.bfloat16(), drafter, tiny.random_ids(1, 3), max_new_tokens=2)
    tiny.write_tensors(tmp_path, own.tensors | {"d2t": own.tensors["d2t"] + 99})
    with pytest.raises(CheckpointError, match="d2t must hold offsets"):
        mtp.load_head(base, tmp_path)


def test_each_says_what_it_is_and_a_model_is_none_of_them(tmp_path):
    for form, drafts in [("eagle3", 3), ("dflash", 6), ("dspark", 6)]:
        found = published_drafter(drafters.save_drafter(tmp_path / form, form).folder)
        assert found.vllm_method() == {"method": form, "num_speculative_tokens": drafts}
        assert found.facts()["layers"] == 1 + (form != "eagle3")
    tiny.guessable_model(num_hidden_layers=1)[0].save_pretrained(tmp_path / "model")
    assert published_drafter(tmp_path / "model") is None
