import json
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig

from mtp.cli.main import main
from mtp.train.distributed import own_device
from mtp.train.run.report import Invocation, model_card
from tests import tiny
from tests.server.client import free_port
from tests.train.runs import short_model, train_tiny, weights, write_lines


@pytest.fixture
def model(tmp_path):
    short_model().save_pretrained(tmp_path / "model")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.usefixtures("no_plot")
def test_the_commands_and_the_head_are_good_from_another_folder(model, monkeypatch, capsys):
    monkeypatch.chdir(model.parent)
    command = ["train", "model", "--out", "my head", "--tokens", "1000", "--minutes", "600"]
    assert main(command) == main(command) == 0
    printed = capsys.readouterr().out
    assert printed.count("had finished") == 1
    assert f"mtp eval {model} --head 'my head'" in printed
    assert "vllm serve" in printed
    monkeypatch.chdir("my head")
    folder = model.parent / "my head"
    assert json.loads((folder / "config.json").read_text())["base_model"] == str(model)
    card = (folder / "README.md").read_text()
    generate = re.search("^mtp (generate .*)", card, re.MULTILINE)[1].replace("MODEL", str(model))
    assert main([*shlex.split(generate), "--max-new-tokens", "4"]) == 0


@pytest.mark.usefixtures("no_plot")
def test_the_card_and_the_record_name_no_folder_of_this_machine(model, tmp_path, monkeypatch):
    (private := tmp_path / "private").mkdir()
    (private / "data.jsonl").write_text('{"prompt": "Why?"}\n' * 40)
    tiny.guessable_model()[1].save_pretrained(private / "first")
    monkeypatch.chdir(tmp_path)
    words = ["--out", private / "head", "--data", "private/data.jsonl", "--init", private / "first"]
    assert main(["train", *map(str, [model, *words]), "--tokens", "1000", "--epochs", "1"]) == 0
    for name in ("README.md", "training.json"):
        text = (private / "head" / name).read_text()
        assert "private" not in text
        assert tmp_path.name not in text
        assert "mtp train model --out head " in text
        assert "--init first --data data.jsonl" in text


@pytest.mark.usefixtures("no_plot")
def test_a_dry_run_foretells_the_sizes_without_weights(model, tmp_path, capsys):
    command = ["train", str(model), "--device", "cpu", "--tokens", "6400", "--epochs", "1"]
    assert main([*command, "--out", str(tmp_path / "head")]) == 0
    for path in model.iterdir():
        if path.name != "config.json":
            path.unlink()
    capsys.readouterr()
    assert main([*command, "--out", str(tmp_path / "none"), "--dry-run"]) == 0
    printed = capsys.readouterr().out
    assert not (tmp_path / "none").exists()
    assert f"{sum(w.numel() for w in weights(tmp_path / 'head').values()):,} parameters" in printed
    files = [path for path in (tmp_path / "head").rglob("*") if path.is_file()]
    peak = sum(path.stat().st_size for path in [*files, tmp_path / "head/run/state.pt"])
    megabytes = float(re.search(r"Peak disk: +about ([\d.]+) MB", printed)[1])
    assert megabytes == pytest.approx(peak / 1e6, rel=0.1)


def test_a_dry_run_refuses_what_a_run_would(model, tmp_path, capsys):
    AutoConfig.for_model("llama", is_encoder_decoder=True).save_pretrained(tmp_path / "own")
    for words, cause in [
        ([tmp_path / "own"], "never use a head"),
        ([model, "--data", "typo.jsonl"], "does not exist"),
        # The name of a model stands for the head that we ship for it.
        ([model, "--init", tiny.REAL_MODEL], "hidden size 576"),
    ]:
        assert main(["train", *map(str, words), "--out", str(tmp_path / "none"), "--dry-run"]) == 1
        assert cause in capsys.readouterr().err


