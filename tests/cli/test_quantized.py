"""The commands on a GGUF and with --quantize, and the options that came with those."""

import io
import json
import shutil
from pathlib import Path

import pytest
import torch

from mtp.cli.main import main
from mtp.model.linear import QuantizedLinear
from tests import tiny
from tests.gguf_files import tiny_model, write_gguf

SHORT = ["--max-new-tokens", "12"]


@pytest.fixture(scope="module")
def gguf(guessable, tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    write_gguf(path, tiny.load_base(guessable[0]), "Q4_0")
    return str(path)


@pytest.fixture(params=["gguf", "int4"])
def model(request, guessable, gguf):
    """The words that name a quantised model, and its weights' formats."""
    if request.param == "gguf":
        return [gguf], "Q4_0"
    return [guessable[0], "--quantize", "int4"], "Q4_0+Q8_0"


@pytest.fixture
def run(capsys):
    def run(*words, status=0):
        capsys.readouterr()
        try:
            assert main(list(map(str, words))) == status
        except SystemExit as refusal:
            assert refusal.code == status  # noqa: PT017
        return capsys.readouterr()

    return run


@pytest.fixture
def stray_generate(monkeypatch):
    """The model's own `generate` writes another text, as after a near tie."""
    from transformers import LlamaForCausalLM

    stock = LlamaForCausalLM.generate

    def generate(self, *arguments, **options):
        is_ours = options.get("custom_generate") is not None
        out = stock(self, *arguments, **options)
        return out if is_ours or not isinstance(self.lm_head, QuantizedLinear) else out ^ 1

    monkeypatch.setattr(LlamaForCausalLM, "generate", generate)


@pytest.mark.usefixtures("stray_generate")
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_reference_is_our_decoding_without_drafts(model, guessable, run):
    words, formats = [*model[0], *guessable[1:], *SHORT], model[1]
    answer = json.loads(run("generate", *words, "Hi", "--compare", "--json").out)
    assert (answer["reference"], answer["equal"]) == ("ours:0", True)
    assert (answer["dtype"], answer["weights_dtype"]) == ("float32", formats)
    assert "without drafts, the reference" in run("generate", *words, "Hi", "--compare").err

    out, notes = run("eval", *words, "--sample", 1, "--methods", "plain,head:2", "--json")
    report = json.loads(out)
    differing = {
        n: len(m["differing_prompts"] or []) for n, m in report["overall"]["methods"].items()
    }
    assert differing == {"plain": 1, "head:2": 0, "ours:0": 0}
    assert report["settings"]["reference"] == "ours:0"
    assert f"float32 with {formats} weights" in notes
    assert "plain differs from ours:0" in notes


def test_chat_on_a_gguf_without_a_head(gguf, run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("Hi\nAgain\n"))
    notes = run("chat", gguf, *SHORT).err
    assert "--head ORIGINAL" in notes
    assert "lookup alone" in notes


def test_a_dropped_head_gets_one_warning(run, tmp_path):
    write_gguf(tmp_path / "a.gguf", tiny_model("ernie4_5_moe"))
    notes = " ".join(run("generate", tmp_path / "a.gguf", "Hi", *SHORT).err.split())
    assert notes.count("--head ORIGINAL") == notes.count("that ERNIE models come with") == 1


def test_training_resumes_only_on_the_same_quantisation(model, guessable, run, tmp_path):
    common = ["--out", tmp_path / "head", "--tokens", 1000, "--epochs", 1, "--device", "cpu"]
    printed = run("train", *model[0], *common).out
    assert f"mtp eval {model[0][0]} --head" in printed
    assert f"mtp serve {model[0][0]} --head" in printed
    assert "vllm" not in printed
    assert "had finished" in run("train", *model[0], *common).out
    for other in ([], ["--quantize", "int8"]):
        refusal = run("train", guessable[0], *other, *common, status=1).err
        assert "holds a run with a quantised float32 (" in refusal
    notes = run("generate", *model[0], "Hi", "--head", tmp_path / "head", *SHORT).err
    assert "warning" not in notes


@pytest.mark.parametrize(
    "command",
    [
        "bundle MODEL --out OUT",
        "vllm-config MODEL",
        "inspect MODEL",
        "extract MODEL --out OUT",
        "graft HEAD MODEL --out OUT",
        "train MODEL --out OUT --dry-run",
    ],
)
def test_commands_that_need_a_checkpoint_say_so(command, guessable, gguf, run, tmp_path):
    known = {"HEAD": guessable[2], "OUT": tmp_path / "out"}

    def words(model):
        return [(known | {"MODEL": model}).get(word, word) for word in command.split()]

    refusal = run(*words(gguf), status=1).err
    assert "a GGUF" in refusal
    assert "checkpoint" in refusal
    status = 1 if command.startswith("train") else 2
    refusal = run(*words(guessable[0]), "--quantize", "int8", status=status).err
    assert "--quantize" in refusal
    assert "unrecognized" not in refusal
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["model.gguf", "Q4_0/model.gguf"])
def test_a_folder_with_a_config_and_a_gguf_is_a_gguf(name, guessable, gguf, run, tmp_path):
    (folder := tmp_path / "folder" / "Q4_0").mkdir(parents=True)
    shutil.copy(gguf, folder.parent / name)
    shutil.copy(Path(guessable[0], "config.json"), folder.parent)
    assert "a GGUF" in run("vllm-config", folder.parent, *guessable[1:3], status=1).err
    assert "a GGUF with no MTP head" in run("inspect", folder.parent, status=1).err


