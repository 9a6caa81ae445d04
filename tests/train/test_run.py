import json

import pytest
import torch
from rich.progress import Progress
from safetensors.torch import load_file

import mtp
from mtp.train import run
from mtp.train.run import Settings, train
from mtp.train.trainer import Trainer
from tests import tiny

SMALL = Settings(tokens=2000, epochs=3, seed=0)


def train_tiny(folder, settings=SMALL, base=None):
    base = base or tiny.guessable_model()[0]
    train(base, tiny.byte_tokenizer(), folder, settings, "the command", Progress(disable=True))
    return base


def test_a_trained_head_saves_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "DRAFT_VOCAB_SIZE", 250)
    base = train_tiny(tmp_path, Settings(tokens=8000, epochs=3, seed=0))
    head = mtp.load_head(base, tmp_path)
    out = mtp.generate(base, head, tiny.random_ids(1, 5), 3, lookup=False, max_new_tokens=100)
    assert out.stats.tokens_per_pass > 1.4
    assert len(head.draft_vocab) == 250
    assert head.config.draft_int8
    record = json.loads((tmp_path / "training.json").read_text())
    assert record["command"] == "the command"
    assert record["held_out_acceptance"][0] > 0.3


def test_an_interrupted_run_resumes_to_the_same_head(tmp_path, monkeypatch):
    steps, step = [], Trainer.step

    def interrupt_the_second(trainer):
        steps.append(trainer.steps_done)
        if len(steps) == 2:
            raise KeyboardInterrupt
        return step(trainer)

    monkeypatch.setattr(run, "_SECONDS_BETWEEN_SAVES", -1)
    monkeypatch.setattr(Trainer, "step", interrupt_the_second)
    with pytest.raises(KeyboardInterrupt):
        train_tiny(tmp_path / "resumed")
    train_tiny(tmp_path / "resumed")
    assert steps[:3] == [0, 1, 1]
    train_tiny(tmp_path / "whole")
    resumed, whole = (load_file(tmp_path / n / "model.safetensors") for n in ("resumed", "whole"))
    torch.testing.assert_close(resumed, whole)


def test_overwrites_no_other_work(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FileExistsError, match="not empty"):
        train_tiny(tmp_path)
    train_tiny(tmp_path / "head")
    with pytest.raises(FileExistsError, match="--epochs 3"):
        train_tiny(tmp_path / "head", Settings(tokens=2000, epochs=4, seed=0))
    with pytest.raises(FileExistsError, match="another model"):
        train_tiny(tmp_path / "head", base=tiny.guessable_model("qwen2")[0])
    with pytest.raises(FileExistsError, match="a float32 base"):
        train_tiny(tmp_path / "head", base=tiny.guessable_model()[0].bfloat16())
    (tmp_path / "head/run/state.pt").write_bytes(b"PK")
    with pytest.raises(ValueError, match="damaged; delete it"):
        train_tiny(tmp_path / "head")