@pytest.mark.usefixtures("no_plot")
def test_an_interrupted_run_resumes_with_a_time_limit(model, tmp_path, monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("mtp.cli.train.TOKENS", 2000)
    command = ["train", str(model), "--out", str(tmp_path / "head")]
    with monkeypatch.context() as briefly:
        briefly.setattr("mtp.train.run.trainer.Trainer.step", interrupt)
        assert main(command) == 130
    assert "the same command resumes" in capsys.readouterr().err
    assert main([*command, "--minutes", "600"]) == 0
    record = json.loads((tmp_path / "head/training.json").read_text())
    assert "--tokens 2000 --epochs 5" in record["command"]


@pytest.mark.usefixtures("no_plot")
@pytest.mark.parametrize(("begun", "held"), [([], "bfloat16"), (["--dtype=float32"], "float32")])
def test_a_cpu_reads_16_bit_weights_as_stored_unless_the_run_began_in_fp32(model, begun, held):
    pytest.importorskip("numba")
    short_model().bfloat16().save_pretrained(model)
    out = model.parent / "head"
    command = ["train", str(model), "--device=cpu", f"--out={out}", "--tokens=1000", "--epochs=1"]
    assert main(command + begun) == 0
    (out / "run/state.pt").unlink()
    assert main(command) == 0
    assert json.loads((out / "run/run.json").read_text())["precision"] == held


@pytest.mark.usefixtures("no_plot", "own_precision")
@pytest.mark.slow
def test_two_processes_train_the_same_head_as_one(model, tmp_path):
    pytest.importorskip("accelerate")
    command = ["train", str(model), "--device", "cpu", "--tokens", "13000", "--epochs", "1"]
    port = free_port()
    # Without MPI, --multi_gpu is how accelerate starts several processes, on CPUs too.
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu"]
    launch += ["--num_processes=2", "--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": loopback}
    done = subprocess.run(
        [*launch, "-m", "mtp", *command, "--out", str(tmp_path / "two")],
        env=os.environ | environment | {"HF_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Saved the head") == 1
    # Only the leader reports, and it leaves the second shard to the other.
    assert re.findall(r"Wrote corpus shard (\d)", done.stderr) == ["0"]
    assert main([*command, "--out", str(tmp_path / "one")]) == 0
    one, two = (torch.load(tmp_path / name / "run/state.pt") for name in ("one", "two"))
    assert one["tokens_done"] == two["tokens_done"]
    assert_close(two["head"], one["head"], atol=1e-4, rtol=1e-4)
    assert_close(two["optimizers"][0]["state"], one["optimizers"][0]["state"], atol=1e-4, rtol=1e-3)


def test_each_process_takes_its_own_gpu(monkeypatch):
    for name, value in {"WORLD_SIZE": "4", "LOCAL_RANK": "3", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    assert (own_device("cuda"), own_device("cpu")) == ("cuda:3", "cpu")
    with pytest.raises(ValueError, match="--gpu_ids"):
        own_device("cuda:0")
    with pytest.raises(ValueError, match="single process"):
        own_device(None, "auto")


def test_a_dry_run_knows_that_4_bits_leave_the_experts(tmp_path, capsys):
    sizes = {"hidden_size": 512, "moe_intermediate_size": 1024, "moe_num_experts": 64}
    config = AutoConfig.for_model("ernie4_5_moe", **tiny.SHAPE | sizes)
    config.save_pretrained(tmp_path)
    words = ["--out", "none", "--dry-run", "--load-in-4bit", "--dtype", "bfloat16"]
    assert main(["train", str(tmp_path), *words]) == 0
    printed = capsys.readouterr().out
    experts = 64 * 3 * 512 * 1024 * 2 / 1e6  # in its one sparse layer
    assert experts < float(re.search(r"Model: +([\d.]+) MB", printed)[1]) < 1.05 * experts
    assert f"experts as they are: {experts:.1f} MB" in printed


@pytest.mark.usefixtures("no_plot")
def test_adapting_says_what_it_used_and_gained_and_why_it_ended_early(model, tmp_path, capsys):
    train_tiny(tmp_path / "first", epochs=1)
    data = write_lines(tmp_path / "data.jsonl", [{"prompt": f"Why {n}?"} for n in range(50)])
    words = ["--init", tmp_path / "first", "--data", data, "--tokens", 1000, "--minutes", 600]
    assert main(["train", *map(str, [model, "--out", tmp_path / "head", *words])]) == 0
    printed = capsys.readouterr().out
    assert re.search(r"Data: 23 of 50 records \(46%\), 3 held out", printed)
    assert re.search(r"on 3 held-out texts: [\d.]+ before, [\d.]+ after \([+-]", printed)
    assert re.search("Verdict: no (clear )?gain", printed)
    assert "minutes early" in printed
    assert "--epochs" not in json.loads((tmp_path / "head/training.json").read_text())["command"]


@pytest.mark.parametrize(("name", "is_plain"), [("a.txt", True), ("a.csv", False)])
def test_says_when_a_file_is_learnt_as_plain_text(model, tmp_path, capsys, name, is_plain):
    (tmp_path / name).write_text("prompt\n" * (not is_plain) + "Why?\nHow?\n")
    assert main(["train", str(model), "--out=x", f"--data={tmp_path / name}", "--dry-run"]) == 0
    assert ("as plain text" in capsys.readouterr().err) == is_plain


@pytest.mark.parametrize(("name", "code"), [("notes.txt", 1), (".DS_Store", 0)])
def test_a_dry_run_refuses_a_folder_that_the_run_would(model, tmp_path, capsys, name, code):
    (out := tmp_path / "out").mkdir()
    (out / name).write_text("kept")
    assert main(["train", str(model), f"--out={out}", "--dry-run"]) == code
    assert ("holds no run" in capsys.readouterr().err) == bool(code)
    assert list(out.iterdir()) == [out / name]


def test_a_models_name_stays_text_on_its_card():
    markdown = pytest.importorskip("markdown_it").MarkdownIt("commonmark", {"html": True})
    name = "/a/`b` ```\n```\n# <b>x\x1b"
    head = tiny.guessable_model()[1]
    head.config = replace(head.config, base_model=name)
    record = dict.fromkeys(["corpus_tokens", "steps", "epochs", "best_step", "held_out_texts"], 1)
    record |= {"data": None, "adaptation": None, "tokens_per_pass": 1, "held_out_acceptance": []}
    page = markdown.render(model_card(head, record, Invocation(f"train {name}", name)))
    assert "<b>" not in page
    assert "\x1b" not in page
    assert (page.count("<h1>"), page.count("<pre>")) == (1, 2)


@pytest.mark.usefixtures("no_plot")
def test_a_base_that_is_offloaded_trains_and_is_evaluated(model, tmp_path, capsys):
    pytest.importorskip("accelerate")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "lm_head"], "disk")
    places |= dict.fromkeys(["model.layers.1", "model.norm", "model.rotary_emb"], "cpu")
    words = [str(model), "--device-map", json.dumps(places)]
    assert (
        main(
            ["train", *words, "--out", str(tmp_path / "head"), "--tokens", "1000", "--epochs", "1"]
        )
        == 0
    )
    capsys.readouterr()
    more = ["--head", str(tmp_path / "head"), "--methods", "plain,head:3", "--max-new-tokens", "24"]
    prompts = write_lines(tmp_path / "prompts.jsonl", ["Hi", "Why?"])
    assert main(["eval", *words, *more, "--prompts", prompts, "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)["overall"]["methods"]["head:3"]
    assert figures["differing_prompts"] == []
    assert figures["tokens_per_pass"] > 1.2
