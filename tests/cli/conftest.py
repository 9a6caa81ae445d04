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
