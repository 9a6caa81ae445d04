import shutil

import pytest

from tests import tiny


@pytest.fixture(scope="session")
def guessable(tmp_path_factory):
    """The words that name a tiny chat model and a head that is often right."""
    folder = tmp_path_factory.mktemp("guessable")
    base, head = tiny.guessable_model()
    base.save_pretrained(folder / "model")
    tiny.byte_tokenizer().save_pretrained(folder / "model")
    head.save_pretrained(folder / "head")
    return [str(folder / "model"), "--head", str(folder / "head"), "--device", "cpu"]


@pytest.fixture
def opinionated(guessable, tmp_path):
    """The same, with a generation config that asks for other ways of decoding."""
    model = shutil.copytree(guessable[0], tmp_path / "opinionated")
    tiny.edit_json(
        model / "generation_config.json",
        _from_model_config=False,
        stop_strings=["never written"],
        return_dict_in_generate=True,
        output_hidden_states=True,
        cache_implementation="static",
        prompt_lookup_num_tokens=3,
        token_healing=True,
        do_sample=True,
        num_return_sequences=2,
        max_time=1e-9,
    )
    return [str(model), *guessable[1:]]
