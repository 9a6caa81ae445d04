import json
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests import tiny
from tests.checkpoint import variants


@dataclass
class Clean:
    """A tiny tied ERNIE with its head. Tests must leave it as it is."""

    folder: Path
    config: dict
    tensors: dict
    base: object
    logits: object


@pytest.fixture(scope="session")
def clean(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    tensors = tiny.save_ernie(folder)
    tiny.byte_tokenizer().save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    base = tiny.load_base(folder)
    return Clean(folder, config, tensors, base, variants.reference_logits(tensors))
