"""How `mtp.load_head` takes a smaller model. tests/cli/test_drafters.py has the commands."""

import copy
import json
import pickle

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import mtp
from mtp.checkpoint.layout import NoHeadError
from mtp.draft.loading import find_drafter
from mtp.draft.small_model import SmallModel
from mtp.model.linear import format_shares
from mtp.model.spec import ModelSpec
from tests import drafters, families, tiny
from tests.gguf_files import write_gguf
from tests.siblings import save, siblings


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("siblings")
    large, small = siblings()
    write_gguf(root / "large.gguf", large)
    write_gguf(root / "small.gguf", small, "Q4_0")
    save(large, root / "large")
    save(small.bfloat16(), root / "small")
    return root


def load(path, *args):
    return mtp.load(path, *args, device="cpu")[0]


def accepted(base, handle):
    ids, options = tiny.random_ids(1, 6), {"max_new_tokens": 24, "eos_token_id": None}
    assert torch.equal(base.generate(ids, **options), type(base).generate(base, ids, **options))
    return handle.stats.accepted_by_source["head"]


@pytest.mark.parametrize(
    ("large", "quantize", "small", "formats", "dtype"),
    [
        ("large", None, "small", [], torch.bfloat16),
        ("large", "int4", "small", ["Q8_0"], torch.float32),
        ("large.gguf", None, "small", ["Q8_0"], torch.float32),
        ("large.gguf", None, "small.gguf", ["Q4_0"], torch.float32),
    ],
)
def test_it_is_held_as_the_base_is(folders, large, quantize, small, formats, dtype):
    head = mtp.load_head(load(folders / large, quantize), folders / small)
    assert ([*format_shares(head.model)], head.model.dtype) == (formats, dtype)


def test_a_loaded_model_drafts_as_it_is(folders):
    base, small = load(folders / "large"), load(folders / "small")
    assert mtp.load_head(base, small).model is small
    assert accepted(base, mtp.enable(base, small, num_draft_tokens=3, lookup=False)) > 8
    with pytest.raises(TypeError, match="pass the first"):
        mtp.load_head(base, (small, None))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_the_handle_loads_it_again_for_a_base_that_was_cast(folders, is_loaded):
    base, source = load(folders / "large"), folders / "small"
    head = mtp.load_head(base, source) if is_loaded else source
    handle = mtp.enable(base, head, num_draft_tokens=3, lookup=False)
    before = handle._drafting.head
    assert accepted(base, handle) > 8
    twin = pickle.loads(pickle.dumps(copy.deepcopy(base)))
    assert accepted(twin, twin.generate) > 8
    assert accepted(base.double(), handle) > 8
    assert handle._drafting.head is not before


def test_a_published_drafter_follows_with_its_settings(tmp_path):
    base, folder = drafters.base_model(), drafters.save_drafter(tmp_path, "dflash").folder
    handle = mtp.enable(base, mtp.load_head(base, folder, draft_vocab=40), num_draft_tokens=2)
    accepted(base, handle)
    twin = pickle.loads(pickle.dumps(base))
    accepted(twin.double(), twin.generate)
    head = twin.generate._drafting.head
    assert (head.dtype, len(head.token_ids)) == (torch.float64, 41)
    with pytest.raises(ValueError, match="convention doesn't apply"):
        mtp.load_head(base, folder, convention="ernie")


@pytest.mark.filterwarnings("ignore:.*whose weights differ")
def test_a_head_that_fits_comes_before_the_model_that_has_it(tmp_path):
    tiny.save_ernie(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)

    def base(name, **sizes):
        config = AutoConfig.from_pretrained(tmp_path, **sizes)
        return load(save(AutoModelForCausalLM.from_config(config), tmp_path / name))

    deeper = base("deeper", num_hidden_layers=4)
    assert isinstance(mtp.load_head(deeper, tmp_path), mtp.Head)
    wider = base("wider", hidden_size=2 * tiny.HIDDEN)
    assert isinstance(mtp.load_head(wider, tmp_path), SmallModel)


def test_a_model_that_is_no_smaller_is_refused(folders):
    base = load(folders / "small")
    for larger in (folders / "large", folders / "large.gguf", load(folders / "large"), base):
        with pytest.raises(mtp.CheckpointError, match="no smaller than the main model"):
            mtp.load_head(base, larger)
    with pytest.raises(NoHeadError, match="small has no MTP head"):
        mtp.load_head(base, folders / "small")


@pytest.mark.parametrize("large", ["large", "large.gguf"])
def test_tokens_may_be_added_but_not_changed(folders, tmp_path, large):
    base, small, tokenizer = load(folders / large), siblings()[1], tiny.byte_tokenizer()
    tokenizer.add_tokens(["<more>"])
    small.resize_token_embeddings(tiny.VOCAB + 32, mean_resizing=False)
    assert isinstance(mtp.load_head(base, save(small, tmp_path, tokenizer)), SmallModel)
    stored = json.loads((path := tmp_path / "tokenizer.json").read_text())
    ids = stored["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(stored))
    example = (
        f"2 of 256 differ, such as id {ids['b']}, which is 'b' there and 'a' in the main model"
    )
    with pytest.raises(mtp.CheckpointError, match=example):
        mtp.load_head(base, tmp_path)


def test_a_base_without_a_tokenizer_gets_a_warning(folders):
    with pytest.warns(UserWarning, match="can't be compared"):
        mtp.load_head(siblings()[0], folders / "small")


def test_a_model_that_no_target_runs_is_refused(folders):
    small = AutoModelForCausalLM.from_pretrained(folders / "small", attention_dropout=0.5).train()
    with pytest.raises(mtp.CheckpointError, match="can't draft, as the model is in training mode"):
        mtp.load_head(load(folders / "large"), small)


@pytest.mark.parametrize(
    "setting", [{"convention": "ernie"}, {"draft_vocab": 8}, {"backend": "torch"}]
)
def test_settings_of_other_kinds_are_refused(folders, setting):
    with pytest.raises(ValueError, match=f"{next(iter(setting))} doesn't apply"):
        mtp.load_head(load(folders / "large"), folders / "small", **setting)


def test_a_dense_model_drafts_whole_for_a_mixture_of_its_width_and_depth(tmp_path):
    families.save(dense := tmp_path / "dense", "Qwen3.5", recurrent=False)  # Its head would fit.
    tiny.byte_tokenizer().save_pretrained(dense)
    sizes = AutoConfig.from_pretrained(dense).to_dict()
    sizes = {name: sizes[name] for name in ("vocab_size", "hidden_size", "num_hidden_layers")}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = AutoConfig.for_model("mixtral", intermediate_size=512, **sizes, **heads)
    mixture = save(AutoModelForCausalLM.from_config(config), tmp_path / "mixture")
    assert isinstance(mtp.load_head(load(mixture), dense), SmallModel)
    assert find_drafter(ModelSpec(str(mixture)), dense).kind == "smaller model"
