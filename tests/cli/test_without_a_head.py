import json
import shutil

import pytest

from mtp.cli.main import main
from tests import tiny

pytestmark = pytest.mark.filterwarnings("always:.*has no MTP head")
COMMANDS = {"generate": ["abc abc abc"], "eval": ["--sample", "1"]}


@pytest.fixture
def run(capsys):
    def run(command, model, *words, status=0):
        common = ["--device", "cpu", "--max-new-tokens", "40", *COMMANDS[command]]
        capsys.readouterr()
        assert main([command, str(model), *common, *map(str, words)]) == status
        return capsys.readouterr()

    return run


def test_generate_drafts_by_lookup_and_hints_once(guessable, run):
    looping = ["--repetition-penalty", "0.3", "--compare"]
    out, notes = run("generate", guessable[0], *looping, "--json")
    answer = json.loads(out)
    assert answer["equal"]
    assert answer["stats"]["target"] == "fused"
    assert notes.count("mtp train") == 1
    assert f"`mtp train {guessable[0]} --device cpu --out DIR`" in notes
    out, notes = run("generate", guessable[0], *looping, "--num-draft-tokens", 2, "--json")
    sources = json.loads(out)["stats"]["accepted_by_source"]
    assert sources["lookup"] == sum(sources.values()) > 0
    assert "drafted with lookup alone" in run("generate", guessable[0]).err


def test_without_lookup_too_it_just_decodes(guessable, run):
    notes = run("generate", guessable[0], "--no-lookup", "--compare").err
    assert "1.00 per pass; no drafts" in notes
    assert "The texts are equal" in notes


def test_eval_runs_its_defaults_and_hints_once(guessable, run, tmp_path):
    out, notes = run("eval", guessable[0], "--json", "--plot", tmp_path / "a.svg")
    report = json.loads(out)
    assert report["settings"]["has_head"] is False
    figures = report["overall"]["methods"]
    assert figures["ours"]["differing_prompts"] == figures["ours:0"]["differing_prompts"] == []
    assert notes.count("mtp train") == 1
    assert "fused-mtp, no head" in (tmp_path / "a.svg").read_text()
    assert "mtp train" not in run("eval", guessable[0], "--methods", "plain").err


@pytest.mark.parametrize(
    ("words", "needy"),
    [(["--methods", "ours,head:2"], "head:2"), (["--conventions"], "--conventions")],
)
def test_what_needs_a_head_is_one_error(guessable, run, words, needy):
    (line,) = run("eval", guessable[0], *words, status=1).err.splitlines()
    assert line.startswith(f"mtp: error: {needy} needs an MTP head")
    assert "mtp train" in line


@pytest.mark.parametrize("command", COMMANDS)
def test_a_head_that_should_be_there_is_still_an_error(guessable, run, tmp_path, command):
    assert "has no MTP head" in run(command, guessable[0], "--head", guessable[0], status=1).err

    promising = shutil.copytree(guessable[0], tmp_path / "promising")
    tiny.edit_json(promising / "config.json", num_nextn_predict_layers=1)
    assert "the config declares a head" in run(command, promising, status=1).err

    tensors = tiny.save_ernie(damaged := tmp_path / "damaged")
    tiny.byte_tokenizer().save_pretrained(damaged)
    del tensors["model.mtp_block.0.mlp.up_proj.weight"]
    tiny.write_tensors(damaged, tensors)
    assert "up_proj" in run(command, damaged, status=1).err


@pytest.mark.parametrize("command", COMMANDS)
def test_a_draft_vocabulary_is_never_ignored(guessable, run, command):
    model, head, flag = guessable[0], guessable[1:3], ["--draft-vocab", 1]
    assert "has no MTP head" in run(command, model, *flag, status=1).err
    assert "is for a head" in run(command, model, *flag, "--head", "none", status=1).err
    chain = {"generate": ["--no-lookup", "--num-draft-tokens", 1], "eval": ["--methods", "head:1"]}

    def passes(*words):
        report = json.loads(run(command, model, *head, *chain[command], *words, "--json").out)
        return (report.get("stats") or report["overall"]["methods"]["head:1"])["tokens_per_pass"]

    assert passes(*flag) < 1.1 < passes()
