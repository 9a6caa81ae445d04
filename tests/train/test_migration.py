"""Runs that earlier releases really wrote, in `stored/`.

Each is `mtp train model --tokens 2304 --epochs 10` in fp32, interrupted after two of its five
steps. `finished-2` is the same run left to its end.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from mtp.cli.main import main
from mtp.train.run.folder import RunFolder
from tests import tiny
from tests.train.runs import shards

STORED = Path(__file__).with_name("stored")

pytestmark = pytest.mark.usefixtures("no_plot")


@pytest.fixture
def resume(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)

    def run(name, *more):
        words = ["--out", str(tmp_path / name), "--tokens", "2304", "--epochs", "10", *more]
        return main(["train", str(STORED / "model"), "--device", "cpu", *words])

    return run


def test_format_2_goes_on_as_it_would_have_even_after_a_killed_migration(
    resume, tmp_path, monkeypatch
):
    def kill(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as briefly:
        briefly.setattr(RunFolder, "note", kill)
        assert resume("format-2") == 130
    assert resume("format-2") == 0
    ours, theirs = (torch.load(tmp_path / n / "run/state.pt") for n in ("format-2", "finished-2"))
    assert (ours["steps_done"], ours["tokens_done"]) == (5, theirs["tokens_done"])
    assert_close(ours["head"], theirs["head"], atol=2e-5, rtol=0)
    assert_close(
        ours["optimizers"][0]["state"], theirs["optimizers"][0]["state"], atol=1e-4, rtol=0
    )


def test_format_3_goes_on_with_the_switches_that_it_recorded(resume, tmp_path, monkeypatch):
    def kill(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as briefly:
        briefly.setattr("mtp.train.run.trainer.Trainer.step", kill)
        assert resume("format-2") == 130
    file = tmp_path / "format-2/run/run.json"
    manifest = json.loads(file.read_text())
    assert manifest["format_version"] == 3
    manifest["recipe"] |= {"mlp_scale": 1.0, "acceptance_weight": 0.0, "matrix_optimizer": "muon"}
    file.write_text(json.dumps(manifest))
    assert resume("format-2") == 0
    ours, theirs = (torch.load(tmp_path / n / "run/state.pt") for n in ("format-2", "finished-2"))
    assert_close(ours["head"], theirs["head"], atol=2e-5, rtol=0)


def test_format_1_goes_on_with_its_own_weights_text_and_rope(resume, tmp_path):
    folder = tmp_path / "format-1"
    rows = load_file(folder / "run/corpus/00000.safetensors")["tokens"].clone()
    begun = torch.load(folder / "run/state.pt")["head"]["layers.0.projection"]
    assert resume("format-1") == 0
    record = json.loads((folder / "training.json").read_text())
    assert [point["step"] for point in record["curve"]] == [2, 5]
    assert record["recipe"]["copying_weight"] == 0
    (shard,) = shards(folder)
    held_out = shard.read(shard.first_held_out, 36, torch.device("cpu"), tail=0)
    assert held_out.tokens.tolist() == rows[:12].tolist()
    ended = torch.load(folder / "run/state.pt")["head"]["layers.0.projection"]
    assert 0 < (ended - begun).abs().max() < 0.01
    rope = json.loads((folder / "config.json").read_text())["rope_parameters"]
    assert rope == tiny.load_base(STORED / "model").config.rope_parameters


def test_a_finished_run_keeps_its_files_and_can_be_trained_anew(resume, tmp_path, capsys):
    folder = tmp_path / "finished-2"
    (folder / "README.md").write_text("Mine")
    manifest, head = (
        (folder / name).read_bytes() for name in ("run/run.json", "model.safetensors")
    )
    assert resume("finished-2", "--seed", "1") == 1
    assert (folder / "run/run.json").read_bytes() == manifest
    assert resume("finished-2") == 0
    assert "had finished" in capsys.readouterr().out
    assert (folder / "model.safetensors").read_bytes() == head
    (folder / "run/state.pt").unlink()
    assert resume("finished-2", "--epochs", "1") == 0
    assert (folder / "model.safetensors").read_bytes() != head
    assert (folder / "README.md").read_text() == "Mine"