def test_a_name_with_a_kind_that_is_not_there(gguf, run):
    assert "ollama show" in run("generate", "smollm2:135m", "Hi", status=1).err
    assert "missing does not exist" in run("generate", "./missing:Q4_0", "Hi", status=1).err
    assert "drop :Q8_0" in run("generate", f"{gguf}:Q8_0", "Hi", status=1).err


def test_a_file_without_a_chat_template_is_continued_with_a_warning(gguf, run, tmp_path):
    write_gguf(bare := tmp_path / "bare.gguf", tokenizer=tiny.byte_tokenizer(chat=False))
    assert "no chat template" in run("generate", bare, "Hi", *SHORT).err
    assert "no chat template" not in run("generate", bare, "Hi", "--raw", *SHORT).err
    assert "no chat template" not in run("generate", gguf, "Hi", *SHORT).err


def test_no_option_is_ignored(guessable, gguf, run, tmp_path):
    def refusal(*words):
        return run("generate", *words, "Hi", status=1).err

    assert "leave out --quantize" in refusal(gguf, "--quantize", "int8")
    assert "leave out --load-in-4bit" in refusal(gguf, "--load-in-4bit")
    assert "onto one device" in refusal(gguf, "--device-map", "auto")
    assert "give one of them" in refusal(guessable[0], "--quantize", "int8", "--load-in-4bit")
    pytest.importorskip("peft")
    (tmp_path / "adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": guessable[0]})
    )
    assert "merge it first" in refusal(tmp_path, "--quantize", "int8")


def test_head_none_drafts_without_a_head_or_a_warning(tmp_path, run):
    tiny.save_ernie(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    notes = run("generate", tmp_path, "Hi", "--head", "none", *SHORT).err
    assert "lookup alone" in notes
    assert "warning" not in notes
    evaluate = ["eval", tmp_path, "--sample", 1, *SHORT, "--head", "none"]
    assert "leave out --head none" in run(*evaluate, "--methods", "head", status=1).err
    out = run(*evaluate, "--head", tmp_path, "--methods", "ours,head:2", "--json").out
    assert list(json.loads(out)["overall"]["methods"]) == ["ours@1", "ours@2", "head:2@2"]


def test_threads(guessable, run):
    before = torch.get_num_threads()
    try:
        words = ["--sample", 1, "--methods", "plain", "--max-new-tokens", 1, "--json"]
        out = run("eval", *guessable, *words, "--threads", before + 1).out
    finally:
        torch.set_num_threads(before)
    assert json.loads(out)["environment"]["threads"] == before + 1
